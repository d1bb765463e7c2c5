//! The names by which mpirun and `ssh` know the nodes.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use crate::gang::{NodeId, Participant};

const FIRST_STAND_IN: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 0);

pub struct Directory {
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub participant: Participant,
    /// Its name in the hostfile.
    pub name: String,
    /// An earlier node has the same host name, so MPI would take the two for one machine.
    pub shares_hostname: bool,
}

impl Directory {
    pub fn new(members: &[Participant]) -> Self {
        let (mut addresses, mut hostnames) = (HashSet::new(), HashSet::new());
        let entries = members.iter().cloned().enumerate().map(|(place, participant)| {
            let Participant { peer, hostname, .. } = &participant;
            let host = peer.member.host.as_ref().unwrap_or(hostname).clone();
            let shares_hostname = !hostnames.insert(hostname.clone());
            let shares_address = peer.address.is_some_and(|address| !addresses.insert(address));
            // A name that is never dialled or looked up, and that mpirun cannot take for its own.
            let stand_in = Ipv4Addr::from_bits(FIRST_STAND_IN.to_bits() + place as u32);
            let is_ambiguous =
                shares_hostname || shares_address || (place > 0 && host.contains(':'));
            let name = if is_ambiguous { stand_in.to_string() } else { host };
            Entry { participant, name, shares_hostname }
        });
        Self { entries: entries.collect() }
    }

    pub fn get(&self, id: NodeId) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.participant.id == id)
    }

    /// The nodes that hold ranks.
    pub fn trainers(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.participant.peer.member.role.trains())
    }

    /// By its hostfile name first, then by any other that a user may know it by.
    pub fn find(&self, host: &str) -> Option<&Entry> {
        let names: [&dyn Fn(&Entry) -> bool; 5] = [
            &|entry| entry.name == host,
            &|entry| entry.participant.peer.member.host.as_deref() == Some(host),
            &|entry| entry.participant.peer.address.is_some_and(|ip| host.parse() == Ok(ip)),
            &|entry| entry.participant.hostname == host,
            &|entry| entry.name.split('.').next() == Some(host),
        ];
        (names.iter().find_map(|matches| self.entries.iter().find(|entry| matches(entry))))
            .or_else(|| self.entries.first().filter(|_| matches!(host, "localhost" | "127.0.0.1")))
    }

    /// Why the control channel has to stand in for sshd, if it has to.
    pub fn obstacle_to_sshd(&self) -> Option<String> {
        let entry = self.entries.iter().find(|entry| entry.participant.login.sshd.is_none())?;
        let Participant { peer, login, .. } = &entry.participant;
        let why =
            login.obstacle.as_ref().map(|why| format!(" (on {}, {why})", peer.member.label()));
        Some(why.unwrap_or_default())
    }

    /// In the form that MPICH and Intel MPI read.
    pub fn hydra_hostfile(&self) -> String {
        self.hostfile().replace(" slots=", ":")
    }

    /// In the form that Open MPI, DeepSpeed and Horovod read.
    pub fn hostfile(&self) -> String {
        self.trainers()
            .map(|entry| format!("{} slots={}\n", entry.name, entry.participant.peer.procs))
            .collect()
    }
}
