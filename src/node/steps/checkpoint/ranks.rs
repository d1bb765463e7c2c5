//! Tells the checkpoints how this node's processes are, and what they are writing.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use crate::base::outcome::{Exit, Failure};
use crate::data::checkpoint::{Host, Ranks, Standing, Stopped};
use crate::gang::Report;
use crate::node::state::NodeState;
use crate::node::steps::step::Node;
use crate::os::init::tree::{Entry, Family};

pub struct Processes {
    state: NodeState,
    family: Family,
    reports: UnboundedSender<Report>,
    attempt: Mutex<Attempt>,
}

#[derive(Default)]
struct Attempt {
    halt: Option<Halt>,
    open_at_stop: Vec<PathBuf>,
    has_ended: bool,
    /// For each process, whether a launcher program has started it as a rank.
    census: HashMap<Pid, bool>,
    /// Such a rank has ended. Its launcher may take long to say so, and trainit cannot see how.
    has_lost_a_rank: bool,
}

#[derive(Clone, Copy)]
enum Halt {
    Stop {
        signal: u8,
        at: Instant,
        how: Stopped,
    },
    /// After a failure, or at the end of the grace period.
    Forced,
}

impl Processes {
    pub fn new(node: &Node) -> Self {
        let (state, family) = (node.state.clone(), node.spawner.tree.family.clone());
        Self { state, family, reports: node.reports.clone(), attempt: Mutex::default() }
    }

    pub fn begin_attempt(&self) {
        *self.attempt.lock() = Attempt::default();
    }

    /// `signal` is that of a stop.
    pub fn begin_halt(&self, node: &Node, signal: Option<u8>) {
        let signal = signal.and_then(|it| Signal::try_from(i32::from(it)).ok());
        let halt = match signal.filter(|_| self.ranks() == Ranks::Running) {
            Some(signal) => {
                let handlers = node.spawner.tree.handlers(signal);
                let (any_handled, all_handled) =
                    (handlers.contains(&true), !handlers.contains(&false));
                let how = Stopped { any_handled, all_handled, ..Stopped::default() };
                let open = self.writing("/".as_ref(), false);
                self.attempt.lock().open_at_stop = open;
                Halt::Stop { signal: signal as u8, at: Instant::now(), how }
            }
            None => Halt::Forced,
        };
        self.attempt.lock().halt = Some(halt);
    }

    pub fn end_attempt(&self, node: &Node) {
        let mut attempt = self.attempt.lock();
        attempt.has_ended = true;
        if node.spawner.tree.has_killed() {
            attempt.halt = Some(Halt::Forced);
        }
    }

    pub fn count_further_ranks(&self) {
        let (members, mut attempt) = (self.family.members(), self.attempt.lock());
        if attempt.halt.is_some() || attempt.has_ended {
            return;
        }
        let rank_of = |entry: &Entry| {
            entry.variable("LOCAL_RANK").or_else(|| entry.variable("OMPI_COMM_WORLD_RANK"))
        };
        let is_further = |entry: &Entry| {
            let parent = members.iter().find(|it| it.pid == entry.parent && it.pid != Pid::this());
            parent.is_some_and(|parent| rank_of(parent).is_none() && rank_of(entry).is_some())
        };
        let known = |entry: &Entry| attempt.census.get(&entry.pid).copied();
        let census = members
            .iter()
            .map(|it| (it.pid, known(it).filter(|is| *is).unwrap_or_else(|| is_further(it))));
        let census: HashMap<_, _> = census.collect();
        let lacks = |all: &HashMap<Pid, bool>, other: &HashMap<Pid, bool>| {
            other.iter().any(|(pid, is_rank)| *is_rank && !all.contains_key(pid))
        };
        // New ranks are the launcher's own restart.
        attempt.has_lost_a_rank = (attempt.has_lost_a_rank || lacks(&census, &attempt.census))
            && !lacks(&attempt.census, &census);
        attempt.census = census;
    }

    fn exits(&self) -> Vec<Exit> {
        let state = self.state.lock();
        let current = state
            .processes
            .iter()
            .filter(|it| it.attempt.is_some() && it.attempt == state.attempt());
        current.filter_map(|process| process.exit).filter(|exit| !exit.is_success()).collect()
    }
}

impl Host for Processes {
    fn ranks(&self) -> Ranks {
        self.count_further_ranks();
        let (exits, attempt) = (self.exits(), self.attempt.lock());
        let (signal, how) = match attempt.halt {
            None if exits.is_empty() && !attempt.has_lost_a_rank => return Ranks::Running,
            Some(Halt::Stop { signal, how, .. }) => (signal, how),
            _ => return Ranks::Broken,
        };
        let is_odd = exits.iter().any(|exit| exit.code() != Exit::Signal(signal).code());
        // A shell gives its command's fatal signal as a code.
        let is_killed = |exit: &Exit| {
            exit.code() > 128 && exit.code() < 160 && exit.code() != Exit::Signal(signal).code()
        };
        match attempt.has_ended {
            _ if exits.iter().any(is_killed) => Ranks::Broken,
            true => Ranks::Stopped(Stopped { is_odd, ..how }),
            false if how.all_handled && exits.is_empty() => Ranks::Running,
            false => Ranks::Broken,
        }
    }

    fn stopped_at(&self) -> Option<(Instant, Vec<PathBuf>)> {
        let attempt = self.attempt.lock();
        let Some(Halt::Stop { at, .. }) = attempt.halt else { return None };
        Some((at, attempt.open_at_stop.clone()))
    }

    fn writing(&self, root: &Path, or_mapped: bool) -> Vec<PathBuf> {
        let members = self.family.members().into_iter().filter(|entry| entry.pid != Pid::this());
        members.flat_map(|entry| entry.writing(root, or_mapped)).collect()
    }

    fn note(&self, standing: Standing) {
        if self.state.note_checkpoint(standing) {
            // Nobody listens once the job has ended.
            let _ = self.reports.send(Report::Saved);
        }
    }

    fn fail(&self, failure: Failure) {
        // Nobody listens once the job has ended, and then its end reports the same.
        let _ = self.reports.send(Report::Failed(failure));
    }
}
