//! What a stop remembers about each process from one scan to the next.

use std::collections::HashMap;
use std::ops::Index;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::kinds;
use super::peers::Peers;
use super::scan::Scan;
use super::streams::Streams;
use super::tracer::Tracer;
use super::traps::Traps;
use crate::os::init::tree::Entry;

/// A process that waits this long is taken to be idle, and not in the middle of its handler.
const LONG_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct State {
    pub started: Started,
    /// As they were in the first scan that showed it.
    pub streams: Streams,
    /// A daemon or a mount, which a rank may use with no pipe to show it.
    pub is_service: bool,
    /// It would act on the signal, and not just die of it.
    pub catches: bool,
    /// This stays true, as a handler often uninstalls itself while it saves.
    had_handler: bool,
    /// It catches SIGINT and not SIGTERM, as every Python program does.
    is_only_interruptible: bool,
    /// Whether it is a shell that catches SIGINT only while it waits. `None` until that is checked.
    lacks_trap: Option<bool>,
    /// When it got the signal, from us or from above.
    pub signalled_at: Option<Instant>,
    /// A process that it has passed the signal on to, and when that process was last seen.
    pub passed_to: Option<(Pid, Instant)>,
    /// When a saver was last seen below it.
    saver_seen_at: Option<Instant>,
    pub delay: Option<Delay>,
    pub tracer: Option<Tracer>,
    pub is_untraceable: bool,
    /// Since when it has done nothing but wait for a child from before the stop.
    pub idle_since: Option<Instant>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Started {
    #[default]
    BeforeStop,
    /// It may be writing or uploading the checkpoint, so it is waited for and never signalled.
    ByHandler,
    /// During the stop, by a process that had not had the signal.
    Later,
}

/// A process that has to outlive a saver. Where several kinds apply, the last one counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Relay {
    /// It started the process, and may go on to other work when that ends.
    Caller,
    /// It reads a file or the like, and may never see an end.
    Follower,
    /// It reads a pipe on its stdin, and so ends by itself.
    Filter,
}

impl Relay {
    /// How long it has to end by itself once it is no longer needed.
    pub fn time_to_end(self) -> Duration {
        Duration::from_secs(if self == Self::Filter { 5 } else { 1 })
    }
}

/// A relay is not signalled before `until`, which moves on while a saver needs it.
#[derive(Clone, Copy)]
pub struct Delay {
    pub relay: Relay,
    pub until: Instant,
}

impl State {
    pub fn is_from_handler(&self) -> bool {
        self.started == Started::ByHandler
    }

    pub fn is_delayed(&self) -> bool {
        self.delay.is_some_and(|delay| Instant::now() < delay.until)
    }

    /// It is a relay, or was one, and has not had the signal yet.
    pub fn is_passed_over(&self) -> bool {
        self.delay.is_some() && self.signalled_at.is_none()
    }

    pub fn is_only_waiting(&self) -> bool {
        self.idle_since.is_some_and(|since| since.elapsed() >= LONG_WAIT)
    }

    pub fn has_outlasted_its_savers(&self) -> bool {
        self.saver_seen_at.is_some_and(|seen_at| seen_at.elapsed() >= LONG_WAIT)
    }

    pub fn has_own_handler(&self) -> bool {
        self.catches && !self.is_only_interruptible
    }

    /// After SIGINT it would run its next line, unless the rank died of that signal.
    pub fn is_shell_without_trap(&self) -> bool {
        self.lacks_trap == Some(true)
    }

    /// Whether what it starts now may be the work of its handler.
    fn may_have_signal(&self, entry: &Entry) -> bool {
        self.signalled_at.is_some()
            || match &self.tracer {
                Some(tracer) => tracer.has_delivered(),
                // It may have got the signal unseen. But a shell's new child is more likely a rank.
                None => {
                    self.catches && self.started == Started::BeforeStop && !kinds::is_shell(entry)
                }
            }
    }

    pub fn delay_as(&mut self, relay: Relay) {
        self.delay = Some(Delay { relay, until: Instant::now() + relay.time_to_end() });
    }
}

/// One for each process of the latest scan.
#[derive(Default)]
pub struct States {
    by_process: HashMap<Pid, State>,
    /// For each process group seen, whether a process with a handler has had the signal in it.
    groups: HashMap<Pid, bool>,
    traps: Traps,
}

impl Index<&Entry> for States {
    type Output = State;

    fn index(&self, entry: &Entry) -> &State {
        &self.by_process[&entry.pid]
    }
}

impl States {
    pub fn edit(&mut self, entry: &Entry) -> &mut State {
        self.by_process.entry(entry.pid).or_default()
    }

