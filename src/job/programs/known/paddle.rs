//! PaddlePaddle's launcher, which takes the job from its `PADDLE_` variables.

use crate::base::error::Result;
use crate::job::framework::Framework;
use crate::job::programs::fit::Fit;
use crate::job::programs::program::KnownProgram;

const NODES: &[&str] = &["nnodes"];
const PROCS: &[&str] = &["nproc-per-node"];
/// Each of these describes the cluster.
const CLUSTER: &[&str] = &["master", "ips", "servers", "workers", "trainers"];

pub const PADDLE: KnownProgram = KnownProgram {
    executables: &["fleetrun"],
    modules: &["paddle.distributed.launch"],
    framework: Some(Framework::Paddle),
    ranks_a_node: |options, _| {
        let listed = options.get(&["devices", "gpus"]);
        options.number(PROCS).or(listed.map(|ids| ids.value.split(',').count() as u32))
    },
    ..KnownProgram::new("paddle.distributed.launch", fit)
};

fn fit(fit: &mut Fit) -> Result<()> {
    if fit.stands_alone(NODES, CLUSTER)? || fit.shape.nodes() == 1 {
        return Ok(());
    }
    let (shape, here) = (fit.shape, fit.ranks_here(PROCS)?);
    fit.check_nodes(NODES)?;
    fit.check_node_rank(&["rank"])?;
    fit.check_leader(&["master"])?;
    let has_servers = (fit.given)("PADDLE_PSERVERS_IP_PORT_LIST").is_some();
    if !fit.options.has(CLUSTER) && !has_servers {
        fit.offer("PADDLE_MASTER", shape.endpoint(), true);
        fit.offer("PADDLE_NNODES", shape.nodes(), true);
        fit.offer("PADDLE_RANK", shape.node_rank, false);
        fit.offer("PADDLE_NPROC_PER_NODE", here, false);
    }
    Ok(())
}
