//! SkyPilot tasks.

use serde::Deserialize;

use super::Probe;
use super::description::{Description, Task, Told};
use super::variables::{Var, told};
use crate::base::cluster::Role;
use crate::base::sourced::Origin;
use crate::job::settings::Address;
use crate::job::settings::value::Nproc;
use crate::os::host::Facts;

#[derive(Default, Deserialize)]
struct Variables {
    skypilot_node_ips: Var<Vec<Address>>,
    skypilot_node_rank: Var<u32>,
    skypilot_num_nodes: Var<u32>,
    skypilot_num_gpus_per_node: Var<u32>,
    skypilot_task_id: Var<String>,
}

pub fn is_present(facts: &Facts) -> bool {
    ["SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS"].iter().any(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    let vars: Variables = probe.variables();
    let gpus = told!(vars.skypilot_num_gpus_per_node);
    Description {
        job_id: told!(vars.skypilot_task_id).value,
        tasks: told!(vars.skypilot_node_ips).map(|hosts| Task::list(Role::Worker, hosts)),
        leader: Told::new(None, Origin::variable("SKYPILOT_NODE_IPS")),
        num_nodes: told!(vars.skypilot_num_nodes),
        node_rank: told!(vars.skypilot_node_rank),
        nproc: Told::new(gpus.value.filter(|&gpus| gpus > 0).map(Nproc::Count), gpus.origin),
        nproc_counts_gpus: true,
        ..Description::default()
    }
}
