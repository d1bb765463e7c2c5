//! What runs. Unlike the rest of a job it can change, because staging may bring new scripts.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use crate::base::sourced::Vars;
use crate::job::framework::Given;
use crate::job::launcher::Launcher;
use crate::job::programs::{self, Call, Hidden};
use crate::job::settings::Text;

#[derive(Debug, Clone)]
pub struct Command {
    pub args: Vec<Arg>,
    /// For every process on the node. They replace inherited values, and yield to the user's `env`.
    pub vars: Vars,
    pub sidecars: Vec<Sidecar>,
    pub launcher: Launcher,
    /// Nobody chose the launcher, so it follows from a script that may yet arrive or change.
    pub launcher_follows_script: bool,
    pub calls: Calls,
}

#[derive(Debug, Clone)]
pub struct Arg {
    /// What each process expands. `None` if the argument reaches the program as it is.
    pub(super) template: Option<Text>,
    /// Its text, with the variables that are known before the job is decided.
    pub(super) preview: OsString,
    /// A variable that differs between attempts. While it is empty, the argument is left out.
    pub(super) only_with: Option<String>,
}

impl Arg {
    pub fn literal(text: impl Into<OsString>) -> Self {
        Self { template: None, preview: text.into(), only_with: None }
    }

    pub fn text(&self) -> &OsStr {
        &self.preview
    }
}

/// A process beside the ranks, such as a parameter server. It is stopped when they have finished.
#[derive(Debug, Clone)]
pub struct Sidecar {
    pub name: String,
    pub argv: Vec<OsString>,
    pub env: Vars,
}

/// The known programs, such as torchrun, that a command runs.
#[derive(Debug, Clone, Default)]
pub struct Calls {
    /// The one that the command itself is.
    pub direct: Option<Call>,
    /// Those that its scripts call.
    pub hidden: Hidden,
}

impl Calls {
    /// Reads the scripts and configuration files that `words` name.
    pub fn of(words: &[String], dir: &Path, given: Given) -> Self {
        match Call::find(words).filter(Call::starts_ranks) {
            Some(call) => Self { direct: Some(call.with_config(dir, given)), ..Self::default() },
            None => Self { direct: None, hidden: programs::hidden_in(words, dir) },
        }
    }

    /// A script's call that starts one node's ranks.
    pub fn hidden_for_one_node(&self) -> Option<&Call> {
        self.hidden.calls.iter().find(|call| !call.spans_nodes() && !self.hidden.may_be_a_rank())
    }
}

impl Command {
    /// What nodes of one role and one job have in common.
    pub fn program_and_script(&self) -> Vec<String> {
        programs::program_and_script(&lossy(self.args.iter().map(Arg::text)))
    }
}

pub fn lossy(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Vec<String> {
    words.into_iter().map(|word| word.as_ref().to_string_lossy().into_owned()).collect()
}
