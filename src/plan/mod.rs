//! Decides what runs, with which arguments and variables. Pure: every value records its origin.

mod job;

use std::ffi::OsString;
use std::path::PathBuf;

use indexmap::IndexMap;

pub use self::job::*;
use crate::cluster::Roster;
use crate::error::Result;

/// A value and where it came from, in words for `trainit plan`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sourced<T> {
    pub value: T,
    pub origin: String,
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

impl Job {
    /// The roster as far as this node knows it alone. Peers are assumed to be of this node's size.
    pub fn provisional_roster(&self) -> Roster {
        todo!()
    }

    /// What must be equal on all nodes of one job, in words that a refusal can show.
    pub fn shape(&self) -> String {
        todo!()
    }

    /// Whether the whole job is one process, which then keeps stdin, its signals and its own code.
    pub fn is_lone(&self) -> bool {
        todo!()
    }

    /// For preparing steps, which run before the nodes have met: the user's `env` and the platform's.
    pub fn step_env(&self) -> Vars {
        todo!()
    }

    pub fn plan(&self, _roster: &Roster, _attempt: &Attempt) -> Result<Plan> {
        todo!()
    }

    /// The process for a rank that mpirun placed on this node.
    pub fn rank_process(
        &self,
        _roster: &Roster,
        _attempt: &Attempt,
        _placement: Placement,
    ) -> Result<Process> {
        todo!()
    }
}
