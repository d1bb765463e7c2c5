//! Decides every setting of a job: the user's, else the preset's, the platform's or the default.

mod advice;
mod checkpoint;
mod command;
mod elastic;
mod inherited;
mod inputs;
mod network;
mod ranks;
mod staging;
mod variables;
mod warnings;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::checkpoint::saves_as_output;
pub use self::elastic::Work;
use self::inputs::Inputs;
use self::ranks::Gpus;
use super::assignment::Assignment;
use super::job::{Job, Limits, LogPrefix, Logs, NodeOptions, Ranks};
use super::planner::Plan;
use super::preset::Preset;
use super::telemetry::Telemetry;
use crate::base::cluster::{Cluster, Role};
use crate::base::error::{Error, Result};
use crate::base::sourced::{Sourced, value};
use crate::job::framework::{Framework, IsSet, Tuning};
use crate::job::launcher::Launcher;
use crate::job::platform::{self, LocalMember};
use crate::job::settings::value::Switch;
use crate::job::settings::{Ending, OFF, Problems, Settings};
use crate::os::host::Facts;
use crate::record;

const JOIN_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const LAST_CALL: Duration = Duration::from_secs(30);
const PEER_TIMEOUT: Duration = Duration::from_secs(30);
const FAILURE_GRACE: Duration = Duration::from_secs(30);

impl Job {
    /// This machine's jobs: one, unless the host list gives it several roles.
    pub fn for_each_role(settings: &Settings, facts: &Facts, preset: &Preset) -> Result<Vec<Self>> {
        let (platform, problems) = match &preset.description {
            Some(description) => (description.clone(), Problems::default()),
            None => platform::describe(settings, facts)?,
        };
        let decide = |local: &LocalMember| {
            let mut inputs = Inputs {
                settings,
                facts,
                preset,
                platform: &platform,
                local,
                role: settings.of_role(local.cluster.members[local.cluster.me].role),
                problems: Problems::default(),
                warnings: platform.warnings.clone(),
                origins: local.origins.clone(),
            };
            with_work(processes_only(&mut inputs), inputs)
        };
        platform::assemble(&platform, problems, settings, facts)?.iter().map(decide).collect()
    }

    /// This node's job, for a caller that runs just one.
    pub fn new(settings: &Settings, facts: &Facts, preset: &Preset) -> Result<Self> {
        let jobs = <[Self; 1]>::try_from(Self::for_each_role(settings, facts, preset)?);
        let several = |_| Error::settings("this host has several roles").hint("pass --role");
        jobs.map(|[job]| job).map_err(several)
    }
}

/// Enough of a job to plan its processes.
fn processes_only(inputs: &mut Inputs) -> Job {
    let Inputs { settings, facts, preset, platform, local, .. } = *inputs;
    let user = variables::of_user(inputs, inputs.me().role);
    let command = command::decide(inputs, &user.previews);
    warnings::check_launcher_pod(inputs, command.launcher);
    let gpus = Gpus::new(facts, &user.previews, &command.vars);
    let ranks = ranks::decide(inputs, &command, &gpus);
    let frameworks = variables::frameworks(inputs, ranks.is_distributed, &command.calls);
    let tuning = tuning(inputs, &ranks, !frameworks.is_empty(), &gpus);
    let network = network::decide(inputs, command.launcher, &ranks);
    warnings::check_membership(inputs);
    if ranks.is_distributed && !inputs.runs_alone() {
        warnings::check_inherited(inputs, ranks.count, command.launcher);
    }
    let cluster = elastic::cluster(inputs, network.gang.is_some(), ranks.is_managed);
    let mut mpi = preset.mpi.clone();
    mpi.options.extend(value(&settings.mpi_options).unwrap_or_default().0);
    Job {
        facts: facts.clone(),
        preload: value(&settings.preload).unwrap_or_default(),
        asked: None,
        node: node(inputs, command.launcher, &frameworks, network.gang.is_some()),
        workdir: inputs.workdir(),
        limits: limits(inputs),
        logs: logs(inputs),
        is_set: is_set(inputs, cluster.elastic.is_some()),
        size_is_known: local.size_known,
        open_total: platform.open_total,
        cluster,
        frameworks,
        command,
        ranks,
        network,
        mpi,
        user,
        tuning,
        origins: inputs.origins.clone(),
        data: Vec::new(),
        setup: Vec::new(),
        outputs: Vec::new(),
        checkpoint: None,
        telemetry: None,
        warnings: Vec::new(),
    }
}

/// Adds the work around the ranks. It comes second, as its paths may name the ranks' variables.
fn with_work(mut job: Job, inputs: Inputs) -> Result<Job> {
    let Inputs { settings, platform, mut problems, mut warnings, .. } = inputs;
    job.correct_inherited(settings);
    let likely = Assignment::provisional(&job, &job.command).roster;
    Work { data: job.data, setup: job.setup, outputs: job.outputs } =
        job.work(&likely, &platform.data, settings, &mut problems);
    job.asked = job.cluster.elastic.map(|_| Arc::new((settings.clone(), platform.data.clone())));
    job.check_elastic(settings, &mut problems);
    job.telemetry = Telemetry::of(settings, &mut problems);
    job.checkpoint = job.saves(&platform.data, settings, &mut problems, &mut warnings);
    warnings.extend(job.advice(settings));
    problems.check(Plan::provisional(&job));
    problems.finish().map(|()| Job { warnings, ..job })
}

