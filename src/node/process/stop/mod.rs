//! Stops the job's processes so that each gets the signal once, and the ranks can still save.
//!
//! A *saver* is a process that catches the signal, and so may be writing a checkpoint. A stop
//! repeats these steps (`Sequence::next_round`) until no process is left:
//!
//! 1. List the processes (`scan`, `kinds`), and update what is known of each (`state`).
//! 2. Delay the signal for what a saver needs (`relays`): the readers of its output, its launcher,
//!    and services. Keep its pipes open in case their reader goes all the same (`pipes`).
//! 3. Below a process with a handler, give that process time to pass the signal on (`handlers`).
//!    See whether it does, and drop a second signal (`tracer`).
//! 4. Signal the rest, except for what a handler has started since, which is only waited for.
//!
//! So ranks come first, then their helpers, then the relays. `Tree::kill` ends the wait with
//! SIGKILL. Launchers that serve other nodes stay until `Tree::let_relays_finish`.

mod handlers;
mod kinds;
mod peers;
mod pipes;
mod relays;
mod scan;
mod sequence;
mod starts;
mod state;
mod streams;
mod tracer;
mod traps;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp};
use tokio::time::sleep;

use self::scan::Scan;
use self::sequence::Sequence;
use self::starts::Starts;
use crate::os::init::tree::{self, Entry, Family};

/// A command's leftovers, such as a `tee`, get this long to finish before they are signalled.
const LEFTOVER_WAIT: Duration = Duration::from_millis(250);
/// A user's launcher gets this long to pass on its ranks' last lines.
const LAUNCHER_WAIT: Duration = Duration::from_millis(300);
/// Once the launcher is gone, a pipe behind it gets this long to empty.
const PIPE_WAIT: Duration = Duration::from_secs(2);
/// After a forwarded signal, how often to look for pipes whose reader has gone.
const PIPE_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A process stuck in the kernel outlasts SIGKILL.
const KILL_DEADLINE: Duration = Duration::from_secs(5);

