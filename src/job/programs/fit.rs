//! The means to fit a call to the job: to add what it lacks, and refuse what contradicts the job.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::options::{Opt, Options};
use crate::base::cluster::is_local_host;
use crate::base::error::{Error, Result};
use crate::job::framework::{Given, endpoint};

pub const COPIES_REMEDY: &str = "for independent copies, pass --launcher process";

/// The job, as a known program on this node has to see it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub place: Place,
    /// The ranks of each node.
    pub procs: Vec<u32>,
    pub node_rank: u32,
    pub leader: String,
    /// The other hosts.
    pub workers: Vec<String>,
    pub port: u16,
    pub gpus: u32,
    /// The user chose the ranks of a node, so the program's own figure has to agree.
    pub procs_are_set: bool,
    /// The user chose the nodes, even if there is only one.
    pub nodes_are_set: bool,
    /// The nodes have met. Before that, a node that refused alone would leave the others waiting.
    pub has_met: bool,
    /// The program is the job's command, and not something that the command calls.
    pub is_command: bool,
    /// Where the host files are.
    pub folder: PathBuf,
}

/// Where the job's launcher runs the command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    OnTheLeader,
    OnEachNode,
    /// Several times on this node, each as one rank.
    AsEachRank,
}

/// The changes that fit a call to the job.
#[derive(Debug, Default)]
pub struct Fitted {
    /// Where the flags go in the command line.
    pub(super) start: usize,
    pub(super) flags: Vec<String>,
    pub(super) dropped: Vec<Range<usize>>,
    pub vars: Vec<(&'static str, String)>,
    /// Files to write first.
    pub files: Vec<(PathBuf, String)>,
    /// What the call needed to form one job, and did not have.
    pub(super) lacks: Vec<String>,
}

/// One call while it is being fitted.
pub(super) struct Fit<'a> {
    pub name: &'static str,
    pub options: &'a Options,
    pub shape: &'a Shape,
    pub given: Given<'a>,
    /// The ranks a node that the call itself asks for.
    pub own_ranks: Option<u32>,
    pub fitted: Fitted,
}

impl Shape {
    pub fn nodes(&self) -> u32 {
        self.procs.len() as u32
    }

    pub fn endpoint(&self) -> String {
        endpoint(&self.leader, self.port)
    }

    pub fn here(&self) -> u32 {
        self.procs.get(self.node_rank as usize).copied().unwrap_or(1)
    }
}

impl Fitted {
    /// `argv` is the command line in which the call was found.
    pub fn apply(&self, argv: &mut Vec<OsString>) {
        let mut places = 0..;
        argv.retain(|_| {
            places.next().is_some_and(|at| !self.dropped.iter().any(|it| it.contains(&at)))
        });
        argv.splice(self.start..self.start, self.flags.iter().map(OsString::from));
    }
}

