//! SkyPilot tasks.

use super::description::{Description, Task};
use super::reader::{Reader, any_is_set, variables};
use crate::base::cluster::Role;
use crate::base::sourced::Lookup;
use crate::job::settings::Address;
use crate::job::settings::value::Nproc;
use crate::os::host::Facts;

variables! {
    struct Variables in "SKYPILOT_" {
        node_ips: Vec<Address>,
        node_rank: u32 => node_rank,
        num_nodes: u32 => nnodes,
        num_gpus_per_node: u32 => nproc_per_node,
        task_id: String,
    }
}

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS"])
}

pub fn describe(reader: &mut Reader) -> Description {
    let vars = Variables::read(reader);
    Description {
        job_id: vars.task_id.value,
        leader: Lookup::new(None, &vars.node_ips.origin),
        tasks: vars.node_ips.map(|hosts| Task::list(Role::Worker, hosts)),
        num_nodes: vars.num_nodes,
        node_rank: vars.node_rank,
        nproc: vars.num_gpus_per_node.and_then(|gpus| (gpus > 0).then_some(Nproc::Count(gpus))),
        nproc_counts_gpus: true,
        ..Description::default()
    }
}
