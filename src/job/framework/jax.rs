//! JAX. It reads the coordinator and the devices itself; scripts pass it the count and the id.

use super::context::{Context, Out, Scope};
use super::layout::endpoint;
use crate::base::error::Result;

pub fn set_vars(context: &Context, out: &mut Out) -> Result<()> {
    let (layout, gpus) = (context.layout, context.tuning.gpus);
    let (id, count, local_rank, local_size) = match context.scope {
        Scope::Rank(at) => (at.rank, at.world_size, at.local_rank, at.local_size),
        Scope::Node => (layout.me.member.node_rank, layout.num_nodes, 0, 1),
        Scope::Job | Scope::Service => return Ok(()),
    };
    let overruled = context.is_set.leader || context.is_set.port;
    let coordinator = endpoint(layout.leader()?, layout.base_port);
    out.offer_unless(overruled, "JAX_COORDINATOR_ADDRESS", coordinator);
    out.set("JAX_NUM_PROCESSES", count);
    out.set("JAX_PROCESS_ID", id);
    // Left unset, every process would take every device; or, under Slurm, only one.
    if gpus > 0 {
        let each = (gpus / local_size).max(1);
        let first = local_rank * each % gpus;
        let devices: Vec<_> = (first..first + each).map(|device| device.to_string()).collect();
        out.offer("JAX_LOCAL_DEVICE_IDS", devices.join(","));
    }
    Ok(())
}
