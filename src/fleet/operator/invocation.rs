//! What the operator asked for. Each option outranks the job file's key of the same name.

use std::path::PathBuf;
use std::time::Duration;

use crate::job::settings::Flags;
use crate::job::settings::fleet::JobName;
use crate::job::settings::value::{OptionalPath, Timer};

pub struct Invocation {
    pub action: Action,
    /// What `trainit run` would have been given.
    pub flags: Flags,
    pub dry_run: bool,
    pub only: Vec<String>,
    pub name: Option<JobName>,
    pub binaries: Vec<PathBuf>,
    pub identity: Option<PathBuf>,
    pub password_file: Option<PathBuf>,
    pub same_password: bool,
    pub ssh_config: Option<PathBuf>,
    pub ssh_options: Vec<String>,
    pub connect_timeout: Option<Duration>,
}

pub enum Action {
    Init,
    Update,
    Delete { setup: bool, runs: bool },
    Run(RunOptions),
    Status { json: bool },
    Logs { follow: bool, tail: Option<usize> },
    Stop { kill: bool },
    Exec(Vec<String>),
}

pub struct RunOptions {
    pub detach: bool,
    pub time_limit: Option<Timer>,
    pub scripts: Option<OptionalPath>,
    pub keep: bool,
}

impl Action {
    /// Whether it builds, and brings the hosts' folders up to date.
    pub fn provisions(&self) -> bool {
        matches!(self, Self::Init | Self::Update | Self::Run(_))
    }
}