/// The job's processes on this node.
pub struct Tree {
    pub family: Family,
    pub starts: Starts,
    /// Launchers may serve ranks on other nodes, so they stay until the whole job has ended.
    spares_launchers: bool,
    /// Our own children, for a system whose `/proc` shows nothing.
    children: RefCell<Vec<Pid>>,
    /// trainit's own mpirun and daemons, which a stop leaves out with all their descendants.
    internal: RefCell<HashSet<Pid>>,
    /// Shells that run a remote command. One is spared while a launcher runs below it.
    logins: RefCell<HashSet<Pid>>,
    /// Processes that wait to be the next attempt's ranks. Neither they nor their children count.
    apart: RefCell<HashSet<Pid>>,
    /// sshd's listener, which outlives an attempt.
    pub sshd: Cell<Option<Pid>>,
    killed_at: Cell<Option<Instant>>,
    /// The sequence of the latest `forward`, and its time.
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
            starts: Starts::default(),
            spares_launchers,
            children: RefCell::default(),
            internal: RefCell::default(),
            logins: RefCell::default(),
            apart: RefCell::default(),
            sshd: Cell::new(None),
            killed_at: Cell::new(None),
            forwarded: RefCell::default(),
        }
    }

    pub fn adopt(&self, child: Pid) {
        self.children.borrow_mut().push(child);
    }

    pub fn mark_internal(&self, root: Pid) {
        self.internal.borrow_mut().insert(root);
    }

    pub fn set_apart(&self, root: Pid, is_apart: bool) {
        let mut apart = self.apart.borrow_mut();
        _ = if is_apart { apart.insert(root) } else { apart.remove(&root) };
    }

    pub fn mark_login(&self, shell: Pid) {
        self.logins.borrow_mut().insert(shell);
    }

    /// The processes that do the job's work.
    pub fn workers(&self) -> Vec<Entry> {
        self.scan().workers().cloned().collect()
    }

    /// Passes on a signal that the command may outlive, so it has one round and no wait.
    pub fn forward(self: &Rc<Self>, signal: Signal, typed: bool) {
        self.signal_without_proc(Some(signal));
        let scan = self.scan();
        let mut sequence = match self.forwarded.take() {
            Some((earlier, _)) => earlier.start_over(signal),
            None => Sequence::new(signal, None),
        };
        send(signal, &sequence.single_round(&scan, typed), &scan, typed);
        let (tree, sent_at) = (self.clone(), Instant::now());
        self.forwarded.replace(Some((sequence, sent_at)));
        tokio::task::spawn_local(async move {
            while tree.check_pipes(sent_at) {
                sleep(PIPE_CHECK_INTERVAL).await;
            }
        });
    }

    /// False once no spare pipe is left, or a later signal has taken them over.
    fn check_pipes(&self, sent_at: Instant) -> bool {
        match &mut *self.forwarded.borrow_mut() {
            Some((sequence, at)) if *at == sent_at => sequence.check_pipes(&self.scan()),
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
        self.starts.settle().await;
        if halt.only_leftovers && wait_until(LEFTOVER_WAIT, || self.is_drained()).await {
            return;
        }
        self.signal_without_proc(Some(halt.signal));
        // If the command has just ended after a forwarded signal, that signal began this stop.
        let was_stop = |(_, at): &mut (_, Instant)| {
            halt.only_leftovers && at.elapsed() < handlers::PASS_ON_TIME
        };
        let mut sequence = match self.forwarded.borrow_mut().take_if(was_stop) {
            Some((begun, _)) => begun.continue_with(halt.signal, halt.grace),
            None => Sequence::new(halt.signal, halt.grace),
        };
        let mut typed = halt.typed;
        let mut run_round = || {
            let scan = self.scan();
            let due = sequence.next_round(&scan, typed);
            send(halt.signal, &due, &scan, std::mem::take(&mut typed));
            let ignoring = due.iter().filter(|entry| sequence.needs_sigterm(entry));
            ignoring.for_each(|entry| entry.signal(Signal::SIGTERM));
            sequence.is_over(&scan)
        };
        let drained = || {
            if let Some(killed_at) = self.killed_at.get() {
                self.signal_without_proc(Some(Signal::SIGKILL));
                let scan = self.scan();
                send(Signal::SIGKILL, &scan.workers().collect::<Vec<_>>(), &scan, false);
                return self.is_drained() || killed_at.elapsed() > KILL_DEADLINE;
            }
            // A process that is being re-parented can slip between two reads, so look twice.
            run_round() && run_round() && !self.signal_without_proc(None)
        };
        wait_until(Duration::MAX, drained).await;
    }

    /// For each rank or command, whether it would act on the signal and not just die of it.
    pub fn handlers(&self, signal: Signal) -> Vec<bool> {
        let scan = self.scan();
        let is_wrapper = |entry: &Entry| {
            let has_children = || scan.children(entry).next().is_some();
            scan.is_launcher(entry)
                || (kinds::is_shell(entry) && !kinds::catches(entry, signal) && has_children())
        };
        let is_rank = |entry: &&Entry| {
            !is_wrapper(entry)
                && scan.ancestors(entry).all(|it| is_wrapper(it) || scan.is_spared(it))
        };
        scan.workers().filter(is_rank).map(|rank| kinds::catches(rank, signal)).collect()
    }

    /// Whether this attempt's grace period has run out.
    pub fn has_killed(&self) -> bool {
        self.killed_at.get().is_some()
    }

    /// Makes a `halt` in progress use SIGKILL.
    pub fn kill(&self) {
        self.killed_at.set(self.killed_at.get().or(Some(Instant::now())));
    }

    /// Ends the spared launchers, after a moment for the last lines that they carry.
    pub async fn let_relays_finish(&self) {
        let is_empty = || self.all_but_sshd().is_empty();
        if !wait_until(LAUNCHER_WAIT, is_empty).await {
            let scan = self.scan();
            let spared = scan.all().filter(|entry| scan.is_spared(entry));
            spared.for_each(|launcher| launcher.signal(Signal::SIGKILL));
            wait_until(PIPE_WAIT, is_empty).await;
        }
    }

    /// Kills everything but sshd's listener and what is set apart, and forgets the attempt.
    pub fn clear(&self) {
        self.starts.abandon();
        self.all_but_sshd().iter().for_each(|entry| entry.signal(Signal::SIGKILL));
        self.signal_without_proc(Some(Signal::SIGKILL));
        self.children.take();
        self.internal.borrow_mut().retain(|&root| Some(root) == self.sshd.get());
        self.logins.take();
        self.killed_at.take();
        self.forwarded.take();
    }

    /// For when init is dead, and its other descendants can no longer be found.
    pub fn abandon(&self) {
        self.starts.abandon();
        tree::descendants(Pid::this()).iter().for_each(|entry| entry.signal(Signal::SIGKILL));
        self.signal_children(Some(Signal::SIGKILL));
    }

    fn is_drained(&self) -> bool {
        // A process that is being re-parented can slip between two reads, so look twice.
        self.workers().is_empty() && self.workers().is_empty() && !self.signal_without_proc(None)
    }

    /// Where `/proc` shows no processes, our children stand in for them.
    fn signal_without_proc(&self, signal: Option<Signal>) -> bool {
        !tree::is_visible() && self.signal_children(signal)
    }

    /// Returns whether any child, or its group, is still there.
    fn signal_children(&self, signal: Option<Signal>) -> bool {
        let mut children = self.children.borrow_mut();
        children.retain(|&child| killpg(child, signal).or_else(|_| kill(child, signal)).is_ok());
        !children.is_empty()
    }

    fn all_but_sshd(&self) -> Vec<Entry> {
        let (mut all, mut apart) = (self.family.members(), self.apart.borrow().clone());
        all.retain(|entry| {
            apart.extend(apart.contains(&entry.parent).then_some(entry.pid));
            entry.pid != Pid::this()
                && Some(entry.pid) != self.sshd.get()
                && !apart.contains(&entry.pid)
        });
        all
    }

    fn scan(&self) -> Scan {
        let mut internal = self.internal.borrow().clone();
        internal.extend(crate::os::runner::running());
        Scan::new(self.all_but_sshd(), internal, &self.logins.borrow(), self.spares_launchers)
    }
}

/// Signals whole process groups where that reaches only `targets`. `typed` is as in `Halt`.
fn send(signal: Signal, targets: &[&Entry], scan: &Scan, typed: bool) {
    let mut mixed = scan.groups_with_others_than(targets);
    mixed.insert(getpgrp());
    let mut signalled_groups = HashSet::new();
    for target in targets {
        if typed && target.group == getpgrp() {
            // It has the signal already.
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

/// This polls, as orphans are init's children and their end sends us no event.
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
