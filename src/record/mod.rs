//! The record that a run leaves behind: a folder with one subfolder per node.
//!
//! ```text
//! run.json                 what only the fleet knows: the job's name, its hosts, its exit code
//! worker-0/node.json       phases, processes, figures and the root cause
//! worker-0/samples.jsonl   one `Sample` a line
//! worker-0/metrics.jsonl   one `Reading` a line
//! worker-0/logs/           a log per process
//! ```

mod changes;
mod checkpoints;
pub mod number;
pub mod results;
mod time;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub use self::changes::{Change, Membership};
pub use self::checkpoints::{Checkpoints, Save};
pub use self::time::{Time, now, time_of};
use crate::base::cluster::Role;
use crate::base::error::{Context, ErrorKind, Result};
use crate::base::outcome::{Exit, Failure};
use crate::base::stored;

/// The format of every file of the record.
pub const VERSION: u32 = 1;
/// For a node with a figure that is not finite, which a reader of the first version would refuse.
const VERSION_WITH_NAMES: u32 = 2;
pub const RUN_FILE: &str = "run.json";
pub const NODE_FILE: &str = "node.json";
pub const SAMPLES_FILE: &str = "samples.jsonl";
pub const METRICS_FILE: &str = "metrics.jsonl";
pub const LOGS_DIR: &str = "logs";
pub const SPARE_PHASE: &str = "spare";

/// The run as a whole.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub id: String,
    pub job: String,
    pub started: Time,
    pub ended: Time,
    pub exit_code: u8,
    pub failure: Option<Failure>,
    pub hosts: Vec<String>,
    /// The user's own columns for the results file.
    pub labels: IndexMap<String, String>,
}

/// One copy of trainit. It is rewritten whenever something in it changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Node {
    pub trainit: String,
    pub host: String,
    pub role: Role,
    pub index: u32,
    /// How many of each role the job has.
    #[serde(default)]
    pub roles: BTreeMap<Role, u32>,
    pub started: Time,
    /// `None` while it runs, and if it was killed.
    pub ended: Option<Time>,
    pub exit_code: Option<u8>,
    /// The job's root cause, which may lie on another node.
    pub failure: Option<Failure>,
    /// How often it has started its processes: once, and again at each restart.
    pub launches: u32,
    pub phases: Vec<Phase>,
    pub processes: Vec<Process>,
    /// By metric, then by process.
    pub metrics: BTreeMap<String, BTreeMap<String, Figure>>,
    /// How many values the figures count but `METRICS_FILE` lacks.
    #[serde(default)]
    pub dropped_readings: u64,
    /// `None` until the first attempt, and in a job that keeps no checkpoints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Checkpoints>,
    /// `None` unless the job is elastic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub membership: Option<Membership>,
}

impl Node {
    /// Whether it has started its processes, or the job has started without it.
    pub fn has_begun(&self) -> bool {
        self.launches > 0 || self.phases.iter().any(|phase| phase.name == SPARE_PHASE)
    }

    pub fn is_expendable(&self) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.is_expendable)
    }

    pub fn figures(&self) -> impl Iterator<Item = &Figure> {
        self.metrics.values().flat_map(BTreeMap::values)
    }

    /// The oldest format that can hold this node.
    pub fn version(&self) -> u32 {
        // After one value that is not finite, the mean is never finite again.
        let is_finite = self.figures().all(|figure| figure.mean.is_finite());
        if is_finite { VERSION } else { VERSION_WITH_NAMES }
    }

    fn read(path: &Path) -> Result<Option<Self>> {
        match stored::read(path, VERSION) {
            // Only the error for another version has a hint.
            Err(error) if error.hint.is_some() => stored::read(path, VERSION_WITH_NAMES),
            read => read,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub started: Time,
    pub ended: Option<Time>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    pub name: String,
    pub attempt: u32,
    pub pid: u32,
    /// With secrets hidden.
    pub argv: Vec<String>,
    pub exit: Option<Exit>,
}

/// What one process printed for one metric.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    pub count: u64,
    #[serde(with = "number")]
    pub last: f64,
    #[serde(with = "number")]
    pub mean: f64,
    #[serde(with = "number")]
    pub min: f64,
    #[serde(with = "number")]
    pub max: f64,
}

impl Figure {
    pub fn new(value: f64) -> Self {
        Self { count: 1, last: value, mean: value, min: value, max: value }
    }

    pub fn add(&mut self, value: f64) {
        self.count += 1;
        self.last = value;
        self.mean += match value.is_finite() && self.mean.is_finite() {
            // Divided first, so that huge values cannot overflow.
            true => value / self.count as f64 - self.mean / self.count as f64,
            false => value,
        };
        self.min = self.min.min(value);
        self.max = self.max.max(value);
    }
}

/// Resources at one moment, such as `cpu.cores` or `net.eth0.rx_bytes_per_s`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sample {
    pub time: Time,
    pub values: BTreeMap<String, f64>,
}

/// One figure picked out of the output.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reading {
    pub time: Time,
    pub process: String,
    pub metric: String,
    #[serde(with = "number")]
    pub value: f64,
}

/// The view of the node that heard last, as one that was lost knows less.
pub fn latest_checkpoints<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
) -> Option<&'a Checkpoints> {
    let known = nodes.into_iter().filter_map(|node| Some((node, node.checkpoint.as_ref()?)));
    let order = |(node, known): &(&Node, &Checkpoints)| {
        (known.safe.as_ref().map(|safe| safe.saved), node.ended)
    };
    let latest = known.reduce(|one, other| if order(&other) > order(&one) { other } else { one });
    latest.map(|(_, known)| known)
}

pub fn node_dir(record: &Path, role: Role, index: u32) -> PathBuf {
    record.join(format!("{role}-{index}"))
}

/// The nodes that have written to the record so far, by role and index.
pub fn nodes(record: &Path) -> Result<Vec<Node>> {
    let doing = format!("cannot read the run record {}", record.display());
    let mut nodes = Vec::new();
    for entry in fs::read_dir(record).or_error(ErrorKind::Data, &doing)? {
        let dir = entry.or_infrastructure(&doing)?.path();
        if dir.join(NODE_FILE).metadata().is_ok_and(|file| file.len() == 0) {
            tracing::warn!("{} is empty, as after a power cut", dir.join(NODE_FILE).display());
        } else if dir.is_dir() {
            let node = Node::read(&dir.join(NODE_FILE))?;
            // An earlier run's folder was set aside under another name.
            nodes.extend(node.filter(|node| node_dir(record, node.role, node.index) == dir));
        }
    }
    drop_earlier_runs(&mut nodes);
    nodes.sort_by_key(|node| (node.role, node.index));
    Ok(nodes)
}

/// Each node sets aside only its own folder, so an earlier, larger run leaves nodes behind.
fn drop_earlier_runs(nodes: &mut Vec<Node>) {
    let Some(latest) = nodes.iter().max_by(|a, b| a.started.total_cmp(&b.started)) else { return };
    let roles = latest.roles.clone();
    let belongs = |node: &Node| roles.get(&node.role).is_some_and(|&count| node.index < count);
    let start = nodes.iter().filter(|node| belongs(node)).map(|node| node.started).reduce(f64::min);
    // One that runs beside the job, such as an evaluator, is in nobody else's count.
    let is_beside = |node: &Node| !roles.contains_key(&node.role) && node.ended.is_none();
    let last_seen = |node: &Node| {
        node.ended.or(node.phases.last().map(|phase| phase.started)).unwrap_or(node.started)
    };
    nodes.retain(|node| belongs(node) || is_beside(node) || Some(last_seen(node)) >= start);
}
