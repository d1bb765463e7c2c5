//! Fits a launcher's call to the job: adds what it lacks, and refuses what contradicts the job.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::options::{Opt, Options};
use super::{Call, Given};
use crate::base::cluster::is_local_host;
use crate::base::error::{Error, Result};

const COPIES_REMEDY: &str = "for independent copies, pass --launcher process";

/// The job, as a launcher on this node has to see it.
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
    /// The user chose the ranks of a node, so a launcher's own figure has to agree.
    pub procs_are_set: bool,
    /// The user chose the nodes, even if there is only one.
    pub nodes_are_set: bool,
    /// The nodes have met. Before that, a node that refused alone would leave the others waiting.
    pub has_met: bool,
    /// The launcher is the job's command, and not something that the command calls.
    pub is_command: bool,
    /// Where the host files are.
    pub folder: PathBuf,
}

/// How often the command runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    OnTheLeader,
    OnEachNode,
    /// Several times on this node, each as one rank.
    AsEachRank,
}

#[derive(Debug, Default)]
pub struct Fitted {
    start: usize,
    flags: Vec<String>,
    dropped: Vec<Range<usize>>,
    pub vars: Vec<(&'static str, String)>,
    /// Files to write first.
    pub files: Vec<(PathBuf, String)>,
    /// What the call needed to form one job, and did not have.
    lacks: Vec<String>,
}

pub(super) struct Fit<'a> {
    pub call: &'a Call,
    pub options: &'a Options,
    pub shape: &'a Shape,
    pub given: Given<'a>,
    fitted: Fitted,
}

impl Shape {
    pub fn nodes(&self) -> u32 {
        self.procs.len() as u32
    }

    pub fn endpoint(&self) -> String {
        crate::job::framework::endpoint(&self.leader, self.port)
    }

    pub fn here(&self) -> u32 {
        self.procs.get(self.node_rank as usize).copied().unwrap_or(1)
    }
}

impl Call {
    pub fn fit(&self, shape: &Shape, given: Given) -> Result<Fitted> {
        let fitted = Fitted { start: self.options.start, ..Fitted::default() };
        let mut fit = Fit { call: self, options: &self.options, shape, given, fitted };
        if self.starts_ranks() {
            fit.check_place()?;
            (self.launcher.fit)(&mut fit)?;
        }
        Ok(fit.fitted)
    }

