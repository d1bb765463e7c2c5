//! Lightning's `fabric run`, which hands its own flags to torchrun.

use crate::base::error::Result;
use crate::job::programs::fit::Fit;
use crate::job::programs::options::Syntax;
use crate::job::programs::program::KnownProgram;

const NODES: &[&str] = &["num-nodes"];
const NODE_RANK: &[&str] = &["node-rank"];
const PROCS: &[&str] = &["devices"];
const ADDRESS: &[&str] = &["main-address"];

pub const FABRIC: KnownProgram = KnownProgram {
    executables: &["fabric run"],
    syntax: Syntax {
        anywhere: "num-nodes node-rank devices main-address main-port",
        ..Syntax::with_switches("")
    },
    has_own_port: |options| options.has(&["main-port"]),
    ranks_a_node: |options, _| {
        let listed = options.get(PROCS).filter(|devices| devices.value.contains(','));
        let listed = listed.map(|devices| devices.value.split_terminator(',').count() as u32);
        listed.or(options.number(PROCS))
    },
    ..KnownProgram::new("fabric run", fit)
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
