//! Azure Machine Learning command jobs, with a TensorFlow, PyTorch or MPI distribution.

use super::description::Description;
use super::reader::{Reader, any_is_set, variables};
use super::{environment, tf_config};
use crate::base::sourced::{Lookup, Origin};
use crate::job::settings::Address;
use crate::os::host::Facts;

variables! {
    struct Variables {
        azureml_run_id: String,
        azureml_node_count: u32 => nnodes,
        az_batch_master_node: Address => leader,
        node_rank: u32 => node_rank,
        master_addr: Address => leader,
        master_port: u16 => base_port,
        world_size: u32 => nnodes,
        rank: u32 => node_rank,
        local_rank: u32,
    }
}

variables! {
    struct Mpi in "OMPI_COMM_WORLD_" {
        size: u32,
        rank: u32,
        local_size: u32,
        local_rank: u32,
    }
}

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["AZUREML_RUN_ID", "AZUREML_EXPERIMENT_ID"])
}

pub fn describe(reader: &mut Reader) -> Description {
    let (vars, mpi) = (Variables::read(reader), Mpi::read(reader));
    let job_id = vars.azureml_run_id.value.clone();
    let cluster = if reader.facts.var("TF_CONFIG").is_some() {
        tf_config::describe(reader, "TF_CONFIG")
    } else if reader.is_set(&mpi.size) {
        under_mpirun(reader, vars, mpi)
    } else if any_is_set(reader.facts, &["NODE_RANK", "MASTER_ADDR", "WORLD_SIZE"]) {
        pytorch(reader, vars)
    } else {
        Description::default()
    };
    Description { job_id, ..cluster }
}

fn pytorch(reader: &mut Reader, vars: Variables) -> Description {
    let size = vars.world_size;
    let alone = size.clone().and_then(|size| (size == 1).then_some(1));
    let num_nodes = match reader.nnodes {
        Some(nnodes) => Lookup::known(nnodes, Origin::Flag("nnodes".into())),
        None => vars.azureml_node_count.or(alone),
    };
    let mut ranks = Description::default();
    if let Some((total, nodes @ 1..)) = size.value.zip(num_nodes.value) {
        let counter = &num_nodes.origin;
        if total % nodes == 0 {
            let each = Lookup::known(total / nodes, counter);
            ranks = environment::per_rank(reader, vars.rank, size, vars.local_rank, each);
            let implied = Lookup::new(ranks.node_rank.value, "the node of RANK");
            reader.must_agree(&vars.node_rank, &implied);
        } else if !reader.overruled.contains(&size.origin) {
            // If it is overruled, it describes a job of another size, and this copy is a whole node.
            let problem = format!("WORLD_SIZE is {total}, no multiple of {counter}'s {nodes}");
            reader.problems.add(problem);
        }
    }
    let node_rank = vars.node_rank.or(ranks.node_rank.clone());
    let (leader, base_port) = (vars.master_addr, vars.master_port);
    Description { node_rank, num_nodes, leader, base_port, ..ranks }
}

/// Azure runs mpirun itself.
fn under_mpirun(reader: &mut Reader, vars: Variables, mpi: Mpi) -> Description {
    reader.require(&mpi.local_size);
    // The port there is Azure Batch's own.
    let leader = vars.az_batch_master_node.map(|at| Address::without_port(at.host));
    let ranks = environment::per_rank(reader, mpi.rank, mpi.size, mpi.local_rank, mpi.local_size);
    Description { leader: leader.or(vars.master_addr), ..ranks }
}
