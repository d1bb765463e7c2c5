//! A job with every setting decided. It never changes: what differs between attempts is in
//! their assignments.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::command::Command;
use super::placeholders::HostVars;
use super::telemetry::Telemetry;
use crate::base::cluster::{Cluster, Elastic, Member};
use crate::base::secret::Secret;
use crate::base::sourced::{Origin, Sourced, Vars};
use crate::data;
use crate::data::checkpoint::Resume;
use crate::job::framework::{Framework, IsSet, Tuning};
use crate::job::launcher::{Launcher, StartedBy};
use crate::job::settings::value::Preload;
use crate::job::settings::{
    Ending, LogFormat, LogLevel, RemoteShell, RoleSettings, Settings, SetupStep, Variables,
};
use crate::os::host::Facts;

/// Stands for the path of a save in a plan.
pub(super) const SOME_SAVE: &str = "<save>";

#[derive(Debug, Clone)]
pub struct Job {
    pub facts: Facts,
    pub cluster: Cluster,
    pub node: NodeOptions,
    /// As it is known before the node has prepared. An attempt runs the one in its assignment.
    pub command: Command,
    /// Where commands run; `None` is trainit's own working directory.
    pub workdir: Option<PathBuf>,
    pub preload: Preload,
    pub ranks: Ranks,
    pub network: Network,
    pub mpi: Mpi,
    pub limits: Limits,
    pub logs: Logs,
    /// What this node stages, with roles and shards already applied. In an elastic job these three
    /// are for its likely rank, and `work_in` has those of an attempt.
    pub data: Vec<data::Request>,
    pub setup: Vec<SetupStep>,
    /// What this node uploads.
    pub outputs: Vec<data::Output>,
    pub checkpoint: Option<data::checkpoint::Checkpoint>,
    /// `None` when nothing is to be measured or recorded.
    pub telemetry: Option<Telemetry>,
    /// Printed before the launch, such as that GPUs would idle.
    pub warnings: Vec<String>,
    /// In an elastic job: the settings and the platform's sources, to work those three out again.
    pub(super) asked: Option<Arc<(Settings, Vec<data::Request>)>>,
    pub(super) user: UserVars,
    pub(super) frameworks: Vec<Sourced<Framework>>,
    pub(super) tuning: Tuning,
    pub(super) is_set: IsSet,
    pub(super) size_is_known: bool,
    /// The total of servers and workers, where the platform does not say how many there are of each.
    pub(super) open_total: Option<u32>,
    /// Where each decision came from, by its name in `trainit plan`.
    pub(super) origins: Vec<(&'static str, Origin)>,
}

#[derive(Debug, Clone)]
pub struct NodeOptions {
    /// The platform's name for it, else the kernel's host name.
    pub name: String,
    /// Make `gethostname()` return `name` in every process that the job starts.
    pub renames_host: bool,
    pub ending: Ending,
    /// The parent of its private runtime files, if the user chose one.
    pub run_dir: Option<PathBuf>,
    /// Kubernetes' termination log, where there may be one.
    pub termination_log: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct Ranks {
    /// How many this node holds: none for a server, controller or evaluator.
    pub count: u32,
    /// How many a program such as torchrun should start here. It may exceed `count`.
    pub(super) could_run: u32,
    /// The ranks expect their variables, even if there is only one.
    pub(super) is_distributed: bool,
    /// The platform's own controller, or an elastic torchrun, brings the nodes together.
    pub(super) is_managed: bool,
    /// Whether calls of known programs are completed and checked.
    pub(super) fits_programs: bool,
}

#[derive(Debug, Clone)]
pub struct Network {
    pub base_port: Sourced<u16>,
    pub gang_port: Sourced<u16>,
    /// `None` when this node runs without a control channel.
    pub gang: Option<Admission>,
    /// The user's or the platform's choice; otherwise the join finds the one that reaches the peers.
    pub interface: Option<String>,
    pub remote_shell: RemoteShell,
}

/// What the user's `env`, `roles` and `hosts` give this node.
#[derive(Debug, Clone)]
pub(super) struct UserVars {
    pub variables: Variables,
    /// As far as they can be expanded before the job is decided.
    pub previews: Vars,
    pub of_host: HostVars,
    pub role: RoleSettings,
}

#[derive(Debug, Clone)]
pub struct Admission {
    pub token: Option<Secret>,
    pub trust_network: bool,
    /// Whether this node gives downloads to the others, and takes theirs.
    pub shares_downloads: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Mpi {
    /// mpirun options. Each replaces trainit's default of the same name, and a later one an earlier.
    pub options: Vec<String>,
    /// The total number of ranks, when that is not every slot.
    pub num_procs: Option<u32>,
}

#[derive(Debug, Clone)]
pub struct Limits {
    pub join_timeout: Duration,
    pub last_call: Duration,
    pub peer_timeout: Duration,
    pub stall_timeout: Option<Duration>,
    pub max_restarts: u32,
    /// From SIGTERM to SIGKILL when a signal stops the job. `None` leaves that to the platform.
    pub stop_grace: Option<Duration>,
    /// From SIGTERM to SIGKILL in every other case.
    pub failure_grace: Duration,
    /// How long a failed container stays up for debugging.
    pub keep_alive: Option<Duration>,
    pub transfers: data::LimitSettings,
}

#[derive(Debug, Clone, Default)]
pub struct Logs {
    pub dir: Option<PathBuf>,
    pub prefix: LogPrefix,
    pub format: LogFormat,
    pub level: LogLevel,
    /// The ranks whose output is shown; `None` shows all. Files always get every rank.
    pub ranks: Option<Vec<u32>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LogPrefix {
    /// `[host:rank] ` unless the job is one lone rank.
    #[default]
    Auto,
    On,
    Off,
    /// `[1,mpirank:5,algo-2]<stdout>:`, which SageMaker users' metric patterns expect.
    MpiTag,
}

impl Job {
    pub fn me(&self) -> &Member {
        &self.cluster.members[self.cluster.me]
    }

