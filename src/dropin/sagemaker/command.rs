//! The command line, which depends on the fetched code and on what is installed.

use std::io::Read;
use std::path::Path;

use super::distribution::Switch;
use super::entry_point::Kind;
use super::launch::TORCH_PORT;
use super::request::Request;
use crate::base::error::Result;
use crate::base::python::Value;

/// Serves this host's share of the variables until it is stopped. It leaves the GPUs to the script.
const TENSORFLOW_SERVER: &str = "\
import json, os, sys, tensorflow as tf
cluster = tf.train.ClusterSpec(json.loads(os.environ['TF_CONFIG'])['cluster'])
no_gpu = tf.compat.v1.ConfigProto(device_count={'GPU': 0})
tf.distribute.Server(cluster, job_name='ps', task_index=int(sys.argv[1]), config=no_gpu).join()";

/// Everything before the hyperparameters.
pub fn program(request: &Request, kind: Kind, has_mpi4py: bool) -> Result<Vec<String>> {
    let (python, name) = (request.python, request.entry_point.name());
    let switch = request.distribution.switch;
    check_kind(request, kind)?;
    let under_mpirun = switch.is_some_and(Switch::uses_mpirun);
    // With it an uncaught exception aborts the job, where MPI_Finalize would wait for ever.
    let interpreter = if under_mpirun && has_mpi4py {
        words(&[python, "-m", "mpi4py"])
    } else {
        words(&[python])
    };
    let program = match (kind, switch) {
        (Kind::Command, _) => executable(&request.config.layout.code(), name),
        (Kind::Module, _) => [interpreter, words(&["-m", &request.entry_point.module()])].concat(),
        (Kind::Script, Some(Switch::TorchDistributed)) if request.compiles_for_neuron() => {
            neuron_compiler(request)?
        }
        (Kind::Script, Some(Switch::TorchDistributed)) => words(&[python, "-u", name]),
        (Kind::Script, Some(Switch::Xla)) => {
            let gpus = request.hardware.gpus.to_string();
            words(&[python, "-m", "torch_xla.distributed.xla_spawn", "--num_gpus", &gpus, name])
        }
        (Kind::Script, _) if under_mpirun => [interpreter, words(&[name])].concat(),
        (Kind::Script, _) => words(&[python, "--", name]),
    };
    Ok([wrapper(request), program].concat())
}

pub fn check_kind(request: &Request, kind: Kind) -> Result<()> {
    let (Some(switch @ (Switch::TorchDistributed | Switch::Xla)), Kind::Module | Kind::Command) =
        (request.distribution.switch, kind)
    else {
        return Ok(());
    };
    let what = if kind == Kind::Module { "part of a package (setup.py)" } else { "a command" };
    let problem = format!("needs a Python script, but `{}` is {what}", request.entry_point.name());
    Err(request.refusal(switch, problem).hint("use a .py entry point with no setup.py beside it"))
}

pub fn tensorflow_server(request: &Request) -> Vec<String> {
    words(&[request.python, "-c", TENSORFLOW_SERVER, &request.host_rank().to_string()])
}

/// The kernel runs binaries and `#!` scripts; only the rest needs a shell.
fn executable(code: &Path, name: &str) -> Vec<String> {
    let mut start = Vec::new();
    // A file that cannot be read fails when it is run, with the shell's own message.
    let _ = std::fs::File::open(code.join(name)).and_then(|f| f.take(4).read_to_end(&mut start));
    let path = format!("./{name}");
    if start.starts_with(b"#!") || start == b"\x7fELF" {
        vec![path]
    } else {
        words(&["/bin/sh", &path])
    }
}

/// The compiler wraps torchrun itself, so here trainit does not start the ranks.
fn neuron_compiler(request: &Request) -> Result<Vec<String>> {
    let (hosts, master) = (request.distribution.hosts.len(), &request.distribution.master);
    let procs = request.processes_per_host()?;
    let mut line =
        format!("neuron_parallel_compile torchrun --nnodes {hosts} --nproc_per_node {procs}");
    if hosts > 1 {
        let rank = request.host_rank();
        line += &format!(" --master_addr {master} --master_port {TORCH_PORT} --node_rank {rank}");
    }
    Ok(line.split(' ').chain([request.entry_point.name()]).map(String::from).collect())
}

/// The per-rank launchers of SageMaker's own parallelism libraries.
fn wrapper(request: &Request) -> Vec<String> {
    let chooses_backend = |parameters: &Value| match parameters {
        Value::Object(fields) => {
            fields.get("ddp_dist_backend").is_some_and(|b| *b != "auto".into())
        }
        _ => false,
    };
    let hardware = &request.hardware;
    match (request.distribution.switch, request.model_parallel()) {
        (Some(Switch::PytorchDdp | Switch::DataParallel), _) if hardware.has_smddprun => {
            words(&["smddprun"])
        }
        (_, Some(parameters)) if hardware.has_smddpmprun && !chooses_backend(&parameters) => {
            words(&["smddpmprun", "-i", &request.config.resources.instance_type, "--allow-bypass"])
        }
        _ => Vec::new(),
    }
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}
