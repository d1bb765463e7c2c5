//! What a platform says about the job. Any of it may be missing, or be overruled by a setting.

use std::time::Duration;

use crate::base::cluster::Role;
use crate::base::sourced::{Lookup, Origin, Vars};
use crate::data;
use crate::job::framework::Framework;
use crate::job::settings::Address;
pub use crate::job::settings::value::MAX_NODES;
use crate::job::settings::value::Nproc;

/// One node of one role.
#[derive(Debug, Clone)]
pub struct Task {
    pub role: Role,
    pub host: Option<String>,
    pub port: Option<u16>,
    /// False if it never runs trainit.
    pub joins: bool,
    /// How many copies of trainit the platform starts on it. The assembly sets this.
    pub copies: u32,
    /// The index of its host in the `hosts` setting, if it comes from there.
    pub entry: Option<usize>,
}

impl Task {
    pub fn at(role: Role, address: Address) -> Self {
        Self { host: Some(address.host), port: address.port, ..Self::unnamed(role) }
    }

    pub fn unnamed(role: Role) -> Self {
        Self { role, host: None, port: None, joins: true, entry: None, copies: 1 }
    }

    pub fn list(role: Role, addresses: impl IntoIterator<Item = Address>) -> Vec<Self> {
        addresses.into_iter().map(|address| Self::at(role, address)).collect()
    }
}

pub fn count_trainers(nodes: &[Task]) -> usize {
    nodes.iter().filter(|node| node.role.trains()).count()
}

/// The platform starts the command once for each rank.
#[derive(Debug, Clone)]
pub struct Copies {
    /// How many it starts on each training node.
    pub per_node: Vec<u32>,
    /// This copy's place on its node.
    pub local_rank: Lookup<u32>,
}

/// The default is a single node.
#[derive(Debug, Clone, Default)]
pub struct Description {
    pub platform: Option<&'static str>,
    /// Must be the same on every node.
    pub job_id: Option<String>,

    /// The nodes that the platform lists, those of each role in order. If any of them trains, all
    /// that train are here.
    pub tasks: Lookup<Vec<Task>>,
    /// The number of training nodes.
    pub num_nodes: Lookup<u32>,
    /// Training node 0; its port is the framework's.
    pub leader: Lookup<Address>,
    /// A worker, unless the platform says otherwise or `tasks` shows otherwise.
    pub role: Option<Role>,
    /// Among the training nodes, or within any other role. If missing, `tasks` is searched.
    pub node_rank: Lookup<u32>,
    /// The name to search `tasks` for, besides the host name.
    pub node_name: Lookup<String>,
    pub copies: Option<Copies>,
    /// The total of servers and workers, if the platform does not say how many there are of each.
    pub open_total: Option<u32>,

    pub base_port: Lookup<u16>,
    pub gang_port: Lookup<u16>,
    /// The platform may hold the other nodes back until this port of the leader's answers.
    pub awaited_port: Option<u16>,
    /// The platform's figure, which `--nproc-per-node auto` takes.
    pub nproc: Lookup<Nproc>,
    /// That figure is a count of GPUs, so `CUDA_VISIBLE_DEVICES` outranks it.
    pub nproc_counts_gpus: bool,
    /// The CPUs granted to this copy, where no cgroup may say so.
    pub cpus: Option<u32>,
    pub interface: Lookup<String>,
    /// Frameworks whose variables are set by default, besides the usual ones.
    pub frameworks: Vec<Framework>,
    /// For every process. They replace inherited values.
    pub vars: Vars,
    /// As `vars`, but not for a launcher, which has to see the platform's own values.
    pub rank_vars: Vars,
    pub data: Vec<data::Request>,
    /// How long the ranks may take after a stop signal, where the platform's own limit is known.
    pub stop_grace: Option<Duration>,

    /// Other users run on the same hosts.
    pub shared_hosts: bool,
    /// The kernel's host name is not `node_name`, and frameworks must see `node_name`.
    pub rename_host: bool,
    /// Something else starts and connects the ranks, so by default trainit is only an init.
    pub managed: bool,
    /// The fewest training nodes, if they may come and go. `num_nodes` is then the most.
    pub min_nodes: Option<u32>,
    pub warnings: Vec<String>,
}

impl Description {
    /// A job whose nodes are not listed: each knows only its own rank and the leader.
    pub(super) fn ranked(rank: Lookup<u32>, of: Lookup<u32>, leader: Lookup<Address>) -> Self {
        Self { node_rank: rank, num_nodes: of, leader, ..Self::default() }
    }

    /// For `--nnodes 1`: makes this node the first trainer, whatever rank the platform gave it.
    pub(super) fn leave_cluster(&mut self) {
        let only_trainers = self.tasks.value.iter().flatten().all(|task| task.role.trains());
        let is_trainer = self.role.is_none_or(Role::trains);
        let Some(rank @ 1..) = self.node_rank.value.filter(|_| only_trainers && is_trainer) else {
            return;
        };
        if let Some(copies) = &mut self.copies {
            copies.per_node = copies.per_node.get(rank as usize).copied().into_iter().collect();
        }
        // The other copies on this node need a leader to dial.
        let name = self.node_name.value.clone().unwrap_or("localhost".into());
        let host = self.copies.is_some().then_some(Address::without_port(name));
        (self.tasks, self.leader, self.role) =
            (Lookup::default(), Lookup::new(host, Origin::Flag("nnodes".into())), None);
        self.node_rank = Lookup::known(0, "the only node");
    }

    /// Whether it says anything about other nodes or about this one's place.
    pub(super) fn describes_a_cluster(&self) -> bool {
        let origins = [&self.tasks.origin, &self.num_nodes.origin, &self.node_rank.origin];
        origins != [&Origin::Nowhere; 3]
    }
}
