//! The processes of a roster, with their ranks, their indices and their ports.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use crate::base::cluster::{Peer, Placement, Role, Roster};
use crate::base::error::{Error, Result};

/// A process that others may connect to.
#[derive(Debug, Clone, Copy)]
pub struct Task<'a> {
    pub peer: &'a Peer,
    node_id: usize,
    /// Its place among the processes of its role.
    pub index: u32,
    /// May pass 65535, which is an error only for a job that uses it.
    port: u32,
}

#[derive(Debug)]
pub struct Layout<'a> {
    pub me: &'a Peer,
    pub base_port: u16,
    /// The training processes in rank order, then the others by role.
    pub tasks: Vec<Task<'a>>,
    pub num_nodes: u32,
    /// This member's first rank. The sizes count every rank of the job and of this node.
    pub first: Placement,
    node_id: usize,
}

impl<'a> Layout<'a> {
    /// With `one_a_node`, each node is one task however many ranks its command starts.
    pub fn new(roster: &'a Roster, base_port: u16, one_a_node: bool) -> Self {
        let me = &roster.peers[roster.me];
        let mut peers: Vec<_> = roster.peers.iter().enumerate().collect();
        peers.sort_by_key(|(_, Peer { member, .. })| (member.role, member.node_rank, member.index));

        let mut first = Placement { rank: 0, world_size: 0, local_rank: 0, local_size: 0 };
        let mut tasks = Vec::new();
        let mut next_index = BTreeMap::new();
        let mut num_nodes = 0;
        for (node_id, peer) in peers {
            let trains = peer.member.role.trains();
            if node_id == roster.me {
                (first.rank, first.local_rank) = (first.world_size, first.local_size);
            }
            if trains {
                num_nodes = peer.member.node_rank + 1;
                first.world_size += peer.procs;
                if me.member.role.trains() && peer.member.node_rank == me.member.node_rank {
                    first.local_size += peer.procs;
                }
            }
            for _ in 0..if trains && !one_a_node { peer.procs } else { 1 } {
                let next: &mut u32 = next_index.entry(peer.member.role).or_default();
                tasks.push(Task { peer, node_id, index: *next, port: 0 });
                *next += 1;
            }
        }
        assign_ports(&mut tasks, base_port);
        Self { me, base_port, tasks, num_nodes, first, node_id: roster.me }
    }

    pub fn of_role(&self, role: Role) -> impl Iterator<Item = &Task<'a>> {
        self.tasks.iter().filter(move |task| task.role() == role)
    }

    pub fn trainers(&self) -> impl Iterator<Item = &Task<'a>> {
        self.tasks.iter().take_while(|task| task.role().trains())
    }

    /// This member's first task.
    pub fn own_task(&self) -> Option<&Task<'a>> {
        self.tasks.iter().find(|task| task.node_id == self.node_id)
    }

    /// The host of training node 0.
    pub fn leader(&self) -> Result<&'a str> {
        let first = self.trainers().next();
        first.ok_or_else(|| Error::settings("the job has no training node"))?.host()
    }

    /// The GPU of a rank that sees `gpus`. A copy of trainit that holds one of its node's ranks may
    /// have been shown only its own share of them, as by Slurm's `--gpus-per-task`.
    pub fn device(&self, local_rank: u32, gpus: u32) -> u32 {
        let is_copy = self.first.local_size > self.me.procs;
        local_rank.checked_rem(gpus).filter(|_| is_copy).unwrap_or(local_rank)
    }

    /// The processes on this machine, those of its other roles included.
    pub fn neighbours(&self) -> u32 {
        let here = |task: &&Task| {
            task.peer.member.host.is_some() && task.peer.member.host == self.me.member.host
        };
        (self.tasks.iter().filter(here).count() as u32).max(self.first.local_size).max(1)
    }
}

/// Tasks that the platform gave no port count up from the base, servers first. The count runs
/// through the whole job, since two names may be one machine. No two tasks of a host share a port.
fn assign_ports(tasks: &mut [Task], base_port: u16) {
    let mut order: Vec<_> = tasks.iter_mut().collect();
    order.sort_by_key(|task| task.role() != Role::Ps);
    let mut counted = u32::from(base_port)..;
    // For each host and port taken, where to look next.
    let mut taken: HashMap<(&str, u32), u32> = HashMap::new();
    for task in order {
        let member = &task.peer.member;
        let wanted = member.port.map(u32::from).or_else(|| counted.next()).unwrap_or_default();
        task.port = wanted;
        if let Some(host) = member.host.as_deref() {
            while let Some(&next) = taken.get(&(host, task.port)) {
                task.port = next;
            }
            taken.insert((host, task.port), task.port + 1);
            taken.insert((host, wanted), task.port + 1);
        }
    }
}

impl<'a> Task<'a> {
    pub fn role(&self) -> Role {
        self.peer.member.role
    }

    pub fn host(&self) -> Result<&'a str> {
        self.peer.member.host.as_deref().ok_or_else(|| {
            Error::settings(format!("the address of {} is unknown", self.peer.member.label())).hint(
                "turn the gang on, so that the nodes report to each other, or list them in --hosts",
            )
        })
    }

    /// Its address where the join has found one that every node can use, else its name.
    pub fn ip(&self) -> Result<String> {
        let host = self.host()?;
        let usable = |address: &IpAddr| !address.is_loopback() && host.parse::<IpAddr>().is_err();
        Ok(self.peer.address.filter(usable).map_or(host.into(), |address| address.to_string()))
    }

    pub fn port(&self) -> Result<u16> {
        u16::try_from(self.port).map_err(|_| {
            Error::settings(format!("{} {} would get port {}", self.role(), self.index, self.port))
                .hint("lower --base-port")
        })
    }

    pub fn endpoint(&self) -> Result<String> {
        Ok(endpoint(self.host()?, self.port()?))
    }
}

/// `host:port`, with an IPv6 address in brackets.
pub fn endpoint(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Each task's text, with commas between.
pub fn joined<'t, 'a: 't>(
    tasks: impl Iterator<Item = &'t Task<'a>>,
    text: impl Fn(&'t Task<'a>) -> Result<String>,
) -> Result<String> {
    Ok(tasks.map(text).collect::<Result<Vec<_>>>()?.join(","))
}
