//! AWS Batch multi-node parallel jobs.

use super::description::Description;
use super::reader::{Reader, any_is_set, variables};
use crate::base::sourced::Lookup;
use crate::job::settings::Address;
use crate::os::host::Facts;

variables! {
    struct Variables in "AWS_BATCH_JOB_" {
        id: String,
        num_nodes: u32 => nnodes,
        node_index: u32 => node_rank,
        main_node_index: u32,
        main_node_private_ipv4_address: Address => leader,
    }
}

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["AWS_BATCH_JOB_NUM_NODES", "AWS_BATCH_JOB_ID"])
}

pub fn describe(reader: &mut Reader) -> Description {
    let vars = Variables::read(reader);
    // Each node's id is the job's, then `#` and its index.
    let job_id = vars.id.value.and_then(|id| id.split('#').next().map(String::from));
    if !reader.is_set(&vars.num_nodes) && vars.node_index.value.is_none() {
        return Description { job_id, ..Description::default() };
    }
    reader.require(&vars.main_node_index);
    let (main, num_nodes) = (vars.main_node_index.value.unwrap_or(0), vars.num_nodes);
    if let Some(count) = num_nodes.value.filter(|&count| main >= count) {
        let (index, counter) = (&vars.main_node_index.origin, &num_nodes.origin);
        reader.problems.add(format!("{index} is {main}, but {counter} is {count}"));
    }
    // The main node need not have index 0. It takes rank 0, and the rest keep their order.
    let rank = |index: u32| if index == main { 0 } else { index + u32::from(index < main) };
    let node_rank = vars.node_index.map(rank);
    let leader = match vars.main_node_private_ipv4_address {
        // The main node does not get its own address.
        Lookup { value: None, .. } if node_rank.value == Some(0) => Lookup::default(),
        address => address,
    };
    Description { job_id, num_nodes, node_rank, leader, ..Description::default() }
}
