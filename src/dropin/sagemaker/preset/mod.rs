//! The command, launcher and variables that a job's configuration asks for.

pub mod command;
mod environment;
mod mpi_options;
mod strategies;

use self::strategies::StrategyOptions;
use super::spec::{MAX_STRING_BYTES, Spec, Strategy};
use crate::base::error::Result;
use crate::base::sourced::{Sourced, Vars};
use crate::job::framework::Framework;
use crate::job::launcher::StartedBy;
use crate::job::plan::{Arg, LogPrefix, Preset, Sidecar};
use crate::job::platform::sagemaker::describe_hosts;

/// The origin of the values that the toolkit would set.
pub const TOOLKIT: &str = "SageMaker's toolkit";
/// Serves this host's share of the variables until it is stopped. It leaves the GPUs to the script.
const TENSORFLOW_SERVER: &str = "\
import json, os, sys, tensorflow as tf
cluster = tf.train.ClusterSpec(json.loads(os.environ['TF_CONFIG'])['cluster'])
no_gpu = tf.compat.v1.ConfigProto(device_count={'GPU': 0})
tf.distribute.Server(cluster, job_name='ps', task_index=int(sys.argv[1]), config=no_gpu).join()";

pub fn build(spec: &Spec, program: &[String]) -> Result<Preset> {
    let Spec { config, distribution, facts, .. } = spec;
    let StrategyOptions { launcher, procs, mpi, vars, .. } = StrategyOptions::new(spec)?;
    let hosts = match distribution.strategy {
        Some(_) => &distribution.hosts[..],
        None => std::slice::from_ref(&config.resources.current_host),
    };
    let mut description = describe_hosts(&config.resources, hosts, facts)?;
    description.warnings.extend(distribution.warnings.clone());
    let base_port = vars.get("MASTER_PORT").and_then(|port| port.parse().ok());
    let all_vars = environment::variables(spec).into_iter().chain(vars);
    let vars = passable(all_vars, &mut description.warnings);

    let server = (distribution.strategy == Some(Strategy::ParameterServer)).then(|| Sidecar {
        name: format!("ps{}", spec.host_rank()),
        argv: [spec.python, "-c", TENSORFLOW_SERVER, &spec.host_rank().to_string()]
            .map(Into::into)
            .into(),
        env: Vars::new(),
    });
    let is_torchrun = distribution.strategy == Some(Strategy::TorchDistributed)
        && launcher.is(StartedBy::Trainit);
    let switch = distribution.strategy.map(|strategy| format!("`{}`", strategy.switch()));
    // Users' metric patterns run over these lines, so the prefix has to be the toolkit's.
    let prefix = if launcher.is(StartedBy::Mpirun) { LogPrefix::MpiTag } else { LogPrefix::Off };
    Ok(Preset {
        origin: switch.as_deref().unwrap_or(TOOLKIT).into(),
        command: program.iter().chain(&spec.arguments).map(Arg::literal).collect(),
        vars,
        sidecars: server.into_iter().collect(),
        launcher: Some(launcher),
        nproc: Some(procs),
        base_port,
        frameworks: Some(is_torchrun.then_some(Framework::Torch).into_iter().collect()),
        mpi,
        workdir: Some(spec.code()),
        log_prefix: Some(prefix),
        log_level: spec.log_level(),
        description: Some(description),
    })
}

/// One variable that the kernel refuses would keep the script from starting at all.
fn passable(all: impl Iterator<Item = (String, String)>, warnings: &mut Vec<String>) -> Vars {
    let mut vars = Vars::new();
    for (name, value) in all {
        if name.contains('=') {
            warnings.push(format!("{name} is not set: a variable's name cannot hold `=`"));
        } else if name.len() + "=".len() + value.len() >= MAX_STRING_BYTES {
            warnings.push(format!("{name} is not set: a variable cannot exceed 128 KiB"));
        } else {
            vars.insert(name, Sourced::new(value, TOOLKIT));
        }
    }
    vars
}
