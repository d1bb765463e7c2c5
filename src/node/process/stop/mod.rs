//! Signals the job's processes, each once and in an order that lets the ranks save, and waits
//! until none is left.
//!
//! `survey` says who is there, `relays` who has to outlive whom, `holds` who leaves the signal to
//! its parent, and `sequence` whose turn it is.

mod holds;
mod kinds;
mod notes;
mod relays;
mod sequence;
mod spill;
mod streams;
mod survey;
mod traps;
mod witness;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp};
use tokio::time::sleep;

use self::sequence::Sequence;
use self::survey::Survey;
use crate::os::init::tree::{self, Entry, Family};

/// A command's leftovers, such as a `tee`, get this long to finish before they are signalled.
const LEFTOVER_PATIENCE: Duration = Duration::from_millis(250);
/// A user's launcher gets this long to pass on its ranks' last lines.
const LAUNCHER_PATIENCE: Duration = Duration::from_millis(300);
/// Once the launcher is gone, a pipe behind it gets this long to empty.
const PIPE_PATIENCE: Duration = Duration::from_secs(2);
/// A pipe whose reader has gone after a forwarded signal may be full for this long.
const TENDING_INTERVAL: Duration = Duration::from_millis(500);
/// A process stuck in the kernel outlasts SIGKILL.
const KILL_DEADLINE: Duration = Duration::from_secs(5);

pub struct Tree {
    family: Family,
    /// Launchers may serve ranks on other nodes, so they stay until the whole job has ended.
    spares_launchers: bool,
    /// Our own children, for a system whose `/proc` shows nothing.
    children: RefCell<Vec<Pid>>,
    /// Passed over with all their descendants: our mpirun and its daemons.
    machinery: RefCell<HashSet<Pid>>,
    /// Shells that run a remote command; one is passed over while a launcher runs below it.
    logins: RefCell<HashSet<Pid>>,
    /// It outlives an attempt.
    pub sshd: Cell<Option<Pid>>,
    killed_at: Cell<Option<Instant>>,
    /// The latest signal that was passed on as it came, and when.
    forwarded: RefCell<Option<(Sequence, Instant)>>,
}

pub struct Halt {
    pub signal: Signal,
    /// How long it is until SIGKILL, if that is known.
    pub grace: Option<Duration>,
    /// The commands have ended by themselves, so whatever is left may be about to.
    pub only_leftovers: bool,
    /// The terminal has already signalled our own process group.
    pub typed: bool,
}

impl Tree {
    pub fn new(family: Family, spares_launchers: bool) -> Self {
        Self {
            family,
            spares_launchers,
            children: RefCell::default(),
            machinery: RefCell::default(),
            logins: RefCell::default(),
            sshd: Cell::new(None),
            killed_at: Cell::new(None),
            forwarded: RefCell::default(),
        }
    }

    pub fn family(&self) -> Family {
        self.family.clone()
    }

    pub fn adopt(&self, child: Pid) {
        self.children.borrow_mut().push(child);
    }

    pub fn mark_machinery(&self, root: Pid) {
        self.machinery.borrow_mut().insert(root);
    }

    pub fn mark_login(&self, shell: Pid) {
        self.logins.borrow_mut().insert(shell);
    }

    /// The processes that do the job's work.
    pub fn workers(&self) -> Vec<Entry> {
        self.survey().workers().cloned().collect()
    }

    /// Passes on a signal that the command may outlive, so nothing follows it.
    pub fn forward(self: &Rc<Self>, signal: Signal, typed: bool) {
        if !tree::is_visible() {
            self.signal_blindly(Some(signal));
        }
        let survey = self.survey();
        let mut sequence = match self.forwarded.take() {
            Some((earlier, _)) => earlier.start_over(signal),
            None => Sequence::new(signal, None),
        };
        send(signal, &sequence.only_turn(&survey, typed), &survey, typed);
        let (tree, sent_at) = (self.clone(), Instant::now());
        self.forwarded.replace(Some((sequence, sent_at)));
        tokio::task::spawn_local(async move {
            while tree.tend_pipes(sent_at) {
                sleep(TENDING_INTERVAL).await;
            }
        });
    }

    /// False once their readers are gone, or a later signal has taken the pipes over.
    fn tend_pipes(&self, sent_at: Instant) -> bool {
        match &mut *self.forwarded.borrow_mut() {
            Some((sequence, at)) if *at == sent_at => sequence.tend_pipes(&self.survey()),
            _ => false,
        }
    }

    /// Signals only processes with a handler, as the signal would kill a wrapper script.
    /// Returns whether there were any.
    pub fn warn(&self, signal: Signal) -> bool {
        let listeners: Vec<_> =
            self.workers().into_iter().filter(|worker| worker.handles(signal)).collect();
        listeners.iter().for_each(|listener| listener.signal(signal));
        !listeners.is_empty()
    }

