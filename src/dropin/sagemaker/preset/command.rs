//! The command line, which depends on the fetched code and on what is installed.

use std::io::Read;
use std::path::Path;

use super::strategies::TORCH_PORT;
use crate::base::error::Result;
use crate::base::python::Value;
use crate::dropin::sagemaker::spec::{EntryKind, Spec, Strategy};

/// The words before the hyperparameters. It may read the entry point's file.
pub fn program(spec: &Spec, kind: EntryKind, has_mpi4py: bool) -> Result<Vec<String>> {
    let (python, name) = (spec.python, spec.entry_point.name());
    let strategy = spec.distribution.strategy;
    check_kind(spec, kind)?;
    let under_mpirun = strategy.is_some_and(Strategy::uses_mpirun);
    // Under mpi4py an uncaught exception aborts the job, where MPI_Finalize would wait for ever.
    let mpi4py: &[_] = if under_mpirun && has_mpi4py { &["-m", "mpi4py"] } else { &[] };
    let interpreted = |args: &[&str]| words(&[&[python], mpi4py, args].concat());
    let program = match (kind, strategy) {
        (EntryKind::Command, _) => executable(&spec.code(), name),
        (EntryKind::Module, _) => interpreted(&["-m", &spec.entry_point.module()]),
        (EntryKind::Script, Some(Strategy::TorchDistributed)) if spec.compiles_for_neuron() => {
            neuron_compiler(spec)?
        }
        (EntryKind::Script, Some(Strategy::TorchDistributed)) => words(&[python, "-u", name]),
        (EntryKind::Script, Some(Strategy::Xla)) => {
            let gpus = spec.hardware.gpus.to_string();
            words(&[python, "-m", "torch_xla.distributed.xla_spawn", "--num_gpus", &gpus, name])
        }
        (EntryKind::Script, _) if under_mpirun => interpreted(&[name]),
        (EntryKind::Script, _) => words(&[python, "--", name]),
    };
    Ok([wrapper(spec), program].concat())
}

pub fn check_kind(spec: &Spec, kind: EntryKind) -> Result<()> {
    let (
        Some(strategy @ (Strategy::TorchDistributed | Strategy::Xla)),
        EntryKind::Module | EntryKind::Command,
    ) = (spec.distribution.strategy, kind)
    else {
        return Ok(());
    };
    let what = if kind == EntryKind::Module { "part of a package (setup.py)" } else { "a command" };
    let problem = format!("needs a Python script, but `{}` is {what}", spec.entry_point.name());
    Err(spec.refusal(strategy, problem).hint("use a .py entry point with no setup.py beside it"))
}

/// The kernel runs binaries and `#!` scripts; only the rest needs a shell.
fn executable(code: &Path, name: &str) -> Vec<String> {
    let mut start = Vec::new();
    // A file that cannot be read fails when it is run, with the shell's own message.
    let _ = std::fs::File::open(code.join(name)).and_then(|f| f.take(4).read_to_end(&mut start));
    let path = format!("./{name}");
    let needs_shell = !start.starts_with(b"#!") && start != b"\x7fELF";
    if needs_shell { words(&["/bin/sh", &path]) } else { vec![path] }
}

/// The compiler wraps torchrun itself, so here trainit does not start the ranks.
fn neuron_compiler(spec: &Spec) -> Result<Vec<String>> {
    let (hosts, master) = (spec.distribution.hosts.len(), &spec.distribution.master);
    let procs = spec.processes_per_host()?;
    let mut line =
        format!("neuron_parallel_compile torchrun --nnodes {hosts} --nproc_per_node {procs}");
    if hosts > 1 {
        let rank = spec.host_rank();
        line += &format!(" --master_addr {master} --master_port {TORCH_PORT} --node_rank {rank}");
    }
    Ok(line.split(' ').chain([spec.entry_point.name()]).map(String::from).collect())
}

/// The per-rank launchers of SageMaker's own parallelism libraries.
fn wrapper(spec: &Spec) -> Vec<String> {
    let chooses_backend = |parameters: &Value| {
        let Value::Object(fields) = parameters else { return false };
        fields.get("ddp_dist_backend").is_some_and(|backend| *backend != "auto".into())
    };
    let hardware = &spec.hardware;
    match (spec.distribution.strategy, spec.model_parallel()) {
        (Some(Strategy::PytorchDdp | Strategy::DataParallel), _) if hardware.has_smddprun => {
            words(&["smddprun"])
        }
        (_, Some(parameters)) if hardware.has_smddpmprun && !chooses_backend(&parameters) => {
            words(&["smddpmprun", "-i", &spec.config.resources.instance_type, "--allow-bypass"])
        }
        _ => Vec::new(),
    }
}

fn words(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}
