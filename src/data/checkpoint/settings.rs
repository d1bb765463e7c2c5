//! What the user asks of a job's checkpoints.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Checkpoint {
    pub dir: PathBuf,
    /// `None` if `dir` is durable itself. It may hold a signature or a password.
    pub url: Option<String>,
    pub keep: Keep,
    pub resume: Resume,
    /// A pattern for the last name of the file that says that a save is whole.
    pub marker: Option<String>,
    /// Patterns for further logs. Each is tried on a path below `dir`, on each folder on the way
    /// to it, and on each of its names.
    pub logs: Vec<String>,
    pub restore: Scope,
    /// Staged data, which is no part of a checkpoint even if it lies in `dir`.
    pub staged: Vec<PathBuf>,
    /// Where trainit itself writes logs or the record. Inside `dir` they count as logs.
    pub own_logs: Vec<PathBuf>,
}

/// How many generations stay in the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// At least one.
    Newest(u32),
    All,
}

/// Which generation the first attempt gets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resume {
    #[default]
    Latest,
    Nothing,
    Generation(u64),
}

/// How much of a generation a node gets. One whose disk is too small gets less.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Scope {
    /// The whole generation
    #[default]
    All,
    /// The newest save
    Newest,
    /// The node's own and the leader's files of the newest save
    Own,
}
