//! Lightning's `fabric run`, which hands its own flags to torchrun.

use super::Known;
use super::fit::Fit;
use crate::base::error::Result;

const NODES: &[&str] = &["num-nodes"];
const NODE_RANK: &[&str] = &["node-rank"];
const PROCS: &[&str] = &["devices"];
const ADDRESS: &[&str] = &["main-address"];
/// It takes these after the script too.
pub const OPTIONS: &[&str] = &["num-nodes", "node-rank", "devices", "main-address", "main-port"];

pub const FABRIC: Known = Known {
    name: "fabric run",
    programs: &["fabric run"],
    modules: &[],
    switches: &[],
    spans_nodes: |_| false,
    ranks_a_node: |call, _| {
        let listed = call.options.get(PROCS).filter(|devices| devices.value.contains(','));
        let listed = listed.map(|devices| devices.value.split_terminator(',').count() as u32);
        listed.or(call.options.number(PROCS))
    },
    fit,
};

fn fit(fit: &mut Fit) -> Result<()> {
    if fit.stands_alone(NODES, ADDRESS)? {
        return Ok(());
    }
    let (shape, here) = (fit.shape, fit.ranks_here(PROCS)?);
    let is_needed = shape.nodes() > 1;
    fit.check_nodes(NODES)?;
    fit.check_node_rank(NODE_RANK)?;
    fit.check_leader(ADDRESS)?;
    fit.check_port(&["main-port"])?;
    fit.add(NODES, &[&"--num-nodes", &shape.nodes()], is_needed);
    fit.add(NODE_RANK, &[&"--node-rank", &shape.node_rank], shape.node_rank > 0);
    fit.add(PROCS, &[&"--devices", &here], false);
    fit.add(ADDRESS, &[&"--main-address", &shape.leader], false);
    fit.add(&["main-port"], &[&"--main-port", &shape.port], false);
    Ok(())
}
