//! Azure Machine Learning command jobs, with a TensorFlow, PyTorch or MPI distribution.

use serde::Deserialize;

use super::description::{Description, Told};
use super::variables::{Var, told};
use super::{Probe, environment, tf_config};
use crate::base::sourced::Origin;
use crate::job::settings::Address;
use crate::os::host::Facts;

#[derive(Default, Deserialize)]
struct Variables {
    azureml_node_count: Var<u32>,
    node_rank: Var<u32>,
    master_addr: Var<Address>,
    master_port: Var<u16>,
    world_size: Var<u32>,
    rank: Var<u32>,
    local_rank: Var<u32>,
    ompi_comm_world_size: Var<u32>,
    ompi_comm_world_rank: Var<u32>,
    ompi_comm_world_local_size: Var<u32>,
    ompi_comm_world_local_rank: Var<u32>,
    az_batch_master_node: Var<Address>,
}

pub fn is_present(facts: &Facts) -> bool {
    ["AZUREML_RUN_ID", "AZUREML_EXPERIMENT_ID"].iter().any(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    let facts = probe.facts;
    let vars: Variables = probe.variables();
    let is_set = |name: &str| facts.var(name).is_some();
    let cluster = if is_set("TF_CONFIG") {
        tf_config::describe(probe, "TF_CONFIG")
    } else if is_set("OMPI_COMM_WORLD_SIZE") {
        mpi(probe, &vars)
    } else if ["NODE_RANK", "MASTER_ADDR", "WORLD_SIZE"].into_iter().any(is_set) {
        pytorch(probe, &vars)
    } else {
        Description::one_node()
    };
    Description { job_id: facts.var("AZUREML_RUN_ID").map(String::from), ..cluster }
}

fn pytorch(probe: &mut Probe, vars: &Variables) -> Description {
    let size = told!(vars.world_size);
    let alone = Told::new(size.value.filter(|&size| size == 1), Origin::variable("WORLD_SIZE"));
    let num_nodes = Told::new(probe.nnodes, Origin::Flag("nnodes".into()))
        .or(told!(vars.azureml_node_count))
        .or(alone);
    let num_nodes =
        num_nodes.clone().sourced().map_or(told!(vars.azureml_node_count), |_| num_nodes);
    let mut ranks = Description::default();
    if let Some((total, nodes @ 1..)) = size.value.zip(num_nodes.value) {
        if total % nodes != 0 && probe.is_overruled(&size.origin) {
            // It describes a job of another size, so this copy is taken for a whole node.
        } else if total % nodes != 0 {
            let counter = &num_nodes.origin;
            probe
                .problems
                .add(format!("WORLD_SIZE is {total}, no multiple of {counter}'s {nodes}"));
        } else {
            let each = Told::known(total / nodes, &num_nodes.origin);
            ranks =
                environment::per_rank(probe, told!(vars.rank), size, told!(vars.local_rank), each);
            let implied = Told::new(ranks.node_rank.value, "the node of RANK");
            probe.must_agree(&told!(vars.node_rank), &implied);
        }
    }
    Description {
        node_rank: told!(vars.node_rank).or(ranks.node_rank.clone()),
        num_nodes,
        leader: told!(vars.master_addr),
        base_port: told!(vars.master_port),
        ..ranks
    }
}

/// Azure runs mpirun itself.
fn mpi(probe: &mut Probe, vars: &Variables) -> Description {
    let (rank, size) = (told!(vars.ompi_comm_world_rank), told!(vars.ompi_comm_world_size));
    let each = told!(vars.ompi_comm_world_local_size);
    probe.require(each.clone());
    // The port there is Azure Batch's own.
    let leader = told!(vars.az_batch_master_node).map(|at| Address { port: None, ..at });
    let ranks =
        environment::per_rank(probe, rank, size, told!(vars.ompi_comm_world_local_rank), each);
    Description { leader: leader.or(told!(vars.master_addr)), ..ranks }
}