    /// For a launcher that is already running: whether it forms one job as it was called.
    pub fn check(&self, shape: &Shape, given: Given) -> Result<()> {
        let lacks = self.fit(shape, given)?.lacks;
        if lacks.is_empty() {
            return Ok(());
        }
        let (name, lacks) = (self.launcher.name, lacks.join(" "));
        let problem =
            format!("the command runs {name} without `{lacks}`, so the ranks are not one job");
        Err(Error::settings(problem).hint(format!(
            "make {name} itself the command, or call it by its bare name without changing PATH \
             first, and trainit adds that; {COPIES_REMEDY}"
        )))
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
    fn check_place(&self) -> Result<()> {
        let (name, shape) = (self.call.launcher.name, self.shape);
        let (runs, remedy) = match shape.place {
            // The one node that has a list of hosts may be meant to reach the others by itself.
            Place::OnEachNode if self.call.spans_nodes() && shape.nodes() > 1 => {
                if (shape.node_rank == 0 || !shape.has_met) && super::mpi::names_hosts(self.options)
                {
                    return Ok(());
                }
                ("on every node", "leader")
            }
            Place::AsEachRank if self.call.spans_nodes() => ("for every rank", "leader"),
            Place::AsEachRank if !super::torchrun::can_be_one_rank(self) => {
                ("for every rank", "node")
            }
            _ => return Ok(()),
        };
        let problem =
            format!("the command runs {name} {runs}, and each would start a job of its own");
        Err(Error::settings(problem).hint(format!("pass --launcher {remedy}; {COPIES_REMEDY}")))
    }

    /// Whether a launcher of one node's ranks is to be left as it is. `nodes` and `leader` name its
    /// options for them. A job of one node may be a part of a job that only the launcher knows.
    pub fn stands_alone(&self, nodes: &[&str], leader: &[&str]) -> Result<bool> {
        let shape = self.shape;
        // A script that gives it a number of nodes starts the others itself.
        let is_alone = shape.is_command || !self.options.has(nodes);
        if shape.place == Place::OnTheLeader && shape.nodes() > 1 && is_alone {
            let name = self.call.launcher.name;
            let problem =
                format!("{name} starts one node's ranks, and would run on the leader alone");
            return Err(Error::settings(problem).hint("leave --launcher out"));
        }
        let asks_for_more = self.options.get(nodes).filter(|nodes| least(&nodes.value) > Some(1));
        match asks_for_more.filter(|_| shape.nodes() == 1) {
            Some(option) if shape.nodes_are_set && !self.options.has(leader) => {
                Err(self.contradiction(option, "the job has 1 node"))
            }
            Some(_) => Ok(true),
            None => {
                Ok(shape.place != Place::OnEachNode || (shape.nodes() == 1 && !shape.procs_are_set))
            }
        }
    }

    pub fn contradiction(&self, option: &Opt, fact: impl Display) -> Error {
        let name = self.call.launcher.name;
        Error::settings(format!("{name} is given `{}`, but {fact}", option.text))
            .hint(format!("remove it, as trainit tells {name} of the job; {COPIES_REMEDY}"))
    }

    /// Checks the number of nodes, which may be a range such as `2:4`.
    pub fn check_nodes(&self, names: &[&str]) -> Result<()> {
        let nodes = self.shape.nodes();
        let excludes = |option: &&Opt| {
            let most = option.value.rsplit(':').next().and_then(|most| most.trim().parse().ok());
            least(&option.value).zip(most).is_some_and(|(min, max)| !(min..=max).contains(&nodes))
        };
        match self.options.get(names).filter(excludes) {
            Some(option) => Err(self.contradiction(option, format!("the job has {nodes} nodes"))),
            None => Ok(()),
        }
    }

    pub fn check_node_rank(&self, names: &[&str]) -> Result<()> {
        let Shape { node_rank, has_met, .. } = *self.shape;
        match self.options.get(names).zip(self.options.number(names)) {
            Some((option, rank)) if rank != node_rank && has_met => {
                Err(self.contradiction(option, format!("this is node {node_rank}")))
            }
            _ => Ok(()),
        }
    }

    /// Every node would take a loopback address for itself.
    pub fn check_leader(&self, names: &[&str]) -> Result<()> {
        let Shape { leader, .. } = self.shape;
        let is_local = |option: &&Opt| is_loopback(&option.value) && !is_loopback(leader);
        match self.options.get(names).filter(is_local).filter(|_| self.shape.nodes() > 1) {
            Some(option) => Err(self.contradiction(option, format!("the leader is {leader}"))),
            None => Ok(()),
        }
    }

    /// For the address at which rank 0 is to listen.
    pub fn check_not_a_worker(&self, names: &[&str]) -> Result<()> {
        let Shape { leader, workers, .. } = self.shape;
        match self.options.get(names).filter(|option| workers.contains(&option.value)) {
            Some(option) if !self.options.has(&["hostfile"]) => {
                Err(self.contradiction(option, format!("the leader is {leader}")))
            }
            _ => Ok(()),
        }
    }

    /// Port 0 is any free one, so each node would pick its own.
    pub fn check_port(&self, names: &[&str]) -> Result<()> {
        let is_any = |option: &&Opt| option.value.rsplit(':').next() == Some("0");
        match self.options.get(names).filter(is_any).filter(|_| self.shape.nodes() > 1) {
            Some(option) => {
                Err(self.contradiction(option, "the other nodes have to know the port"))
            }
            None => Ok(()),
        }
    }

    /// The ranks of this node: the launcher's own figure, unless the user chose another.
    pub fn ranks_here(&self, names: &[&str]) -> Result<u32> {
        let (here, own) = (self.shape.here(), self.call.ranks_a_node(self.shape.nodes()));
        match (self.shape.procs_are_set, self.options.get(names), own) {
            (true, Some(option), Some(own)) if own != here => {
                Err(self.contradiction(option, format!("--nproc-per-node gives this node {here}")))
            }
            (false, _, Some(own)) => Ok(own),
            _ => Ok(here),
        }
    }

    /// Adds a flag unless one of `names` is given. The job is not one without it, if `is_needed`.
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

    /// Sets a variable unless the user has. The job is not one without it, if `is_needed`.
    pub fn offer(&mut self, name: &'static str, value: impl Display, is_needed: bool) {
        if (self.given)(name).is_none() {
            self.fitted.lacks.extend(is_needed.then(|| format!("{name}={value}")));
            self.set(name, value);
        }
    }

    pub fn lack(&mut self, what: &str) {
        self.fitted.lacks.push(what.to_owned());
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
