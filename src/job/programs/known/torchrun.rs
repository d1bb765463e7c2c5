//! torchrun takes the job from its `PET_` variables, so its flags are mostly only checked.

use crate::base::error::Result;
use crate::job::programs::fit::Fit;
use crate::job::programs::options::Syntax;
use crate::job::programs::program::KnownProgram;

const NODES: &[&str] = &["nnodes"];
const NODE_RANK: &[&str] = &["node-rank"];
const PROCS: &[&str] = &["nproc-per-node"];
const ADDRESS: &[&str] = &["master-addr"];
const ENDPOINT: &[&str] = &["rdzv-endpoint"];
const STANDALONE: &[&str] = &["standalone"];

pub const TORCHRUN: KnownProgram = KnownProgram {
    executables: &["torchrun"],
    modules: &["torch.distributed.run", "torch.distributed.launch"],
    syntax: Syntax::with_switches("standalone m module run-path use-env virtual-local-rank"),
    daemons: &["pt_elastic"],
    has_own_port: |options| options.has(&["master-port", "rdzv-endpoint", "standalone"]),
    needs_to_be_told: |options| !options.has(PROCS) && !options.has(NODES),
    can_be_one_rank,
    ranks_a_node: |options, _| options.number(PROCS),
    ..KnownProgram::new("torchrun", fit)
};

fn fit(fit: &mut Fit) -> Result<()> {
    if fit.stands_alone(NODES, &[ADDRESS, ENDPOINT].concat())? {
        return Ok(());
    }
    let (options, shape) = (fit.options, fit.shape);
    let procs = fit.ranks_here(PROCS)?;
    if shape.nodes() == 1 {
        return Ok(());
    }
    fit.refuse(options.get(STANDALONE), format!("the job has {} nodes", shape.nodes()))?;
    fit.check_nodes(NODES)?;
    fit.check_leader(ENDPOINT)?;
    fit.check_port(&["rdzv-endpoint", "master-port"])?;
    if !options.has(ENDPOINT) {
        fit.check_leader(ADDRESS)?;
        fit.check_not_a_worker(ADDRESS)?;
    }
    // Only the static rendezvous reads the node rank and the master's address.
    if options.get(&["rdzv-backend"]).is_some_and(|backend| backend.value != "static") {
        let is_needed = (fit.given)("PET_RDZV_ENDPOINT").is_none();
        fit.add(ENDPOINT, &[&"--rdzv_endpoint", &shape.endpoint()], is_needed);
    } else {
        fit.check_node_rank(NODE_RANK)?;
    }
    // `sudo`, `env -i` and `--framework` can each keep the variables from it.
    if (fit.given)("PET_NNODES").is_none() {
        let is_static = !options.has(&["rdzv-backend"]);
        fit.add(NODES, &[&"--nnodes", &shape.nodes()], true);
        fit.add(NODE_RANK, &[&"--node_rank", &shape.node_rank], is_static && shape.node_rank > 0);
        fit.add(PROCS, &[&"--nproc_per_node", &procs], false);
        fit.add(ADDRESS, &[&"--master_addr", &shape.leader], false);
        fit.add(&["master-port"], &[&"--master_port", &shape.port], false);
    }
    Ok(())
}

/// When it runs for each rank, torchrun is told that each is a node of one rank. That is one job,
/// but with several GPUs every rank would take the first.
fn can_be_one_rank(fit: &Fit) -> bool {
    let options = fit.options;
    fit.shape.gpus <= 1
        && !options.has(&[NODES, NODE_RANK, STANDALONE, &["rdzv-backend"]].concat())
        && options.get(PROCS).is_none_or(|procs| procs.value == "1")
}
