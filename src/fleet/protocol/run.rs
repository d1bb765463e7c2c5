//! A run as one host stores and reports it.

use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::base::outcome::Exit;
use crate::record::{Node, Phase, Time};

/// What a run was started with. The host stores it, so it holds no token and no flag.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunSpec {
    pub job: String,
    pub id: String,
    pub started: Time,
    pub tasks: usize,
    pub fresh_folder: bool,
    pub keep: bool,
    pub collect: Vec<String>,
    pub labels: IndexMap<String, String>,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
    /// What the host did for this run before it began.
    #[serde(default)]
    pub preparation: Vec<Phase>,
    #[serde(default)]
    pub ports: Ports,
    /// The hosts that an elastic job can go on without.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expendable: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    pub gang: u16,
    pub base: u16,
}

/// For a stored run that does not give its own.
impl Default for Ports {
    fn default() -> Self {
        Self { gang: 29300, base: 29500 }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunStatus {
    pub run: RunSpec,
    pub state: RunState,
    pub collected: bool,
    /// Where it runs or ran.
    pub workdir: String,
    /// Where the files that were not collected have moved.
    pub kept: Option<String>,
    pub nodes: Vec<Node>,
}

impl RunStatus {
    pub fn is_running(&self) -> bool {
        self.state == RunState::Running
    }

    /// Whether it is running, or has succeeded.
    pub fn is_healthy(&self) -> bool {
        self.end().map_or(self.is_running(), |end| end.exit.is_success())
    }

    pub fn end(&self) -> Option<End> {
        if let RunState::Ended(end) = self.state { Some(end) } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RunState {
    Running,
    Ended(End),
    /// It is not running and recorded no end, as after a reboot.
    Vanished,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub exit: Exit,
    pub ended_by: EndedBy,
    /// How long it ran.
    pub seconds: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EndedBy {
    Itself,
    Operator,
    TimeLimit,
    LostConnection,
}