    pub fn has_gang(&self) -> bool {
        self.network.gang.is_some()
    }

    pub fn gang_port(&self) -> Option<u16> {
        self.has_gang().then_some(self.network.gang_port.value)
    }

    /// What must be equal on all nodes of one job, in words that a refusal can show.
    pub fn shape(&self) -> String {
        let mut counts = BTreeMap::new();
        for member in self.cluster.members.iter().filter(|member| member.joins) {
            *counts.entry(member.role).or_insert(0) += 1;
        }
        let roles: Vec<_> = counts.iter().map(|(role, count)| format!("{count} {role}")).collect();
        let mut members = self.open_total.map_or(roles.join(" + "), |all| format!("{all} nodes"));
        if let Some(Elastic { min, max, .. }) = self.cluster.elastic {
            // The leader waits out a node that is cut off by its own timeout.
            let timeout = humantime::format_duration(self.limits.peer_timeout);
            members += &format!(", nnodes {min}:{max}, peer-timeout {timeout}");
        }
        // One node may have staged the script already, and another not.
        let Command { launcher, launcher_follows_script, .. } = self.command;
        let launcher = if launcher_follows_script { Launcher::PROCESS } else { launcher }.name;
        let (port, restarts) = (self.network.base_port.value, self.limits.max_restarts);
        let saves = match &self.checkpoint {
            None => "",
            Some(checkpoint) if checkpoint.url.is_some() => ", checkpoints at a URL",
            Some(_) => ", checkpoints with no URL",
        };
        format!("{members}, launcher {launcher}, base-port {port}, max-restarts {restarts}{saves}")
    }

    /// Whether the save that a process goes on from is trainit's to name, and never inherited.
    pub fn names_the_save(&self) -> bool {
        self.user.variables.keeps_checkpoints
    }

    /// Stands for the save of `--resume N` until it is restored. Any other job may be a first run.
    pub fn promised_save(&self) -> Option<PathBuf> {
        let resume = self.checkpoint.as_ref()?.resume;
        matches!(resume, Resume::Generation(_)).then(|| SOME_SAVE.into())
    }

    /// Whether the job can go on without this node.
    pub fn is_expendable(&self) -> bool {
        let Cluster { elastic, me, hub, .. } = self.cluster;
        elastic.is_some() && self.me().role.trains() && me != hub
    }

    /// Whether an attempt may be followed by another.
    pub fn may_restart(&self) -> bool {
        self.limits.max_restarts > 0 || self.cluster.elastic.is_some()
    }

    pub fn needs_remote_shell(&self) -> bool {
        self.command.launcher.needs_remote_shell
    }

    /// Whether the whole job is one process, which then keeps stdin and unprefixed output.
    pub fn is_lone(&self) -> bool {
        let is_alone =
            self.cluster.members.len() == 1 || (self.ranks.is_managed && !self.has_gang());
        let is_one_process = self.ranks.count <= 1 && self.command.sidecars.is_empty();
        is_alone && is_one_process && !self.needs_remote_shell()
    }

    /// A lone command that starts no ranks: it gets every signal as it comes, and keeps its own code.
    pub fn is_bare(&self, command: &Command) -> bool {
        self.is_lone() && command.launcher.is(StartedBy::Trainit)
    }

    /// A lone command with no platform in sight: trainit is then an init and sets nothing.
    pub fn is_plain_init(&self) -> bool {
        self.is_lone() && self.cluster.platform.is_none()
    }

    /// Whether this is the node that runs mpirun, or the command under `--launcher leader`.
    pub fn is_leader(&self) -> bool {
        self.me().role.trains() && (!self.has_gang() || self.cluster.me == self.cluster.hub)
    }

    /// Whether ranks that form one job would show it by opening `MASTER_PORT`.
    pub fn meets_at_the_base_port(&self) -> bool {
        let is_usual = |it: &Sourced<_>| matches!(it.value, Framework::Torch | Framework::Jax);
        !self.needs_remote_shell()
            && self.cluster.members.iter().all(|member| member.role.trains())
            && self.uses(Framework::Torch)
            && self.frameworks.iter().all(is_usual)
            && self.facts.var("TF_CONFIG").is_none()
    }

    pub(super) fn trainers(&self) -> impl Iterator<Item = &Member> {
        self.cluster.members.iter().filter(|member| member.role.trains())
    }

    pub(super) fn num_nodes(&self) -> Option<u32> {
        let listed = || self.trainers().map(|member| member.node_rank + 1).max();
        self.cluster.elastic.map(|size| size.max).or_else(listed)
    }

    pub(super) fn leader_host(&self) -> Option<&str> {
        self.trainers().find(|member| member.node_rank == 0)?.host.as_deref()
    }

    pub(super) fn uses(&self, framework: Framework) -> bool {
        self.frameworks.iter().any(|used| used.value == framework)
    }

    /// The value that a process has under `vars`.
    pub(super) fn given(&self, vars: &Vars, name: &str) -> Option<String> {
        let set = vars.get(name).map(|set| set.value.as_str());
        set.or_else(|| self.facts.var(name)).map(String::from)
    }
}
