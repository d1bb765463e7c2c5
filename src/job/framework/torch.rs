//! PyTorch: what torchrun sets and reads, and what the libraries on top of it need.

use super::context::{Context, Out, Scope};
use crate::base::cluster::Placement;
use crate::base::error::Result;

pub fn set_vars(context: &Context, out: &mut Out) -> Result<()> {
    let Context { layout, .. } = context;
    if context.scope == Scope::Service {
        return Ok(());
    }
    out.offer_unless(context.is_set.leader, "MASTER_ADDR", layout.leader()?);
    out.offer_unless(context.is_set.port, "MASTER_PORT", layout.base_port);
    match context.scope {
        Scope::Rank(placement) => for_rank(context, placement, out),
        Scope::Node => for_launcher(context, out),
        Scope::Job | Scope::Service => {}
    }
    if !context.tuning.is_drop_in {
        for_libraries(context, out);
    }
    Ok(())
}

fn for_rank(context: &Context, placement: Placement, out: &mut Out) {
    let Placement { rank, world_size, local_rank, local_size } = placement;
    let (node_rank, num_nodes) = (context.layout.me.member.node_rank, context.layout.num_nodes);
    out.set("RANK", rank);
    out.set("WORLD_SIZE", world_size);
    // Whoever starts one container for each GPU picks the GPU by this.
    let device = context.layout.device(local_rank, context.tuning.gpus);
    out.offer_unless(local_size > 1, "LOCAL_RANK", device);
    out.set("LOCAL_WORLD_SIZE", local_size);
    out.set("GROUP_RANK", node_rank);
    out.set("GROUP_WORLD_SIZE", num_nodes);
    out.set("ROLE_NAME", "default");
    out.set("ROLE_RANK", rank);
    out.set("ROLE_WORLD_SIZE", world_size);
    out.offer("TORCHELASTIC_RUN_ID", context.job_id.unwrap_or("none"));
    out.set("TORCHELASTIC_RESTART_COUNT", context.attempt);
    out.set("TORCHELASTIC_MAX_RESTARTS", context.max_restarts);
    // `True` would make every rank wait for a store in the launcher. Rank 0 hosts it instead.
    out.set("TORCHELASTIC_USE_AGENT_STORE", "False");
    if let Some(path) = context.error_file {
        out.set("TORCHELASTIC_ERROR_FILE", path.display());
    }
    out.offer("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1);
    if local_size > 1 {
        out.offer("OMP_NUM_THREADS", 1);
    }
    // The process may be a script that calls torchrun. If the node has several such processes,
    // torchrun takes each for a node of one rank.
    if !context.tuning.is_drop_in {
        let procs = if local_size > 1 { 1 } else { context.could_run };
        for_torchrun(world_size, rank, procs, out);
        // DeepSpeed's own launcher sets these.
        out.set("LOCAL_SIZE", local_size);
        out.set("CROSS_RANK", node_rank);
        out.set("CROSS_SIZE", num_nodes);
    }
}

/// Lightning starts its own processes when it finds `NODE_RANK` and no `LOCAL_RANK`.
fn for_launcher(context: &Context, out: &mut Out) {
    let layout = context.layout;
    for_torchrun(layout.num_nodes, layout.me.member.node_rank, layout.me.procs, out);
    out.set("NODE_RANK", layout.me.member.node_rank);
    out.set("WORLD_SIZE", layout.first.world_size);
}

/// torchrun takes its options from `PET_` variables.
fn for_torchrun(nodes: u32, node_rank: u32, procs: u32, out: &mut Out) {
    for name in ["MASTER_ADDR", "MASTER_PORT"] {
        let value = out.vars[name].value.clone();
        out.set(&format!("PET_{name}"), value);
    }
    out.set("PET_NNODES", nodes);
    out.set("PET_NODE_RANK", node_rank);
    out.set("PET_NPROC_PER_NODE", procs);
}

/// These libraries ignore the other ranks unless their own variables say more.
fn for_libraries(context: &Context, out: &mut Out) {
    let Context { layout, scope, tuning, .. } = *context;
    let world_size = scope.placement().unwrap_or(layout.first).world_size;
    let local_size = scope.placement().map_or(layout.me.procs, |at| at.local_size);
    if world_size > 1 && scope != Scope::Job {
        lightning(context, local_size, world_size, out);
    }
    if world_size > 1 && tuning.has_only_cpus {
        out.offer("ACCELERATE_USE_CPU", true);
    }
}

/// `Trainer` takes its defaults from `PL_TRAINER_` variables. Fabric's `LT_` ones overrule the script.
fn lightning(context: &Context, local_size: u32, world_size: u32, out: &mut Out) {
    let (layout, gpus) = (context.layout, context.tuning.gpus);
    // A rank that sees only its own GPU is to Lightning a node of one device.
    let (nodes, devices) =
        if gpus == 1 && local_size > 1 { (world_size, 1) } else { (layout.num_nodes, local_size) };
    if nodes > 1 {
        out.offer("PL_TRAINER_NUM_NODES", nodes);
        out.offer("LT_NUM_NODES", nodes);
    }
    // By default Lightning takes every GPU, or one CPU. Nothing is set for a single process that
    // may yet call a launcher to start more.
    if devices != gpus.max(1) && local_size == context.could_run.max(local_size) {
        out.offer("PL_TRAINER_DEVICES", devices);
        // The script's own list of GPUs must stand.
        if context.tuning.has_only_cpus {
            out.offer("LT_DEVICES", devices);
        }
    }
}
