//! No platform, but a cluster that someone described in TensorFlow's or PyTorch's variables.

use serde::Deserialize;

use super::description::{Copies, Description, Told};
use super::variables::{Var, told};
use super::{MAX_NODES, Probe, kubeflow, tf_config};
use crate::job::settings::Address;
use crate::os::host::Facts;

#[derive(Default, Deserialize)]
struct Variables {
    master_addr: Var<Address>,
    master_port: Var<u16>,
    world_size: Var<u32>,
    rank: Var<u32>,
    local_rank: Var<u32>,
    local_world_size: Var<u32>,
}

pub fn is_present(facts: &Facts) -> bool {
    ["TF_CONFIG", "PET_NNODES"].iter().any(|name| facts.var(name).is_some()) || has_rank(facts)
}

fn has_rank(facts: &Facts) -> bool {
    ["MASTER_ADDR", "WORLD_SIZE", "RANK"].iter().all(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    if probe.facts.var("TF_CONFIG").is_some() {
        return tf_config::describe(probe, "TF_CONFIG");
    }
    if !has_rank(probe.facts) && probe.facts.var("PET_NNODES").is_some() {
        return kubeflow::torchrun(probe);
    }
    // torchrun, or another trainit, has started this process as a rank already.
    let managed = probe.facts.var("TORCHELASTIC_RUN_ID").is_some();
    let vars: Variables = probe.variables();
    let (rank, size) = (told!(vars.rank), told!(vars.world_size));
    let local = (told!(vars.local_rank), told!(vars.local_world_size));
    let even = |each: &u32| *each > 1 && size.value.is_some_and(|size| size % each == 0);
    let ranks = match local.1.value.filter(even) {
        Some(each) => per_rank(probe, rank, size, local.0, Told::known(each, local.1.origin)),
        None => Description { node_rank: rank, num_nodes: size, ..Description::default() },
    };
    let (leader, base_port) = (told!(vars.master_addr), told!(vars.master_port));
    Description { leader, base_port, managed, ..ranks }
}

/// For pods that are told `RANK` and `WORLD_SIZE`, both counting pods.
pub fn per_pod(probe: &mut Probe) -> Description {
    let vars: Variables = probe.variables();
    Description {
        node_rank: told!(vars.rank),
        num_nodes: told!(vars.world_size),
        leader: told!(vars.master_addr),
        base_port: told!(vars.master_port),
        ..Description::default()
    }
}

/// For a command that is started once for each rank, with `each` ranks on every node.
pub fn per_rank(
    probe: &mut Probe,
    rank: Told<u32>,
    size: Told<u32>,
    local_rank: Told<u32>,
    each: Told<u32>,
) -> Description {
    let (total, count) = (size.value.unwrap_or(1), each.value.unwrap_or(1));
    if total > MAX_NODES || total.checked_rem(count) != Some(0) {
        let (size, each) = (size.origin, each.origin);
        let rule = format!("a multiple of the {count} ranks a node of {each}, up to {MAX_NODES}");
        probe.problems.add(format!("{size} is {total}; expected {rule}"));
        return Description::one_node();
    }
    let place =
        Told::new(rank.value.map(|rank| rank % count), format!("{} modulo {count}", rank.origin));
    probe.must_agree(&local_rank, &place);
    let per_node = vec![count; (total / count) as usize];
    Description {
        num_nodes: size.map(|total| total / count),
        node_rank: rank.map(|rank| rank / count),
        copies: (count > 1).then(|| Copies { per_node, local_rank: local_rank.or(place) }),
        ..Description::default()
    }
}
