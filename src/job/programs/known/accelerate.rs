//! `accelerate launch` reads no variable of a job, and starts several processes only where a flag
//! or its configuration file names a distributed type.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::base::error::Result;
use crate::job::framework::Given;
use crate::job::programs::fit::{Fit, Place};
use crate::job::programs::options::{Options, Syntax};
use crate::job::programs::program::KnownProgram;

const NODES: &[&str] = &["num-machines"];
const NODE_RANK: &[&str] = &["machine-rank"];
const TOTAL: &[&str] = &["num-processes"];
const ADDRESS: &[&str] = &["main-process-ip"];
const REMOTE: &[&str] = &["deepspeed-multinode-launcher"];
const TYPES: &[&str] = &["multi-gpu", "use-deepspeed", "use-fsdp", "use-megatron-lm"];
const USE_CPU: &str = "ACCELERATE_USE_CPU";

pub const ACCELERATE: KnownProgram = KnownProgram {
    executables: &["accelerate launch", "accelerate-launch"],
    modules: &["accelerate.commands.launch", "accelerate.commands.accelerate_cli launch"],
    syntax: Syntax::with_switches(
        "quiet q cpu multi-gpu tpu enable-cpu-affinity dynamo-use-fullgraph dynamo-use-dynamic \
         dynamo-use-regional-compilation use-deepspeed use-fsdp use-parallelism-config \
         use-megatron-lm same-network m module tpu-cluster tpu-use-sudo downcast-bf16 \
         fp8-use-autocast-during-eval debug",
    ),
    config_file,
    spans_nodes,
    has_own_port: |options| options.has(&["main-process-port"]) || options.config.is_some(),
    ranks_a_node,
    ..KnownProgram::new("accelerate launch", fit)
};

/// The part of its configuration file that describes the job.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    /// Empty where the file is named but cannot be read, as before it has been staged.
    distributed_type: String,
    use_cpu: bool,
    num_machines: Option<u32>,
    num_processes: Option<i64>,
    machine_rank: Option<u32>,
    main_process_ip: Option<String>,
    gpu_ids: Option<String>,
}

fn config(options: &Options) -> Option<Config> {
    // Accelerate itself says what is wrong with the file.
    options.config.as_ref().map(|text| serde_saphyr::from_str(text).unwrap_or_default())
}

fn config_file(options: &Options, dir: &Path, given: Given) -> Option<PathBuf> {
    if let Some(named) = options.get(&["config-file"]) {
        return Some(dir.join(&named.value));
    }
    let below = |name, rest| given(name).map(|folder| Path::new(&folder).join(rest));
    let home = below("HF_HOME", "")
        .or_else(|| below("XDG_CACHE_HOME", "huggingface"))
        .or_else(|| below("HOME", ".cache/huggingface"))?;
    Some(home.join("accelerate/default_config.yaml"))
        .filter(|it| !options.has(&["cpu"]) && it.is_file())
}

fn spans_nodes(options: &Options) -> bool {
    options.has(&["mpirun-hostfile"])
        || options.get(REMOTE).is_some_and(|it| !matches!(&*it.value, "standard" | "nossh"))
}

fn ranks_a_node(options: &Options, nodes: u32) -> Option<u32> {
    let config = config(options);
    let of_config = config.as_ref().filter(|config| config.num_machines.unwrap_or(1) == nodes);
    let total = options.number(TOTAL).or_else(|| of_config?.num_processes?.try_into().ok());
    let ids = options.get(&["gpu-ids"]).map(|ids| &ids.value);
    let ids = ids.or_else(|| config.as_ref()?.gpu_ids.as_ref()).filter(|ids| *ids != "all");
    total.map(|total| total / nodes).or(ids.map(|ids| ids.split(',').count() as u32))
}

fn fit(fit: &mut Fit) -> Result<()> {
    let (options, shape, config) = (fit.options, fit.shape, config(fit.options));
    let kind = config.as_ref().map_or("NO".into(), |config| config.distributed_type.clone());
    let (kind, config) = (kind.as_str(), config.unwrap_or_default());
    // On the leader it may be configured to reach the others through DeepSpeed or MPI.
    let has_nodes = options.has(NODES) || config.num_machines > Some(1);
    if (shape.place == Place::OnTheLeader && (has_nodes || kind.is_empty()))
        || spans_nodes(options)
        || options.has(&["tpu"])
        || kind == "XLA"
        || fit.stands_alone(NODES, ADDRESS)?
    {
        return Ok(());
    }
    let nodes = shape.nodes();
    fit.check_nodes(NODES)?;
    fit.check_node_rank(NODE_RANK)?;
    fit.check_leader(ADDRESS)?;
    fit.check_not_a_worker(ADDRESS)?;
    fit.check_port(&["main-process-port"])?;
    let is_uneven = options.number(TOTAL).is_some_and(|total| total == 0 || total % nodes != 0);
    let uneven = options.get(TOTAL).filter(|_| is_uneven);
    fit.refuse(uneven, format!("that is the total of {nodes} equal nodes"))?;
    let here = fit.ranks_here(TOTAL)?;
    let has_type = options.has(TYPES) || !matches!(kind, "NO" | "MULTI_CPU");
    // With one GPU it starts the script once, which inherits the variables of a rank.
    let inherits = !has_type && shape.gpus == 1 && here == 1 && (fit.given)("RANK").is_some();
    let is_needed = |is_configured: bool| nodes > 1 && !inherits && !is_configured;
    let has_nodes = config.num_machines == Some(nodes);
    let has_rank = config.machine_rank.unwrap_or(0) == shape.node_rank;
    fit.add(NODES, &[&"--num_machines", &nodes], is_needed(has_nodes));
    fit.add(NODE_RANK, &[&"--machine_rank", &shape.node_rank], is_needed(has_rank));
    // It divides this by the number of nodes. Each node gives its own total, so sizes may differ.
    fit.add(TOTAL, &[&"--num_processes", &(here * nodes)], is_needed(has_nodes));
    let has_address = config.main_process_ip.is_some();
    fit.add(ADDRESS, &[&"--main_process_ip", &shape.leader], is_needed(has_address));
    fit.add(&["main-process-port"], &[&"--main_process_port", &shape.port], false);
    if options.has(&["use-deepspeed"]) || (kind == "DEEPSPEED" && !options.has(TYPES)) {
        fit.add(REMOTE, &[&"--deepspeed_multinode_launcher", &"standard"], false);
        // With this variable set, Accelerate would not use DeepSpeed.
        fit.set(USE_CPU, false);
    }
    if !has_type && here * nodes > 1 {
        // `--cpu` starts one process and leaves the rest to mpirun. The variable starts them all.
        let on_cpus = options.get(&["cpu"]);
        on_cpus.iter().for_each(|option| fit.drop_option(option));
        if on_cpus.is_some() || config.use_cpu {
            fit.set(USE_CPU, true);
        }
        fit.add(TYPES, &[&"--multi_gpu"], shape.gpus <= 1 && !inherits);
    }
    Ok(())
}