    pub fn update(&mut self, scan: &Scan, signal: Signal, is_first: bool) {
        // One that is being re-parented can slip through a scan, and must not come back as new.
        let exists = |pid| scan.get(pid).is_some() || kill(pid, None) != Err(Errno::ESRCH);
        self.by_process.retain(|&pid, _| exists(pid));
        // A rank may have thousands of files open, and our own children share no pipes.
        let is_flat = scan.all().all(|entry| entry.parent == Pid::this());
        let peers = Peers::default();
        for entry in scan.all() {
            if !self.by_process.contains_key(&entry.pid) {
                let is_plain = is_flat || scan.is_loader(entry);
                let streams =
                    if is_plain { Streams::default() } else { Streams::of(entry, &peers) };
                let started =
                    if is_first { Started::BeforeStop } else { self.started(entry, scan) };
                let is_service = is_first && (streams.serves_files || scan.is_daemon(entry));
                *self.edit(entry) = State { started, streams, is_service, ..State::default() };
            }
            let state = self.edit(entry);
            // Between its fork and its exec, a new process has its parent's handlers.
            state.had_handler = state.had_handler && state.started != Started::Later
                || entry.handles(kinds::effective_signal(entry, signal));
            // This is not remembered, as any program may block signals for a moment.
            state.catches = (state.had_handler || kinds::waits_for(entry, signal))
                && !state.is_shell_without_trap();
            state.is_only_interruptible =
                signal == Signal::SIGINT && !kinds::catches(entry, Signal::SIGTERM);
            let may_be_saving = state.signalled_at.is_some() || state.tracer.is_none() && !is_first;
            if may_be_saving && !state.is_passed_over() {
                self.mark_saver(entry, scan);
            }
            self.groups.entry(entry.group).or_default();
        }
        for entry in scan.all() {
            let is_idle = self[entry].signalled_at.is_some()
                && kinds::is_waiting_for_a_child(entry)
                && !scan.children(entry).any(|child| self[child].is_from_handler());
            let state = self.edit(entry);
            state.idle_since = is_idle.then(|| state.idle_since.unwrap_or_else(Instant::now));
            if let Some((saver, seen_at)) = &mut state.passed_to
                && scan.get(*saver).is_some()
            {
                *seen_at = Instant::now();
            }
        }
    }

    /// It has had the signal, or is about to.
    pub fn mark_signalled(&mut self, entry: &Entry, scan: &Scan) {
        self.edit(entry).signalled_at = Some(Instant::now());
        let catches = self[entry].catches;
        *self.groups.entry(entry.group).or_default() |= catches;
        self.mark_saver(entry, scan);
    }

    fn mark_saver(&mut self, entry: &Entry, scan: &Scan) {
        if self[entry].catches {
            for ancestor in scan.ancestors(entry) {
                self.edit(ancestor).saver_seen_at = Some(Instant::now());
            }
        }
    }

    /// bash catches SIGINT whenever it waits. Without a trap, it counts as having no handler.
    pub fn find_shells_without_trap(&mut self, scan: &Scan) {
        for shell in scan.workers() {
            let state = &self[shell];
            let is_rank = |job: &Entry| {
                kinds::catches(job, Signal::SIGINT) && kinds::is_in_foreground(job, shell)
            };
            if state.catches
                && state.is_only_interruptible
                && state.lacks_trap.is_none()
                && state.signalled_at.is_none()
                && kinds::is_shell(shell)
                && scan.children(shell).any(is_rank)
            {
                let may_trap = self.traps.may_trap_interrupt(shell);
                let state = self.edit(shell);
                (state.lacks_trap, state.catches) = (Some(!may_trap), may_trap);
            }
        }
    }

    /// Prepares for a second signal, which goes to all but those that are handling the first.
    pub fn forget_all_but_savers(&mut self) {
        for state in self.by_process.values_mut() {
            state.signalled_at = state.signalled_at.filter(|_| state.catches);
            state.had_handler &= state.signalled_at.is_some();
        }
    }

    /// Who started a process that has appeared during the stop.
    fn started(&self, entry: &Entry, scan: &Scan) -> Started {
        let is_from_handler = match scan.parent(entry) {
            Some(parent) if self[parent].is_from_handler() => true,
            Some(parent) if scan.is_launcher(parent) || scan.is_spared(parent) => false,
            Some(parent) if self[parent].is_passed_over() => false,
            Some(parent) => {
                (self[parent].catches || parent.ignores(Signal::SIGTERM))
                    && self[parent].may_have_signal(parent)
            }
            // An orphan's parent is unknown, so its process group decides.
            None => {
                let in_any_group = || self.groups.values().any(|&has_signal| has_signal);
                self.groups.get(&entry.group).copied().unwrap_or_else(in_any_group)
            }
        };
        match is_from_handler && !kinds::is_data_loader(entry, None) {
            true => Started::ByHandler,
            false => Started::Later,
        }
    }
}
