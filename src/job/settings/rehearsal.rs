//! The cluster of `trainit local`: the job's hosts, moved onto this machine.

use std::net::Ipv4Addr;

use super::hosts::{Address, Host};
use super::table::Settings;
use crate::base::cluster::Role;
use crate::base::error::{Error, Result};
use crate::base::sourced::Sourced;
use crate::os::host::Facts;

const ORIGIN: &str = "trainit local";

/// One node of a rehearsal.
#[derive(Debug, Clone, Copy)]
pub struct Rehearsal {
    pub index: u32,
    pub nodes: u32,
    /// The first of a block of free ports.
    pub port: u16,
}

impl Rehearsal {
    pub const VARIABLE: &str = "__TRAINIT_REHEARSAL";

    pub fn variable(self) -> (String, String) {
        (Self::VARIABLE.into(), format!("{} {} {}", self.index, self.nodes, self.port))
    }

    pub(super) fn inherited(facts: &Facts) -> Option<Self> {
        let mut numbers = facts.var(Self::VARIABLE)?.split(' ').map(|it| it.parse::<u16>().ok());
        let (index, nodes) = (numbers.next()??.into(), numbers.next()??.into());
        Some(Self { index, nodes, port: numbers.next()?? })
    }

    pub(super) fn apply(self, settings: &mut Settings) -> Result<()> {
        fn ours<T>(value: T) -> Option<Sourced<T>> {
            Some(Sourced::new(value, ORIGIN))
        }
        let loopback = Ipv4Addr::LOCALHOST.to_string();
        let mut listed = settings.hosts.take().map(|hosts| hosts.value).unwrap_or_default();
        let (count, nodes) = (listed.len(), self.nodes as usize);
        if count != nodes && listed.iter().any(|host| host.roles != [Role::Worker]) {
            let message =
                format!("the job gives roles to {count} hosts, and this rehearsal has {nodes}");
            return Err(Error::settings(message).hint(format!("pass -n {count}")));
        }
        if listed.is_empty() {
            listed.push(Host { roles: vec![Role::Worker], ..Host::default() });
        }
        let here = |host| Host { address: loopback.clone(), port: None, devices: None, ..host };
        settings.hosts = ours(listed.into_iter().cycle().take(nodes).map(here).collect());
        settings.host_index = ours(self.index);
        settings.platform = ours("hosts".into());
        settings.leader = ours(Address::without_port(loopback));
        settings.nnodes.take_if(|nnodes| nnodes.value.min.is_none());
        // These stay if they are flags, which is how the copies for a host's roles are told apart.
        settings.role.take_if(|role| !role.is_from_flag());
        settings.node_rank.take_if(|rank| !rank.is_from_flag());
        // The job's own port may be in use by another rehearsal, or by the real job.
        let by_flag = settings.gang_port.take().filter(|port| port.is_from_flag());
        settings.gang_port = by_flag.or(ours(self.port));
        settings.base_port = settings.base_port.take().or(ours(self.port.saturating_add(1)));
        Ok(())
    }
}