    /// Signals the workers, and returns when they are gone.
    pub async fn halt(&self, halt: Halt) {
        if halt.only_leftovers && wait_until(LEFTOVER_PATIENCE, || self.is_drained()).await {
            return;
        }
        if !tree::is_visible() {
            self.signal_blindly(Some(halt.signal));
        }
        // A forwarded signal that has just ended the command was a stop. An older one was not.
        let was_stop =
            |(_, at): &mut (_, Instant)| halt.only_leftovers && at.elapsed() < holds::HOLD;
        let mut sequence = match self.forwarded.borrow_mut().take_if(was_stop) {
            Some((begun, _)) => begun.go_on_with(halt.signal, halt.grace),
            None => Sequence::new(halt.signal, halt.grace),
        };
        let mut typed = halt.typed;
        let mut take_turn = || {
            let survey = self.survey();
            let due = sequence.next_turn(&survey, typed);
            send(halt.signal, &due, &survey, std::mem::take(&mut typed));
            let deaf = due.iter().filter(|entry| sequence.needs_sigterm(entry));
            deaf.for_each(|entry| entry.signal(Signal::SIGTERM));
            sequence.is_over(&survey)
        };
        let drained = || {
            if let Some(killed_at) = self.killed_at.get() {
                self.kill_workers();
                return self.is_drained() || killed_at.elapsed() > KILL_DEADLINE;
            }
            // A process that is being re-parented can slip between two reads, so look twice.
            take_turn() && take_turn() && (tree::is_visible() || !self.signal_blindly(None))
        };
        wait_until(Duration::MAX, drained).await;
    }

    /// Makes a `halt` in progress use SIGKILL.
    pub fn kill(&self) {
        self.killed_at.set(self.killed_at.get().or(Some(Instant::now())));
    }

    pub async fn let_relays_finish(&self) {
        let is_empty = || self.all_but_sshd().is_empty();
        if !wait_until(LAUNCHER_PATIENCE, is_empty).await {
            let survey = self.survey();
            let spared = survey.all().filter(|entry| survey.is_spared(entry));
            spared.for_each(|launcher| launcher.signal(Signal::SIGKILL));
            wait_until(PIPE_PATIENCE, is_empty).await;
        }
    }

    /// Kills everything but sshd's listener, and forgets the attempt.
    pub fn clear(&self) {
        self.all_but_sshd().iter().for_each(|entry| entry.signal(Signal::SIGKILL));
        if !tree::is_visible() {
            self.signal_blindly(Some(Signal::SIGKILL));
        }
        self.children.take();
        self.machinery.borrow_mut().retain(|&root| Some(root) == self.sshd.get());
        self.logins.take();
        self.killed_at.take();
        self.forwarded.take();
    }

    /// For when init is dead, and its other descendants can no longer be found.
    pub fn abandon(&self) {
        tree::descendants(Pid::this()).iter().for_each(|entry| entry.signal(Signal::SIGKILL));
        self.signal_blindly(Some(Signal::SIGKILL));
    }

    fn kill_workers(&self) {
        if !tree::is_visible() {
            self.signal_blindly(Some(Signal::SIGKILL));
        }
        let survey = self.survey();
        send(Signal::SIGKILL, &survey.workers().collect::<Vec<_>>(), &survey, false);
    }

    fn is_drained(&self) -> bool {
        // A process that is being re-parented can slip between two reads, so look twice.
        self.workers().is_empty()
            && self.workers().is_empty()
            && (tree::is_visible() || !self.signal_blindly(None))
    }

    /// Returns whether any child, or its group, is still there.
    fn signal_blindly(&self, signal: Option<Signal>) -> bool {
        let mut children = self.children.borrow_mut();
        children.retain(|&child| killpg(child, signal).or_else(|_| kill(child, signal)).is_ok());
        !children.is_empty()
    }

    fn all_but_sshd(&self) -> Vec<Entry> {
        let mut all = self.family.members();
        all.retain(|entry| entry.pid != Pid::this() && Some(entry.pid) != self.sshd.get());
        all
    }

    fn survey(&self) -> Survey {
        let mut machinery = self.machinery.borrow().clone();
        machinery.extend(crate::os::runner::running());
        Survey::new(self.all_but_sshd(), machinery, &self.logins.borrow(), self.spares_launchers)
    }
}

/// `typed` says that the terminal has signalled our own process group already.
fn send(signal: Signal, targets: &[&Entry], survey: &Survey, typed: bool) {
    let mut mixed = survey.groups_with_others_than(targets);
    mixed.insert(getpgrp());
    let mut signalled_groups = HashSet::new();
    for target in targets {
        if typed && target.group == getpgrp() {
            // It must not count twice.
        } else if mixed.contains(&target.group) {
            target.signal(signal);
        } else if signalled_groups.insert(target.group) {
            // This also reaches a child that is being forked. The group may have ended by now.
            let _ = killpg(target.group, signal);
        }
        // A stopped process would never act on it.
        if target.state == 'T' {
            target.signal(Signal::SIGCONT);
        }
    }
}

/// Orphans are init's children, so their end sends us no event.
async fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() >= limit {
            return false;
        }
        sleep((started.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)))
            .await;
    }
    true
}
