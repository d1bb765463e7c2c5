//! Runs this node's share of a job, from the join to the exit code.

mod hooks;

use std::ffi::OsString;
use std::path::PathBuf;

pub use self::hooks::{Hooks, NoHooks};
use crate::outcome::Failure;
use crate::plan::Job;

/// Becomes the init of the job and returns its exit code. No thread may have been started yet.
pub fn run(_job: Job, _hooks: Box<dyn Hooks>) -> u8 {
    todo!()
}

/// A command that prepares the job.
pub struct Step {
    /// What messages call it. The arguments are never shown, as they may hold a secret.
    pub name: String,
    pub argv: Vec<OsString>,
    /// Set on top of `Job::step_env`.
    pub env: Vec<(String, String)>,
    pub dir: Option<PathBuf>,
}

/// Runs steps with the job's logging and signal handling.
pub struct Steps {}

impl Steps {
    pub async fn run(&self, _step: Step) -> Result<(), Failure> {
        todo!()
    }
}
