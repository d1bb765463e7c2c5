//! The names by which mpirun and `ssh` know the nodes.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use crate::gang::Attendee;

pub struct Directory {
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub attendee: Attendee,
    /// Its name in the hostfile.
    pub name: String,
    /// An earlier node has the same host name, so MPI would take the two for one machine.
    pub shares_hostname: bool,
}

impl Directory {
    pub fn new(attendees: Vec<Attendee>) -> Self {
        let (mut addresses, mut hostnames) = (HashSet::new(), HashSet::new());
        let entries = attendees.into_iter().enumerate().map(|(place, attendee)| {
            let host =
                attendee.peer.member.host.clone().unwrap_or_else(|| attendee.hostname.clone());
            let shares_hostname = !hostnames.insert(attendee.hostname.clone());
            let shares_address =
                attendee.peer.address.is_some_and(|address| !addresses.insert(address));
            // A name that is never dialled or looked up, and that mpirun cannot take for its own.
            let stand_in =
                Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + attendee.seat as u32);
            let is_ambiguous =
                shares_hostname || shares_address || (place > 0 && host.contains(':'));
            let name = if is_ambiguous { stand_in.to_string() } else { host };
            Entry { attendee, name, shares_hostname }
        });
        Self { entries: entries.collect() }
    }

    pub fn seat(&self, seat: usize) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.attendee.seat == seat)
    }

    /// The nodes that hold ranks.
    pub fn trainers(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.attendee.peer.member.role.trains())
    }

    /// By its hostfile name first, then by any other that a user may know it by.
    pub fn find(&self, host: &str) -> Option<&Entry> {
        let by =
            |matches: &dyn Fn(&Entry) -> bool| self.entries.iter().find(|entry| matches(entry));
        by(&|entry| entry.name == host)
            .or_else(|| by(&|entry| entry.attendee.peer.member.host.as_deref() == Some(host)))
            .or_else(|| {
                by(&|entry| entry.attendee.peer.address.is_some_and(|ip| host.parse() == Ok(ip)))
            })
            .or_else(|| by(&|entry| entry.attendee.hostname == host))
            .or_else(|| by(&|entry| entry.name.split('.').next() == Some(host)))
            .or_else(|| self.entries.first().filter(|_| matches!(host, "localhost" | "127.0.0.1")))
    }

    /// Why the control channel has to stand in for sshd, if it has to.
    pub fn obstacle_to_sshd(&self) -> Option<String> {
        let entry = self.entries.iter().find(|entry| entry.attendee.login.sshd.is_none())?;
        let host = entry.attendee.peer.member.label();
        Some(
            entry
                .attendee
                .login
                .obstacle
                .as_ref()
                .map_or(String::new(), |why| format!(" (on {host}, {why})")),
        )
    }

    /// In the form that MPICH and Intel MPI read.
    pub fn hydra_hostfile(&self) -> String {
        self.hostfile().replace(" slots=", ":")
    }

    /// In the form that Open MPI, DeepSpeed and Horovod read.
    pub fn hostfile(&self) -> String {
        self.trainers()
            .map(|entry| format!("{} slots={}\n", entry.name, entry.attendee.peer.procs))
            .collect()
    }
}
