//! Signals the job's processes, each once, and waits until none is left.
//!
//! Launchers such as mpirun and torchrun answer a signal by killing their ranks after a time of
//! their own choosing. So they are passed over, their ranks are signalled directly, and they are
//! killed at the very end.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp};
use tokio::time::sleep;

use crate::init::tree::{self, Entry, Family};

/// Programs that start ranks or carry their output, by kernel name or Python module.
#[rustfmt::skip]
const RELAYS: &[&str] = &[
    "mpirun", "mpirun.openmpi", "mpirun.mpich", "mpiexec", "mpiexec.openmpi", "mpiexec.mpich",
    "mpiexec.hydra", "orterun", "orted", "prte", "prterun", "prted", "hydra_pmi_proxy",
    "hydra_bstrap_pr", "ssh", "sshd", "sshd-auth", "sshd-session", "pdsh", super::shell::AGENT,
    "torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed",
    "deepspeed.launcher.launch", "horovodrun", "paddle.distributed.launch",
];

/// A command's leftovers, such as a `tee`, get this long to finish before they are signalled.
const LEFTOVER_PATIENCE: Duration = Duration::from_millis(250);
/// A user's launcher gets this long to pass on its ranks' last lines.
const RELAY_PATIENCE: Duration = Duration::from_millis(300);
/// A process stuck in the kernel outlasts SIGKILL.
const KILL_DEADLINE: Duration = Duration::from_secs(5);

pub struct Tree {
    family: Family,
    spares_relays: bool,
    /// Our own children, for a system whose `/proc` shows nothing.
    children: RefCell<Vec<Pid>>,
    /// Passed over with all their descendants: our mpirun and its daemons.
    machinery: RefCell<HashSet<Pid>>,
    /// Shells that run a remote command; one is passed over while a relay runs below it.
    logins: RefCell<HashSet<Pid>>,
    /// It outlives an attempt.
    pub sshd: Cell<Option<Pid>>,
    killed_at: Cell<Option<Instant>>,
}

pub struct Halt {
    pub signal: Signal,
    /// The commands have ended by themselves, so whatever is left may be about to.
    pub only_leftovers: bool,
    /// The terminal has already signalled our own process group.
    pub typed: bool,
}

impl Tree {
    pub fn new(family: Family, spares_relays: bool) -> Self {
        Self {
            family,
            spares_relays,
            children: RefCell::default(),
            machinery: RefCell::default(),
            logins: RefCell::default(),
            sshd: Cell::new(None),
            killed_at: Cell::new(None),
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
        self.survey().0
    }

    pub fn forward(&self, signal: Signal, typed: bool) {
        self.signal(signal, typed, false);
    }

    /// Returns the processes that got it.
    fn signal(&self, signal: Signal, typed: bool, stopping: bool) -> HashSet<Pid> {
        if !tree::is_visible() {
            self.signal_blindly(Some(signal));
        }
        let (workers, spared) = self.survey();
        // Signalling a group also reaches a child that is being forked at this moment.
        let mixed: HashSet<Pid> =
            spared.iter().map(|entry| entry.group).chain([getpgrp()]).collect();
        let mut signalled_groups = HashSet::new();
        for worker in &workers {
            if typed && worker.group == getpgrp() {
                // The terminal has signalled it already.
            } else if mixed.contains(&worker.group) {
                worker.signal(signal);
            } else if signalled_groups.insert(worker.group) {
                // The group may have ended since the survey.
                let _ = killpg(worker.group, signal);
            }
            // A shell starts its background jobs deaf to the terminal's signals.
            if signal != Signal::SIGTERM && worker.ignores(signal) && stopping {
                worker.signal(Signal::SIGTERM);
            }
            // A stopped process would never act on it.
            if worker.state == 'T' {
                worker.signal(Signal::SIGCONT);
            }
        }
        workers.iter().map(|worker| worker.pid).collect()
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
        let mut signalled = self.signal(halt.signal, halt.typed, true);
        let drained = || {
            if let Some(killed_at) = self.killed_at.get() {
                self.signal(Signal::SIGKILL, false, true);
                return self.is_drained() || killed_at.elapsed() > KILL_DEADLINE;
            }
            // A launcher that was passed over may start further ranks, and a rank may leave loaders.
            let (workers, spared) = self.survey();
            let is_rank = |worker: &&Entry| {
                is_data_loader(worker, None)
                    || spared.iter().any(|relay| relay.pid == worker.parent)
            };
            let late = workers.iter().filter(is_rank).filter(|worker| signalled.insert(worker.pid));
            late.for_each(|worker| worker.signal(halt.signal));
            workers.is_empty() && self.is_drained()
        };
        wait_until(Duration::MAX, drained).await;
    }

    /// Makes a `halt` in progress use SIGKILL.
    pub fn kill(&self) {
        self.killed_at.set(self.killed_at.get().or(Some(Instant::now())));
    }

    pub async fn let_relays_finish(&self) {
        wait_until(RELAY_PATIENCE, || self.all_but_sshd().is_empty()).await;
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
    }

    /// For when init is dead, and its other descendants can no longer be found.
    pub fn abandon(&self) {
        tree::descendants(Pid::this()).iter().for_each(|entry| entry.signal(Signal::SIGKILL));
        self.signal_blindly(Some(Signal::SIGKILL));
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

    /// The workers, and the processes that are passed over.
    fn survey(&self) -> (Vec<Entry>, Vec<Entry>) {
        let all = self.all_but_sshd();
        let mut machinery = self.machinery.borrow().clone();
        machinery.extend(crate::monitor::sampler());
        let mut relays = HashSet::new();
        for entry in &all {
            if machinery.contains(&entry.parent) {
                machinery.insert(entry.pid);
            } else if all
                .iter()
                .any(|rank| rank.pid == entry.parent && is_data_loader(entry, Some(rank)))
            {
                relays.insert(entry.pid);
            } else if self.spares_relays && is_relay(entry) {
                relays.insert(entry.pid);
                relays.extend(self.logins.borrow().get(&entry.parent).filter(|&&login| {
                    all.iter().any(|shell| shell.pid == login && shell.name.ends_with("sh"))
                }));
            }
        }
        all.into_iter()
            .partition(|entry| !machinery.contains(&entry.pid) && !relays.contains(&entry.pid))
    }
}

/// PyTorch raises an exception in a rank whose loader process dies, which would end its checkpoint.
fn is_data_loader(entry: &Entry, parent: Option<&Entry>) -> bool {
    // Before version 2.4 a loader has no name of its own, but it adds these handlers to its parent's.
    let guards = |process: &Entry| {
        [Signal::SIGBUS, Signal::SIGSEGV, Signal::SIGFPE, Signal::SIGTERM]
            .iter()
            .all(|&signal| process.handles(signal))
    };
    entry.name == "pt_data_worker"
        || parent.is_some_and(|parent| {
            guards(entry) && !guards(parent) && entry.arguments() == parent.arguments()
        })
}

fn is_relay(entry: &Entry) -> bool {
    if RELAYS.contains(&entry.name.as_str()) {
        return true;
    }
    // torchrun renames itself `pt_elastic`, and a module's kernel name is the interpreter's.
    let arguments = entry.arguments();
    let mut words = arguments.iter().filter(|word| !word.starts_with('-'));
    let mut next_name = || Path::new(words.next()?).file_name()?.to_str();
    next_name().is_some_and(|program| program.starts_with("python"))
        && next_name().is_some_and(|script| RELAYS.contains(&script))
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
