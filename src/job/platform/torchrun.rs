//! torchrun's `PET_` variables, as Kubeflow's PyTorch jobs set them. They mean the same elsewhere.

use super::description::Description;
use super::reader::{Reader, variables};
use crate::base::sourced::Lookup;
use crate::job::settings::Address;
use crate::job::settings::value::{Nodes, Nproc};

variables! {
    struct Variables {
        pet_nnodes: Nodes => nnodes,
        pet_node_rank: u32 => node_rank,
        pet_nproc_per_node: Nproc => nproc_per_node,
        pet_master_addr: Address => leader,
        pet_master_port: u16 => base_port,
        pet_rdzv_endpoint: Address => leader,
        master_addr: Address => leader,
        master_port: u16 => base_port,
        world_size: u32 => nnodes,
        rank: u32 => node_rank,
    }
}

pub fn describe(reader: &mut Reader) -> Description {
    let vars = Variables::read(reader);
    let min_nodes = vars.pet_nnodes.value.and_then(|it| it.min.filter(|&min| min < it.max));
    let num_nodes = vars.pet_nnodes.map(|nodes| nodes.max);
    let nproc = vars.pet_nproc_per_node;
    reader.must_agree(&vars.pet_node_rank, &vars.rank);
    if min_nodes.is_none()
        && !reader.overruled.contains(&nproc.origin)
        && vars.world_size.value != num_nodes.value
    {
        // A word such as `auto` counts as 1 in the operator's product.
        let each = if let Some(Nproc::Count(each)) = nproc.value { each } else { 1 };
        let product = num_nodes.value.map(|nodes| nodes.saturating_mul(each));
        let product = Lookup::new(product, "PET_NNODES times PET_NPROC_PER_NODE");
        reader.must_agree(&vars.world_size, &product);
    }

    let mut node_rank = vars.pet_node_rank.or(vars.rank);
    let mut leader = vars.pet_master_addr.or(vars.master_addr);
    let worker = reader.pod_index().filter(|(stem, _)| stem.ends_with("-worker"));
    // A job with no master replica gets neither variable, and its first worker leads.
    if node_rank.value.is_none() && leader.value.is_none() {
        let host = worker.map(|(stem, _)| Address::without_port(format!("{stem}-0")));
        if host.is_some() {
            node_rank = reader.pod_rank();
        }
        leader = leader.or(vars.pet_rdzv_endpoint).or(Lookup::new(host, "the host name"));
    }
    let in_leader = leader.clone().and_then(|leader| leader.port);
    let default_port = Lookup::new(worker.map(|_| 23456), "PyTorchJob's default");
    let base_port = vars.pet_master_port.or(vars.master_port).or(in_leader).or(default_port);
    Description { node_rank, num_nodes, leader, base_port, nproc, min_nodes, ..Default::default() }
}
