//! Decides what runs, with which arguments and variables. Pure: every value records its origin.

mod advice;
mod decide;
mod expansion;
mod fitting;
mod job;
mod machine;
pub mod monitoring;
mod patterns;
mod placeholders;
mod processes;
mod program;
mod staging;
mod summary;

use std::ffi::OsString;
use std::path::PathBuf;

pub use self::job::*;
pub use self::program::*;
pub use self::staging::transfer_limits;
use super::programs::Shape;
use crate::base::cluster::Placement;
use crate::base::sourced::Vars;

/// What is known only once the nodes have met.
#[derive(Debug, Clone, Default)]
pub struct Attempt {
    /// 0 for the first.
    pub number: u32,
    /// The interface that reaches the peers.
    pub interface: Option<String>,
    /// This node's private runtime directory. `None` when only planning, and for a plain init.
    pub run_dir: Option<PathBuf>,
    /// Where the ranks' error files go; `None` likewise.
    pub error_dir: Option<PathBuf>,
    pub heartbeat_file: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Process {
    /// `None` for a command that is no rank: a server, or one that starts ranks itself.
    pub placement: Option<Placement>,
    /// What logs call it: the rank number, else a word such as `ps0` or `node1`.
    pub name: String,
    pub argv: Vec<OsString>,
    /// Set on top of `Plan::node_env`.
    pub env: Vars,
    /// Where the process may leave a traceback in torch's `@record` format.
    pub error_file: Option<PathBuf>,
    /// A helper that lives as long as the job and is then stopped, successfully.
    pub sidecar: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    /// For every process on this node, remote logins and mpirun included.
    pub node_env: Vars,
    /// This node's processes. Under `mpi`, the ranks that mpirun places here by default.
    pub processes: Vec<Process>,
    /// The job as launchers are to see it; `None` where they are left as they are.
    pub shape: Option<Shape>,
    /// What the command's launcher has to find on disk.
    pub files: Vec<(PathBuf, String)>,
}
