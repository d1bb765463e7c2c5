//! What the operator's trainit and its agent on a host say to each other, inside one ssh session.
//! Users' text travels only here, so no shell ever parses it.

mod frames;
mod identity;
mod run;

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::frames::{CHUNK, Frame, Sender, Tar, receive, unpack};
pub use self::identity::{Identity, Listed, Project};
pub use self::run::{End, EndedBy, Ports, RunSpec, RunState, RunStatus};
use crate::base::outcome::{Exit, Failure};
use crate::data;
use crate::job::settings::SetupStep;
pub use crate::job::settings::fleet::Exports;
pub use crate::node::logs::Stream;
use crate::record::{Node, Phase};

/// `--binary` may be another release, so the agent states this before anything else.
pub const VERSION: u32 = 4;
/// Starts each line of the handshake, to tell it from whatever a login script prints.
pub const MARK: &str = "@trainit";
/// The two folders in the tar of a finished run.
pub const RECORD_DIR: &str = "record";
pub const FILES_DIR: &str = "files";

pub type Env = Vec<(String, String)>;

/// Where `job` is a string, it is an `Identity::key`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The operator is alive, and counts as gone if it says nothing for this long.
    Ping(Duration),
    /// Asks for those of the variables that the host would have after exporting `exports`.
    Variables {
        names: Vec<String>,
        exports: Exports,
        occasion: Occasion,
    },
    Provision(Provision),
    Delete(Deletion),
    Jobs,
    /// Asks whether the job's latest run was started from these files. That identifies a run
    /// which has no recorded project.
    Compare {
        job: String,
        job_file: String,
        /// The files of the script folder, and their digest.
        scripts: Option<(Vec<PathBuf>, String)>,
    },
    Exec {
        argv: Vec<String>,
        env: Env,
    },
    Status {
        job: String,
    },
    /// Replaces the job's earlier run. With `run.fresh_folder`, a tar of the scripts follows.
    Stage {
        job: Identity,
        run: RunSpec,
        job_file: String,
    },
    Start {
        job: String,
        id: String,
        /// For `trainit run`. They may hold secrets, so the host stores them nowhere.
        args: Vec<String>,
        env: Env,
        attached: bool,
    },
    Logs {
        job: String,
        id: String,
        until: Until,
        last_lines: Option<usize>,
    },
    /// Asks the run to stop. It acts at once, even in the middle of `Logs`, and has no reply.
    Signal {
        job: String,
        id: String,
        kill: bool,
    },
    /// Ends all that is left of the run, and waits for that.
    Stop {
        job: String,
        kill: bool,
    },
    /// Asks for a tar of the record and the chosen files, which comes before the reply.
    Collect {
        job: String,
        id: String,
    },
    /// The run is collected, so its working folder can go unless other files are left in it.
    Clean {
        job: String,
        id: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(Failure),
    /// What changed, for the table, and the phases in which `Provision` had work to do.
    Changes(Vec<String>, Vec<Phase>),
    /// The host lacks the product at this position and waits for a tar of it.
    Wants(usize),
    Variables(Env),
    Exited(Exit),
    Jobs(Vec<Listed>),
    Alike(bool),
    Status(Option<Box<RunStatus>>),
    /// Every task on the host has started its processes.
    Launched(Vec<Node>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Occasion {
    /// Fetch what is missing.
    Init,
    /// Also ask each source for changes.
    Update,
    /// As `Init`, but variables that another job file exported stay.
    Run,
}

/// How long to go on sending a run's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Until {
    Now,
    Launch,
    End,
}

/// The state that a host's folder should be in.
#[derive(Debug, Serialize, Deserialize)]
pub struct Provision {
    pub job: Identity,
    pub occasion: Occasion,
    pub data: Vec<data::Request>,
    pub limits: data::LimitSettings,
    pub products: Vec<Product>,
    pub setup: Vec<SetupStep>,
    /// For data sources and steps.
    pub env: Env,
    pub exports: Exports,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Deletion {
    pub job: Identity,
    /// The keys of other jobs of this project for which the host has recorded no project.
    pub siblings: Vec<String>,
    /// Whether to remove what `init` recorded.
    pub setup: bool,
    /// Whether to remove the files that the job's runs left.
    pub runs: bool,
}

/// The files that a step on the operator's machine made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Product {
    pub name: String,
    pub digest: String,
    /// Where the files stay. With none, they exist only while `install` runs.
    pub dest: Option<PathBuf>,
    pub install: Option<String>,
    pub uninstall: Option<String>,
}
