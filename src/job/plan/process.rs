//! What an attempt starts on this node.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::base::cluster::Placement;
use crate::base::sourced::Vars;
use crate::job::programs::Shape;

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
    /// It lives as long as the job and is then stopped, successfully.
    pub sidecar: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    /// For every process on this node, remote logins and mpirun included.
    pub node_env: Vars,
    /// This node's processes. Under `mpi`, the ranks that mpirun places here by default.
    pub processes: Vec<Process>,
    /// The job as known programs are to see it; `None` where they are left as they are.
    pub shape: Option<Shape>,
    /// Files that the command needs, such as a launcher's configuration.
    pub files: Vec<(PathBuf, String)>,
}
