//! What a platform says about the job. Any of it may be missing, or be overruled by a setting.

use std::time::Duration;

use crate::base::cluster::Role;
use crate::base::sourced::{Origin, Sourced, Vars};
use crate::data;
use crate::job::settings::value::Nproc;
use crate::job::settings::{Address, Framework};

/// A value that may be missing, and the place that gives it or should have.
#[derive(Debug, Clone)]
pub struct Told<T> {
    pub value: Option<T>,
    pub origin: Origin,
}

impl<T> Default for Told<T> {
    fn default() -> Self {
        Self { value: None, origin: Origin::Nowhere }
    }
}

impl<T> Told<T> {
    pub fn new(value: Option<T>, origin: impl Into<Origin>) -> Self {
        Self { value, origin: origin.into() }
    }

    pub fn known(value: T, origin: impl Into<Origin>) -> Self {
        Self::new(Some(value), origin)
    }

    /// The first that has a value; if neither has, the first that has a place.
    pub fn or(self, other: Self) -> Self {
        let keep =
            self.value.is_some() || (other.value.is_none() && self.origin != Origin::Nowhere);
        if keep { self } else { other }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Told<U> {
        Told { value: self.value.map(convert), origin: self.origin }
    }

    pub fn sourced(self) -> Option<Sourced<T>> {
        Some(Sourced::new(self.value?, self.origin))
    }
}

impl<T: Clone> From<&Option<Sourced<T>>> for Told<T> {
    fn from(setting: &Option<Sourced<T>>) -> Self {
        setting.clone().map_or_else(Self::default, |given| Self::known(given.value, given.origin))
    }
}

/// One node of one role.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Task {
    pub role: Role,
    pub host: Option<String>,
    pub port: Option<u16>,
    /// False if it never runs trainit.
    pub joins: bool,
}

impl Task {
    pub fn at(role: Role, address: Address) -> Self {
        Self { role, host: Some(address.host), port: address.port, joins: true }
    }

    pub fn unnamed(role: Role) -> Self {
        Self { role, host: None, port: None, joins: true }
    }

    pub fn list(role: Role, addresses: impl IntoIterator<Item = Address>) -> Vec<Self> {
        addresses.into_iter().map(|address| Self::at(role, address)).collect()
    }
}

/// The platform starts the command once for each rank.
#[derive(Debug, Clone)]
pub struct Copies {
    /// How many it starts on each training node.
    pub per_node: Vec<u32>,
    /// This copy's place on its node.
    pub local_rank: Told<u32>,
}

#[derive(Debug, Clone, Default)]
pub struct Description {
    pub platform: Option<&'static str>,
    /// Must be the same on every node.
    pub job_id: Option<String>,

    /// The nodes that the platform lists, those of each role in order. If any of them trains, all
    /// that train are here.
    pub tasks: Told<Vec<Task>>,
    /// The number of training nodes.
    pub num_nodes: Told<u32>,
    /// Training node 0; its port is the framework's.
    pub leader: Told<Address>,
    /// A worker, unless the platform says otherwise or `tasks` shows otherwise.
    pub role: Option<Role>,
    /// Among the training nodes, or within any other role. If missing, `tasks` is searched.
    pub node_rank: Told<u32>,
    /// The name to search `tasks` for, besides the host name.
    pub node_name: Told<String>,
    pub copies: Option<Copies>,
    /// The total of servers and workers, where no node is told how many there are of each.
    pub open_total: Option<u32>,

    pub base_port: Told<u16>,
    pub gang_port: Told<u16>,
    /// The platform may hold the other nodes back until this port of the leader's answers.
    pub awaited_port: Option<u16>,
    /// The platform's figure, which `--nproc-per-node auto` takes.
    pub nproc: Told<Nproc>,
    /// That figure is a count of GPUs, so `CUDA_VISIBLE_DEVICES` outranks it.
    pub nproc_counts_gpus: bool,
    /// The CPUs granted to this copy, where no cgroup may say so.
    pub cpus: Option<u32>,
    pub interface: Told<String>,
    /// Set by default, besides those of any job with several ranks.
    pub frameworks: Vec<Framework>,
    /// For every process. They replace inherited values.
    pub vars: Vars,
    /// As `vars`, but kept from a command that starts ranks itself and reads the platform's own.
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
    /// Nodes may come and go, which only a launcher such as torchrun can follow.
    pub elastic: bool,
    pub warnings: Vec<String>,
}

impl Description {
    /// A platform that is present but describes no cluster.
    pub fn one_node() -> Self {
        Self::default()
    }

    /// For a job of one node: whichever trainer this is to the platform, it is then the first.
    pub(super) fn leave_cluster(&mut self) {
        let only_trainers = self.tasks.value.iter().flatten().all(|task| task.role.trains());
        let is_trainer = self.role.is_none_or(Role::trains);
        let Some(rank @ 1..) = self.node_rank.value.filter(|_| only_trainers && is_trainer) else {
            return;
        };
        if let Some(copies) = &mut self.copies {
            copies.per_node = copies.per_node.get(rank as usize).copied().into_iter().collect();
        }
        // Its other copies have to find it.
        let name = self.node_name.value.clone().unwrap_or("localhost".into());
        let host = self.copies.is_some().then_some(Address { host: name, port: None });
        (self.tasks, self.leader, self.role) =
            (Told::default(), Told::new(host, Origin::Flag("nnodes".into())), None);
        self.node_rank = Told::known(0, "the only node");
    }

    /// Whether it says anything about other nodes or about this one's place.
    pub(super) fn describes_a_cluster(&self) -> bool {
        [&self.tasks.origin, &self.num_nodes.origin, &self.node_rank.origin]
            .iter()
            .any(|origin| **origin != Origin::Nowhere)
    }
}
