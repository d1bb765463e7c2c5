//! DeepSpeed's launcher. With `--no_ssh` it runs once a node, and needs neither ssh nor pdsh.

use super::mpi::HOSTFILE;
use crate::base::error::Result;
use crate::job::programs::fit::{Fit, Place, is_loopback};
use crate::job::programs::options::{Options, Syntax};
use crate::job::programs::program::KnownProgram;

const HOSTS: &[&str] = &["hostfile", "H"];
const NODES: &[&str] = &["num-nodes"];
const NODE_RANK: &[&str] = &["node-rank"];
const PROCS: &[&str] = &["num-gpus", "num-accelerators"];
const ADDRESS: &[&str] = &["master-addr"];
const FILTERS: &[&str] = &["include", "i", "exclude", "e"];
const NO_SSH: &[&str] = &["no-ssh"];

pub const DEEPSPEED: KnownProgram = KnownProgram {
    executables: &["deepspeed", "deepspeed.pt", "ds"],
    modules: &["deepspeed.launcher.runner"],
    syntax: Syntax::with_switches(
        "module force-multi save-pid bind-cores-to-rank q quiet elastic-training",
    ),
    daemon_module: Some("deepspeed.launcher.launch"),
    spans_nodes,
    names_hosts: |options| options.has(HOSTS),
    has_own_port: |options| options.has(&["master-port"]),
    ranks_a_node: |options, _| options.number(PROCS),
    ..KnownProgram::new("deepspeed", fit)
};

fn spans_nodes(options: &Options) -> bool {
    !options.has(NO_SSH) && options.has(&[HOSTS, &["launcher", "force-multi"]].concat())
}

fn fit(fit: &mut Fit) -> Result<()> {
    let (options, shape) = (fit.options, fit.shape);
    let from_the_leader = shape.place == Place::OnTheLeader && !options.has(NO_SSH);
    let picks_devices = shape.nodes() == 1 && options.has(FILTERS);
    if !from_the_leader
        && (spans_nodes(options) || picks_devices || fit.stands_alone(NODES, ADDRESS)?)
    {
        return Ok(());
    }
    let is_needed = shape.nodes() > 1;
    if options.number(NODES).is_some() {
        fit.check_nodes(NODES)?;
    }
    fit.check_leader(ADDRESS)?;
    fit.check_not_a_worker(ADDRESS)?;
    fit.check_port(&["master-port"])?;
    let names_this_node = |value: &str| is_loopback(value.split(':').next().unwrap_or_default());
    let filter = options.get(FILTERS).filter(|it| !from_the_leader || names_this_node(&it.value));
    let size = format!("the job has {} nodes", shape.nodes());
    fit.refuse(filter.filter(|_| is_needed && !options.has(HOSTS)), size)?;
    let here = fit.ranks_here(PROCS)?;
    if from_the_leader {
        fit.add(HOSTS, &[&"--hostfile", &shape.folder.join(HOSTFILE).display()], is_needed);
    } else {
        fit.check_node_rank(NODE_RANK)?;
        list_nodes(fit, here);
        fit.add(NO_SSH, &[&"--no_ssh"], is_needed);
        fit.add(NODE_RANK, &[&"--node_rank", &shape.node_rank], is_needed);
    }
    fit.add(ADDRESS, &[&"--master_addr", &shape.leader], false);
    fit.add(&["master-port"], &[&"--master_port", &shape.port], false);
    Ok(())
}

/// Writes a host file. DeepSpeed overwrites `CUDA_VISIBLE_DEVICES` with a node's slot numbers. So
/// if that variable chooses GPUs, the node gets slots up to the highest, for `--include` to pick.
fn list_nodes(fit: &mut Fit, here: u32) {
    let (options, shape) = (fit.options, fit.shape);
    if options.has(HOSTS) {
        return;
    }
    let visible = (fit.given)("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let chosen: Vec<u32> =
        visible.split(',').map_while(|id| id.trim().parse().ok()).take(here as usize).collect();
    let picks = chosen.len() == here as usize && !chosen.iter().copied().eq(0..here);
    let own_figure = options.number(PROCS).is_some();
    let slots_of = |(node, &procs): (usize, &u32)| match node as u32 == shape.node_rank {
        true if picks => chosen.clone(),
        _ => (0..if own_figure { here } else { procs }).collect(),
    };
    let nodes: Vec<Vec<u32>> = shape.procs.iter().enumerate().map(slots_of).collect();
    let line = |(node, slots): (usize, &Vec<u32>)| {
        format!("node{node} slots={}\n", slots.iter().max().map_or(1, |last| last + 1))
    };
    let file = fit.write("deepspeed-hostfile", nodes.iter().enumerate().map(line).collect());
    fit.add(HOSTS, &[&"--hostfile", &file], shape.nodes() > 1);
    if picks {
        let pick = |(node, slots): (usize, &Vec<u32>)| {
            let slots: Vec<_> = slots.iter().map(u32::to_string).collect();
            format!("node{node}:{}", slots.join(","))
        };
        let filter = nodes.iter().enumerate().map(pick).collect::<Vec<_>>().join("@");
        // DeepSpeed refuses these beside a filter, and the filter says the same.
        [NODES, PROCS].iter().filter_map(|it| options.get(it)).for_each(|it| fit.drop_option(it));
        fit.add(FILTERS, &[&"--include", &filter], false);
    }
}
