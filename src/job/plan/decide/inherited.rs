//! Corrects the container's own variables where they contradict the job. Ranks and launchers
//! inherit them, also those of a framework that trainit was not asked to set up.

use std::ffi::OsStr;

use crate::base::cluster::{Cluster, is_local_host};
use crate::job::framework::endpoint;
use crate::job::plan::job::Job;
use crate::job::platform::chosen_port;
use crate::job::settings::value::Value;
use crate::job::settings::{Address, Settings, is_service_link};

/// The ports that frameworks read, and that a Kubernetes Service may be named after.
const PORTS: [&str; 8] = [
    "MASTER_PORT",
    "PET_MASTER_PORT",
    "PADDLE_PORT",
    "PADDLE_PSERVER_PORT",
    "COORDINATOR_PORT",
    "JAX_COORDINATOR_PORT",
    "DMLC_TRACKER_PORT",
    "DMLC_PS_ROOT_PORT",
];
/// With these, torchrun finds its peers by itself and ignores the leader and the node's rank.
const RENDEZVOUS: [&str; 3] = ["PET_RDZV_ENDPOINT", "PET_RDZV_BACKEND", "PET_STANDALONE"];

/// A variable, and the value that it gets if the container has it.
type Correction = (&'static str, Option<String>);

impl Job {
    pub(super) fn correct_inherited(&mut self, settings: &Settings) {
        let all = [self.misleading(), self.counts(settings), self.addresses(settings)];
        for (name, value) in all.concat() {
            if self.facts.env.remove(OsStr::new(name)).is_some() {
                self.facts.env.extend(value.map(|value| (name.into(), value.into())));
            }
        }
    }

    fn misleading(&self) -> Vec<Correction> {
        // A command that gets no framework's variables may really want the Service's.
        let trains = !self.is_bare(&self.command) || !self.frameworks.is_empty();
        let is_link = |name: &&str| self.facts.var(name).is_some_and(|v| is_service_link(name, v));
        let links = PORTS.into_iter().filter(|name| trains && is_link(name));
        let (calls, launcher) = (&self.command.calls, self.command.launcher);
        let starts_own_ranks = calls.direct.is_none() && calls.hidden.calls.is_empty();
        // With this variable Lightning takes Slurm's tasks for its ranks, and starts none of its own.
        let misleads = launcher.runs_once_a_node && self.ranks.count > 1 && starts_own_ranks;
        links.chain(misleads.then_some("SLURM_NTASKS")).map(|name| (name, None)).collect()
    }

    fn counts(&self, settings: &Settings) -> Vec<Correction> {
        let (Self { is_set, ranks, .. }, nodes) = (self, self.num_nodes().unwrap_or(1));
        let sized = settings.nnodes.is_some() || settings.hosts.is_some();
        let placed = (is_set.cluster || settings.leader.is_some()) && !ranks.is_managed;
        let a_copy_a_node = self.trainers().count() == nodes as usize;
        let counts = [
            ("PET_NNODES", sized, nodes),
            ("PET_NODE_RANK", placed, self.me().node_rank),
            ("PET_NPROC_PER_NODE", is_set.ranks, ranks.count.max(1)),
            ("NODE_RANK", placed, self.me().node_rank),
            ("RANK", placed && a_copy_a_node, self.me().node_rank),
            ("WORLD_SIZE", sized && placed && a_copy_a_node, nodes * ranks.count.max(1)),
        ];
        if self.cluster.elastic.is_some() {
            // Any value would be stale in some attempt. The frameworks set those that they need.
            let correct = |(name, applies, value): (_, bool, u32)| match name {
                "PET_NPROC_PER_NODE" => applies.then(|| (name, Some(value.to_string()))),
                _ => Some((name, None)),
            };
            return counts.into_iter().filter_map(correct).collect();
        }
        let overruled = counts.into_iter().filter(|(_, applies, _)| *applies);
        overruled.map(|(name, _, value)| (name, Some(value.to_string()))).collect()
    }

    fn addresses(&self, settings: &Settings) -> Vec<Correction> {
        let Self { cluster, is_set, ranks, network, facts, .. } = self;
        // If only the join can name the leader, the variable is unset, and its framework sets it later.
        let leader = self.leader_host().filter(|host| !self.has_gang() || !is_local_host(host));
        let leader = leader.or((cluster.members.len() == 1).then_some("127.0.0.1"));
        let replaced = is_set.leader && settings.hosts.is_some();
        let is_wrong = |host: &str| replaced || names_wrong_leader(host, settings, cluster);
        let mut corrections = Vec::new();
        for name in ["MASTER_ADDR", "PET_MASTER_ADDR"] {
            if facts.var(name).is_some_and(is_wrong) {
                corrections.push((name, leader.map(String::from)));
            }
        }
        let sets_port = chosen_port(settings).is_some();
        for name in ["MASTER_PORT", "PET_MASTER_PORT"].into_iter().filter(|_| sets_port) {
            corrections.push((name, Some(network.base_port.value.to_string())));
        }
        let host_in =
            |name| Some(Address::parse(facts.var(name)?).map(|at| at.host).unwrap_or_default());
        // An elastic job still needs its rendezvous, at the place that the settings name.
        let rendezvous = ranks.is_managed.then_some(RENDEZVOUS[0]);
        for name in ["JAX_COORDINATOR_ADDRESS", "PADDLE_MASTER"].into_iter().chain(rendezvous) {
            let Some(own) = host_in(name) else { continue };
            if is_wrong(&own) || sets_port {
                let host = if is_wrong(&own) || own.is_empty() { leader } else { Some(&*own) };
                corrections.push((name, host.map(|host| endpoint(host, network.base_port.value))));
            }
        }
        let is_redrawn = is_set.cluster || settings.leader.is_some() || sets_port;
        let is_local = host_in(RENDEZVOUS[0]).is_some_and(|host| is_local_host(&host));
        if !ranks.is_managed && (is_redrawn || (is_local && self.has_gang())) {
            corrections.extend(RENDEZVOUS.map(|name| (name, None)));
        }
        corrections
    }
}

/// Whether an inherited address cannot be the leader's. Any other may be its name on a faster network.
pub(super) fn names_wrong_leader(host: &str, settings: &Settings, cluster: &Cluster) -> bool {
    let by_flag = settings.hosts.as_ref().is_some_and(|hosts| hosts.is_from_flag());
    let alone = settings.nnodes.as_ref().is_some_and(|nnodes| nnodes.value.max == 1);
    let spans_nodes = cluster.members.iter().any(|m| m.node_rank > 0 || !m.role.trains());
    let listed_at = cluster.members.iter().position(|m| m.host.as_deref() == Some(host));
    settings.leader.is_some()
        || by_flag
        || alone
        || (spans_nodes && is_local_host(host))
        || (settings.hosts.is_some() && listed_at.is_some_and(|place| place > 0))
}
