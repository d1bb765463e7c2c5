//! No platform, but a cluster that someone described in TensorFlow's or PyTorch's variables.

use super::description::{Copies, Description, MAX_NODES};
use super::reader::{Reader, any_is_set, variables};
use super::{tf_config, torchrun};
use crate::base::sourced::{Lookup, Origin};
use crate::job::settings::Address;
use crate::job::settings::value::{Nproc, Value};
use crate::os::host::Facts;

variables! {
    struct Variables {
        master_addr: Address => leader,
        master_port: u16 => base_port,
        world_size: u32 => nnodes,
        rank: u32 => node_rank,
        local_rank: u32,
        local_world_size: u32,
    }
}

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["TF_CONFIG", "PET_NNODES"]) || has_rank(facts)
}

fn has_rank(facts: &Facts) -> bool {
    ["MASTER_ADDR", "WORLD_SIZE", "RANK"].iter().all(|name| facts.var(name).is_some())
}

pub fn describe(reader: &mut Reader) -> Description {
    if reader.facts.var("TF_CONFIG").is_some() {
        return tf_config::describe(reader, "TF_CONFIG");
    }
    if !has_rank(reader.facts) && reader.facts.var("PET_NNODES").is_some() {
        return torchrun::describe(reader);
    }
    // torchrun, or another trainit, has started this process as a rank already.
    let managed = reader.facts.var("TORCHELASTIC_RUN_ID").is_some();
    let vars = Variables::read(reader);
    let size = vars.world_size;
    let is_even = |each: &u32| *each > 1 && size.value.is_some_and(|size| size % each == 0);
    let ranks = match vars.local_world_size.value.filter(is_even) {
        Some(_) => per_rank(reader, vars.rank, size, vars.local_rank, vars.local_world_size),
        None => Description { node_rank: vars.rank, num_nodes: size, ..Description::default() },
    };
    Description { leader: vars.master_addr, base_port: vars.master_port, managed, ..ranks }
}

/// Adds what these variables say to the description of whichever platform this is.
pub fn supplement(mut description: Description, reader: &mut Reader) -> Description {
    const NPROC: &str = "PET_NPROC_PER_NODE";
    let is_alone = !description.describes_a_cluster() && !description.managed;
    if is_alone && is_present(reader.facts) && reader.problems.is_empty() {
        // The platform started one container, and someone else has joined several into a job.
        description = Description { data: description.data, ..describe(reader) };
    }
    if let Some(Ok(nproc)) = reader.facts.var(NPROC).map(Nproc::parse) {
        description.nproc = Lookup::known(nproc, Origin::variable(NPROC));
        description.nproc_counts_gpus = false;
    }
    description
}

/// For pods whose `RANK` and `WORLD_SIZE` count pods.
pub fn per_pod(reader: &mut Reader) -> Description {
    let vars = Variables::read(reader);
    let pods = Description::ranked(vars.rank, vars.world_size, vars.master_addr);
    Description { base_port: vars.master_port, ..pods }
}

/// For a command that is started once for each rank, with `each` ranks on every node.
pub fn per_rank(
    reader: &mut Reader,
    rank: Lookup<u32>,
    size: Lookup<u32>,
    local_rank: Lookup<u32>,
    each: Lookup<u32>,
) -> Description {
    let (total, count) = (size.value.unwrap_or(1), each.value.unwrap_or(1));
    if total > MAX_NODES || total.checked_rem(count) != Some(0) {
        let (size, each) = (size.origin, each.origin);
        let rule = format!("a multiple of the {count} ranks a node of {each}, up to {MAX_NODES}");
        reader.problems.add(format!("{size} is {total}; expected {rule}"));
        return Description::default();
    }
    let origin = format!("{} modulo {count}", rank.origin);
    let place = Lookup::new(rank.value.map(|rank| rank % count), origin);
    reader.must_agree(&local_rank, &place);
    let per_node = vec![count; (total / count) as usize];
    Description {
        num_nodes: size.map(|total| total / count),
        node_rank: rank.map(|rank| rank / count),
        copies: (count > 1).then(|| Copies { per_node, local_rank: local_rank.or(place) }),
        ..Description::default()
    }
}
