//! A job with every setting decided: what the supervisor is given.

use std::path::PathBuf;
use std::time::Duration;

use super::decide::Decided;
use super::program::Program;
use crate::base::cluster::Cluster;
use crate::base::secret::Secret;
use crate::data;
use crate::job::settings::{Ending, Launcher, LogFormat, LogLevel, RemoteShell, SetupStep};
use crate::os::host::Facts;

#[derive(Debug, Clone)]
pub struct Job {
    pub facts: Facts,
    pub cluster: Cluster,
    /// The platform's name for this node, else the kernel's host name.
    pub node_name: String,
    /// Make `gethostname()` return `node_name` in every process that the job starts.
    pub rename_host: bool,
    pub launcher: Launcher,
    /// How many ranks this node holds: none for a server, controller or evaluator.
    pub procs: u32,
    pub ending: Ending,
    /// Where commands run; `None` is trainit's own working directory.
    pub workdir: Option<PathBuf>,
    /// `None` when this node runs without a control channel.
    pub gang: Option<Gang>,
    /// The user's or the platform's choice; otherwise the join finds the one that reaches the peers.
    pub interface: Option<String>,
    pub remote_shell: RemoteShell,
    pub mpi: Mpi,
    pub limits: Limits,
    pub logs: Logs,
    /// The parent of this node's private runtime files, if the user chose one.
    pub run_dir: Option<PathBuf>,
    /// Kubernetes' termination log, where there may be one.
    pub termination_log: Option<PathBuf>,
    /// What this node stages, with roles and shards already applied.
    pub data: Vec<data::Request>,
    /// What this node uploads.
    pub outputs: Vec<data::Output>,
    pub setup: Vec<SetupStep>,
    /// `None` when nothing is to be measured or recorded.
    pub monitor: Option<super::monitoring::Wanted>,
    /// Advice to print before launch, such as GPUs that would idle.
    pub warnings: Vec<String>,
    /// What runs. `Hooks::prepare` may change it.
    pub program: Program,
    pub(super) decided: Decided,
}

#[derive(Debug, Clone)]
pub struct Gang {
    pub port: u16,
    pub token: Option<Secret>,
    pub trust_network: bool,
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
    pub peer_timeout: Duration,
    pub stall_timeout: Option<Duration>,
    pub max_restarts: u32,
    /// From SIGTERM to SIGKILL when a signal stops the job. `None` leaves that to the platform.
    pub stop_grace: Option<Duration>,
    /// From SIGTERM to SIGKILL in every other case.
    pub failure_grace: Duration,
    /// How long a failed container stays up for debugging.
    pub keep_alive: Option<Duration>,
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
