//! Libraries on top of PyTorch that ignore the other ranks unless their own variables say more.

use super::context::{Context, Out, Scope};

pub fn set_vars(context: &Context, out: &mut Out) {
    let layout = context.layout;
    let (local_size, world_size) = match context.scope {
        Scope::Rank(placement) => (placement.local_size, placement.world_size),
        Scope::Node => (layout.me.procs, layout.first.world_size),
        Scope::Job => return on_cpus(context, layout.first.world_size, out),
        Scope::Service => return,
    };
    if let Scope::Rank(_) = context.scope {
        // DeepSpeed's own launcher sets these.
        out.set("LOCAL_SIZE", local_size);
        out.set("CROSS_RANK", layout.me.member.node_rank);
        out.set("CROSS_SIZE", layout.num_nodes);
    }
    if world_size > 1 {
        lightning(context, local_size, world_size, out);
    }
    on_cpus(context, world_size, out);
}

fn on_cpus(context: &Context, world_size: u32, out: &mut Out) {
    if context.tuning.has_only_cpus && world_size > 1 {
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
