//! AWS Batch multi-node parallel jobs.

use serde::Deserialize;

use super::Probe;
use super::description::{Description, Told};
use super::variables::{Var, told};
use crate::job::settings::Address;
use crate::os::host::Facts;

#[derive(Default, Deserialize)]
struct Variables {
    aws_batch_job_id: Var<String>,
    aws_batch_job_num_nodes: Var<u32>,
    aws_batch_job_node_index: Var<u32>,
    aws_batch_job_main_node_index: Var<u32>,
    aws_batch_job_main_node_private_ipv4_address: Var<Address>,
}

pub fn is_present(facts: &Facts) -> bool {
    ["AWS_BATCH_JOB_NUM_NODES", "AWS_BATCH_JOB_ID"].iter().any(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    let vars: Variables = probe.variables();
    // Each node's id is the job's, then `#` and its index.
    let job_id =
        told!(vars.aws_batch_job_id).value.and_then(|id| id.split('#').next().map(String::from));
    if probe.facts.var("AWS_BATCH_JOB_NUM_NODES").is_none()
        && vars.aws_batch_job_node_index.is_none()
    {
        return Description { job_id, ..Description::one_node() };
    }
    let num_nodes = told!(vars.aws_batch_job_num_nodes);
    let main = probe.require(told!(vars.aws_batch_job_main_node_index)).unwrap_or(0);
    if let Some(count) = num_nodes.value.filter(|&count| main >= count) {
        let counter = &num_nodes.origin;
        probe
            .problems
            .add(format!("AWS_BATCH_JOB_MAIN_NODE_INDEX is {main}, but {counter} is {count}"));
    }
    // The main node need not have index 0. It takes rank 0, and the rest keep their order.
    let rank = |index: u32| if index == main { 0 } else { index + u32::from(index < main) };
    let node_rank = told!(vars.aws_batch_job_node_index).map(rank);
    let leader = match told!(vars.aws_batch_job_main_node_private_ipv4_address) {
        // Only the children are told.
        Told { value: None, .. } if node_rank.value == Some(0) => Told::default(),
        told => told,
    };
    Description { job_id, num_nodes, node_rank, leader, ..Description::default() }
}