fn tuning(inputs: &Inputs, ranks: &Ranks, has_frameworks: bool, gpus: &Gpus) -> Tuning {
    let (is_distributed, is_drop_in) = (ranks.is_distributed, inputs.preset.frameworks.is_some());
    let gpus = if is_distributed || has_frameworks { gpus.count() } else { 0 };
    Tuning {
        covers_machine: !is_drop_in && (is_distributed || inputs.settings.interface.is_some()),
        is_drop_in,
        gpus,
        has_only_cpus: is_distributed && gpus == 0 && !inputs.facts.has_other_accelerators(),
        cpus: inputs.platform.cpus,
    }
}

fn is_set(inputs: &Inputs, is_elastic: bool) -> IsSet {
    let Inputs { settings, preset, platform, .. } = *inputs;
    let has_hosts = settings.hosts.is_some();
    IsSet {
        cluster: is_elastic
            || has_hosts
            || settings.node_rank.is_some()
            || settings.nnodes.is_some(),
        leader: settings.leader.is_some()
            || inputs.runs_alone()
            || (has_hosts && platform.leader.value.is_some()),
        port: settings.base_port.is_some(),
        ranks: inputs.nproc().value.is_some(),
        frameworks: settings.framework.is_some() || preset.frameworks.is_some(),
    }
}

fn node(
    inputs: &Inputs,
    launcher: Launcher,
    used: &[Sourced<Framework>],
    has_gang: bool,
) -> NodeOptions {
    let Inputs { settings, facts, platform, local, .. } = *inputs;
    let uses_tensorflow = used.iter().any(|it| it.value == Framework::Tensorflow);
    let usual =
        ending(&local.cluster, launcher, uses_tensorflow || facts.var("TF_CONFIG").is_some());
    let in_pod = facts.var("KUBERNETES_SERVICE_HOST").map(|_| "/dev/termination-log".into());
    let name = value(&settings.node_name).or(platform.node_name.value.clone());
    NodeOptions {
        name: name.unwrap_or_else(|| facts.hostname.clone()),
        renames_host: platform.rename_host,
        // With no gang, nothing tells a node that the others have finished.
        ending: if has_gang { inputs.role.ending.unwrap_or(usual) } else { Ending::Awaited },
        run_dir: value(&settings.run_dir),
        termination_log: value(&settings.termination_log).or(in_pod).filter(|file| file != OFF),
    }
}

fn limits(inputs: &Inputs) -> Limits {
    let Inputs { settings, platform, .. } = *inputs;
    Limits {
        join_timeout: value(&settings.join_timeout).unwrap_or(JOIN_TIMEOUT),
        last_call: value(&settings.last_call).unwrap_or(LAST_CALL),
        peer_timeout: value(&settings.peer_timeout).unwrap_or(PEER_TIMEOUT),
        stall_timeout: value(&settings.stall_timeout).and_then(|timer| timer.0),
        max_restarts: value(&settings.max_restarts).map_or(0, |count| count.0),
        stop_grace: value(&settings.grace).or(platform.stop_grace),
        failure_grace: value(&settings.grace).unwrap_or(FAILURE_GRACE),
        transfers: settings.transfer_limits(),
        keep_alive: value(&settings.keep_alive).and_then(|timer| timer.0),
    }
}

fn logs(inputs: &Inputs) -> Logs {
    let Inputs { settings, preset, .. } = *inputs;
    let (role, index) = (inputs.me().role, inputs.local.cluster.own_index());
    let in_record = |dir: PathBuf| record::node_dir(&dir, role, index).join(record::LOGS_DIR);
    Logs {
        dir: value(&settings.log_dir).or(value(&settings.record).map(in_record)),
        prefix: match value(&settings.log_prefix) {
            Some(Switch::On) => LogPrefix::On,
            Some(Switch::Off) => LogPrefix::Off,
            Some(Switch::Auto) | None => preset.log_prefix.unwrap_or_default(),
        },
        format: value(&settings.log_format).unwrap_or_default(),
        level: value(&settings.log_level).or(preset.log_level).unwrap_or_default(),
        ranks: value(&settings.log_ranks).and_then(|ranks| ranks.0),
    }
}

/// Servers never exit by themselves. Nor do workers that a controller drives, or that a chief
/// drives through servers.
fn ending(cluster: &Cluster, launcher: Launcher, is_tensorflow: bool) -> Ending {
    let of_role = |role| cluster.members.iter().filter(move |member| member.role == role);
    // A server that never joins may be Vertex AI's Reduction Server, which drives nobody.
    let has = |role| of_role(role).any(|member| member.joins || is_tensorflow);
    let controls = of_role(Role::Controller).any(|member| member.joins);
    let is_driven = controls || (has(Role::Chief) && has(Role::Ps));
    match cluster.members[cluster.me].role {
        Role::Ps => Ending::Stopped,
        Role::Worker if is_driven && !launcher.needs_remote_shell => Ending::Stopped,
        Role::Controller if launcher.needs_remote_shell => Ending::Stopped,
        _ => Ending::Awaited,
    }
}
