//! Decides what runs, with which arguments and variables. Pure: every value records its origin.

mod advice;
mod decide;
mod job;
mod machine;
mod placeholders;
mod processes;
mod program;
mod staging;
mod summary;

use std::ffi::OsString;
use std::path::PathBuf;

use indexmap::IndexMap;

use self::decide::Decided;
pub use self::job::*;
pub use self::program::*;
pub use self::staging::transfer_limits;

/// A value and where it came from, in words for `trainit plan`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sourced<T> {
    pub value: T,
    pub origin: String,
}

impl<T> Sourced<T> {
    pub fn new(value: T, origin: impl Into<String>) -> Self {
        Self { value, origin: origin.into() }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Sourced<U> {
        Sourced { value: convert(self.value), origin: self.origin }
    }
}

/// Variables that trainit sets on top of the inherited ones.
pub type Vars = IndexMap<String, Sourced<String>>;

/// What is known only once the nodes have met.
#[derive(Debug, Clone, Default)]
pub struct Attempt {
    /// 0 for the first.
    pub number: u32,
    /// The interface that reaches the peers.
    pub interface: Option<String>,
    /// This node's private runtime directory. `None` when only planning, and for a plain init.
    pub run_dir: Option<PathBuf>,
}

/// A rank's place in the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: u32,
    pub local_size: u32,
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
}