impl Fit<'_> {
    /// Whether to leave a call that starts one node's ranks as it is. A job of one node may be part
    /// of a job that only the program knows. `nodes` and `leader` are names of its options.
    pub fn stands_alone(&self, nodes: &[&str], leader: &[&str]) -> Result<bool> {
        let Self { name, shape, options, .. } = *self;
        // A script that gives it a number of nodes starts the others itself.
        let is_alone = shape.is_command || !options.has(nodes);
        if shape.place == Place::OnTheLeader && shape.nodes() > 1 && is_alone {
            let problem =
                format!("{name} starts one node's ranks, and would run on the leader alone");
            return Err(Error::settings(problem).hint("leave --launcher out"));
        }
        let more = options.get(nodes).filter(|it| shape.nodes() == 1 && least(&it.value) > Some(1));
        let is_fixed = shape.nodes_are_set && !options.has(leader);
        self.refuse(more.filter(|_| is_fixed), "the job has 1 node")?;
        let has_no_size = shape.nodes() == 1 && !shape.procs_are_set;
        Ok(more.is_some() || has_no_size || shape.place != Place::OnEachNode)
    }

    /// Fails if there is an `option`, which contradicts `fact`.
    pub fn refuse(&self, option: Option<&Opt>, fact: impl Display) -> Result<()> {
        let (Some(option), name) = (option, self.name) else { return Ok(()) };
        Err(Error::settings(format!("{name} is given `{}`, but {fact}", option.text))
            .hint(format!("remove it, as trainit tells {name} of the job; {COPIES_REMEDY}")))
    }

    /// Checks the number of nodes, which may be a range such as `2:4`.
    pub fn check_nodes(&self, names: &[&str]) -> Result<()> {
        let nodes = self.shape.nodes();
        let excludes = |option: &&Opt| {
            let most = option.value.rsplit(':').next().and_then(|most| most.trim().parse().ok());
            least(&option.value).zip(most).is_some_and(|(min, max)| !(min..=max).contains(&nodes))
        };
        self.refuse(self.options.get(names).filter(excludes), format!("the job has {nodes} nodes"))
    }

    pub fn check_node_rank(&self, names: &[&str]) -> Result<()> {
        let Shape { node_rank, has_met, .. } = *self.shape;
        let differs = has_met && self.options.number(names).is_some_and(|rank| rank != node_rank);
        let other = self.options.get(names).filter(|_| differs);
        self.refuse(other, format!("this is node {node_rank}"))
    }

    /// Refuses a loopback address, which every node would take for itself.
    pub fn check_leader(&self, names: &[&str]) -> Result<()> {
        let leader = &self.shape.leader;
        let is_remote = self.shape.nodes() > 1 && !is_loopback(leader);
        let local = self.options.get(names).filter(|it| is_remote && is_loopback(&it.value));
        self.refuse(local, format!("the leader is {leader}"))
    }

    /// Refuses a worker's name as the address at which rank 0 is to listen.
    pub fn check_not_a_worker(&self, names: &[&str]) -> Result<()> {
        let Shape { leader, workers, .. } = self.shape;
        let worker = self.options.get(names).filter(|option| workers.contains(&option.value));
        let has_own_hosts = self.options.has(&["hostfile"]);
        self.refuse(worker.filter(|_| !has_own_hosts), format!("the leader is {leader}"))
    }

    /// Port 0 is any free one, so each node would pick its own.
    pub fn check_port(&self, names: &[&str]) -> Result<()> {
        let any = self.options.get(names).filter(|it| it.value.rsplit(':').next() == Some("0"));
        self.refuse(any.filter(|_| self.shape.nodes() > 1), "the other nodes have to know the port")
    }

    /// The ranks of this node: the call's own figure, unless the user chose another.
    pub fn ranks_here(&self, names: &[&str]) -> Result<u32> {
        let here = self.shape.here();
        let own = self.own_ranks.unwrap_or(here);
        let other = self.options.get(names).filter(|_| self.shape.procs_are_set && own != here);
        self.refuse(other, format!("--nproc-per-node gives this node {here}"))?;
        Ok(if self.shape.procs_are_set { here } else { own })
    }

    /// Adds a flag unless one of `names` is given. `is_needed` says that the ranks would not be one
    /// job without it.
    pub fn add(&mut self, names: &[&str], words: &[&dyn Display], is_needed: bool) {
        if !self.options.has(names) {
            let words: Vec<_> = words.iter().map(ToString::to_string).collect();
            self.fitted.lacks.extend(words.iter().filter(|_| is_needed).cloned());
            self.fitted.flags.extend(words);
        }
    }

    pub fn drop_option(&mut self, option: &Opt) {
        self.fitted.dropped.push(option.words.clone());
    }

    pub fn set(&mut self, name: &'static str, value: impl Display) {
        self.fitted.vars.push((name, value.to_string()));
    }

    /// Sets a variable unless the user has. `is_needed` is as for `add`.
    pub fn offer(&mut self, name: &'static str, value: impl Display, is_needed: bool) {
        if (self.given)(name).is_none() {
            self.fitted.lacks.extend(is_needed.then(|| format!("{name}={value}")));
            self.set(name, value);
        }
    }

    pub fn write(&mut self, name: &str, text: String) -> String {
        let path = self.shape.folder.join(name);
        self.fitted.files.push((path.clone(), text));
        path.display().to_string()
    }
}

fn least(range: &str) -> Option<u32> {
    range.split(':').next()?.trim().parse().ok()
}

/// For `HOST`, `HOST:PORT` or `[HOST]:PORT`.
pub(super) fn is_loopback(address: &str) -> bool {
    let is_local = |host: &str| is_local_host(host.trim_matches(['[', ']']));
    is_local(address) || address.rsplit_once(':').is_some_and(|(host, _)| is_local(host))
}
