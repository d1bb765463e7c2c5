//! Stands in for `sagemaker-training`, and for the launch modules of AWS's framework images.
//!
//! `Request` is what the job asks for, known at once. `Launch` turns its switches into a launcher
//! and variables. `Toolkit` does the rest as a life-cycle step: it fetches and installs the code,
//! completes the command, syncs intermediate output and reports the end.

mod arguments;
mod code;
mod codeartifact;
mod command;
mod config;
mod distribution;
mod entry_point;
mod environment;
mod hardware;
mod hyperparameters;
mod install;
mod installed;
mod launch;
mod mpi_options;
mod names;
mod profile;
mod report;
mod request;
mod sync;
mod toolkit;
mod watch;

use self::distribution::Switch;
use self::launch::Launch;
pub use self::report::Report;
use self::request::Request;
use self::toolkit::Toolkit;
use super::Purpose;
use crate::base::error::{Error, Result};
use crate::base::sourced::{Sourced, Vars};
use crate::job::framework::Framework;
use crate::job::launcher::StartedBy;
use crate::job::plan::{Arg, Job, LogPrefix, Preset, Sidecar};
use crate::job::platform::sagemaker::{Layout, describe_hosts};
use crate::job::settings::{Settings, value};
use crate::node::steps::Step;
use crate::os::host::Facts;

const ORIGIN: &str = "SageMaker's toolkit";
/// Linux's limit on one argument or variable, with its final NUL.
const MAX_STRING_BYTES: usize = 128 << 10;

pub fn has_traces(facts: &Facts) -> bool {
    let names = ["SAGEMAKER_BASE_DIR", "SAGEMAKER_PROGRAM", "TRAINING_JOB_NAME"];
    names.iter().any(|name| facts.var(name).is_some()) || Layout::new(facts).input().exists()
}

pub fn job(
    settings: &Settings,
    facts: &Facts,
    purpose: Purpose,
) -> Result<(Job, Option<Box<dyn Step>>)> {
    let request = Request::read(settings, facts, purpose)?;
    refuse_lone_copies(&request, settings)?;
    // As far as can be told before the code is here; `Toolkit` corrects it.
    let kind = request.entry_point.kind(&request.config.layout.code());
    let program = command::program(&request, kind, true)?;
    let job = Job::new(settings, facts, &preset(&request, &program)?)?;
    let toolkit = Toolkit::new(request, &job, program.len());
    Ok((job, Some(Box::new(toolkit))))
}

/// With no switch each host runs alone, and would take its own ranks for the whole job.
fn refuse_lone_copies(request: &Request, settings: &Settings) -> Result<()> {
    if request.distribution.groups.is_truthy() || request.config.resources.hosts.len() == 1 {
        return Ok(());
    }
    let launcher = settings.launcher.iter().filter(|asked| asked.value.needs_remote_shell());
    let framework = settings.framework.iter().filter(|asked| !asked.value.0.is_empty());
    let gang = settings.gang.iter().filter(|asked| asked.value == value::Switch::On);
    let origins = launcher.map(|asked| &asked.origin).chain(framework.map(|asked| &asked.origin));
    let Some(origin) = origins.chain(gang.map(|asked| &asked.origin)).next() else { return Ok(()) };
    Err(Error::settings(format!("{origin} asks for a distributed job, but no switch is on"))
        .hint("give the estimator a `distribution`, or run `trainit -- COMMAND`"))
}

fn preset(request: &Request, program: &[String]) -> Result<Preset> {
    let Request { config, distribution, facts, .. } = request;
    let Launch { launcher, procs, mpi, vars } = Launch::new(request)?;
    let hosts = match distribution.switch {
        Some(_) => &distribution.hosts[..],
        None => std::slice::from_ref(&config.resources.current_host),
    };
    let mut description = describe_hosts(&config.resources, hosts, facts)?;
    description.warnings.extend(distribution.warnings.clone());
    let base_port = vars.get("MASTER_PORT").and_then(|port| port.parse().ok());
    let all_vars = environment::variables(request).into_iter().chain(vars);
    let vars = passable(all_vars, &mut description.warnings);

    let command = program.iter().chain(&request.arguments).map(Arg::literal).collect();
    let server = (distribution.switch == Some(Switch::ParameterServer)).then(|| Sidecar {
        name: format!("ps{}", request.host_rank()),
        argv: command::tensorflow_server(request).into_iter().map(Into::into).collect(),
        env: Vars::new(),
    });
    let is_torchrun =
        distribution.switch == Some(Switch::TorchDistributed) && launcher.is(StartedBy::Trainit);
    Ok(Preset {
        origin: distribution
            .switch
            .map_or(ORIGIN.into(), |switch| format!("`{}`", switch.key()).into()),
        command,
        vars,
        sidecars: server.into_iter().collect(),
        launcher: Some(launcher),
        nproc: Some(procs),
        base_port,
        frameworks: Some(is_torchrun.then_some(Framework::Torch).into_iter().collect()),
        mpi,
        workdir: Some(config.layout.code()),
        // Users' metric patterns run over these lines.
        log_prefix: Some(if launcher.is(StartedBy::Mpirun) {
            LogPrefix::MpiTag
        } else {
            LogPrefix::Off
        }),
        log_level: request.log_level(),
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
            vars.insert(name, Sourced::new(value, ORIGIN));
        }
    }
    vars
}
