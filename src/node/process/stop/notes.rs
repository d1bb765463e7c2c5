//! What a stop remembers about each process from one survey to the next.

use std::collections::HashMap;
use std::ops::Index;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::kinds;
use super::relays::Relay;
use super::streams::Streams;
use super::survey::Survey;
use super::traps::Traps;
use super::witness::Witness;
use crate::os::init::tree::Entry;

/// A wait that lasts this long is not for a command that the handler has just run.
const LONG_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Note {
    pub origin: Origin,
    /// As they were at first sight.
    pub streams: Streams,
    /// A daemon or a mount, which a rank may use with no pipe to show it.
    pub is_service: bool,
    /// It would act on the signal, and not just die of it.
    pub catches: bool,
    /// It stays true, as a handler often takes itself off while it saves.
    had_handler: bool,
    /// It catches SIGINT and not SIGTERM, as every Python program does.
    is_only_interruptible: bool,
    /// For a shell that waits for a rank: whether it catches SIGINT only because it is waiting.
    lacks_trap: Option<bool>,
    /// When it got the signal, from us or from above.
    pub told_at: Option<Instant>,
    /// One that it has passed the signal on to, and when that was last seen.
    pub passed_to: Option<(Pid, Instant)>,
    /// When a process below it was last seen that may have been saving.
    saver_seen_at: Option<Instant>,
    pub reprieve: Option<Reprieve>,
    pub witness: Option<Witness>,
    pub was_refused_a_witness: bool,
    /// Since when it has done nothing but wait for a child from before the stop.
    pub idle_since: Option<Instant>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// It ran when the stop came.
    #[default]
    Early,
    /// A handler started it. It is waited for, and never signalled.
    Checkpoint,
    /// It was started by one that had not heard of the stop.
    Late,
}

/// A relay is not signalled before this time, which moves on while it is needed.
#[derive(Clone, Copy)]
pub struct Reprieve {
    pub relay: Relay,
    pub until: Instant,
}

impl Note {
    pub fn is_checkpoint(&self) -> bool {
        self.origin == Origin::Checkpoint
    }

    pub fn is_reprieved(&self) -> bool {
        self.reprieve.is_some_and(|reprieve| Instant::now() < reprieve.until)
    }

    /// It is a relay, or was one, and has not had the signal yet.
    pub fn is_passed_over(&self) -> bool {
        self.reprieve.is_some() && self.told_at.is_none()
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
    pub fn is_bare_shell(&self) -> bool {
        self.lacks_trap == Some(true)
    }

    /// Whether what it starts now may be the work of its handler.
    fn may_have_heard(&self, entry: &Entry) -> bool {
        self.told_at.is_some()
            || match &self.witness {
                Some(witness) => witness.has_let_it_through(),
                // It may have been passed the signal unseen. A script would rather start a rank.
                None => self.catches && self.origin == Origin::Early && !kinds::is_shell(entry),
            }
    }

    pub fn reprieve_as(&mut self, relay: Relay) {
        self.reprieve = Some(Reprieve { relay, until: Instant::now() + relay.patience() });
    }
}

/// One for each process of the latest survey.
#[derive(Default)]
pub struct Notes {
    by_process: HashMap<Pid, Note>,
    /// For each process group seen, whether a process with a handler has had the signal in it.
    groups: HashMap<Pid, bool>,
    traps: Traps,
}

impl Index<&Entry> for Notes {
    type Output = Note;

    fn index(&self, entry: &Entry) -> &Note {
        &self.by_process[&entry.pid]
    }
}

impl Notes {
    pub fn edit(&mut self, entry: &Entry) -> &mut Note {
        self.by_process.entry(entry.pid).or_default()
    }

    pub fn update(&mut self, survey: &Survey, signal: Signal, is_first: bool) {
        // One that is being re-parented can slip through a survey, and must not come back as new.
        let exists = |pid| survey.get(pid).is_some() || kill(pid, None) != Err(Errno::ESRCH);
        self.by_process.retain(|&pid, _| exists(pid));
        // Our own children share nothing with each other, and a rank may have thousands of files.
        let is_flat = survey.all().all(|entry| entry.parent == Pid::this());
        for entry in survey.all() {
            if !self.by_process.contains_key(&entry.pid) {
                let is_plain = is_flat || survey.is_loader(entry);
                let streams = if is_plain { Streams::default() } else { Streams::of(entry) };
                let origin = if is_first { Origin::Early } else { self.origin(entry, survey) };
                let is_service = is_first && (streams.serves_files || survey.is_daemon(entry));
                *self.edit(entry) = Note { origin, streams, is_service, ..Note::default() };
            }
            let note = self.edit(entry);
            // Between its fork and its exec, a new process has its parent's handlers.
            note.had_handler = note.had_handler && note.origin != Origin::Late
                || entry.handles(kinds::heard_as(entry, signal));
            // This is not remembered, as any program may block signals for a moment.
            note.catches =
                (note.had_handler || kinds::asks_for(entry, signal)) && !note.is_bare_shell();
            note.is_only_interruptible =
                signal == Signal::SIGINT && !kinds::catches(entry, Signal::SIGTERM);
            let may_be_saving = note.told_at.is_some() || note.witness.is_none() && !is_first;
            if may_be_saving && !note.is_passed_over() {
                self.note_saver(entry, survey);
            }
            self.groups.entry(entry.group).or_default();
        }
        for entry in survey.all() {
            let is_idle = self[entry].told_at.is_some()
                && kinds::is_waiting_for_a_child(entry)
                && !survey.children(entry).any(|child| self[child].is_checkpoint());
            let note = self.edit(entry);
            note.idle_since = is_idle.then(|| note.idle_since.unwrap_or_else(Instant::now));
            if let Some((saver, seen_at)) = &mut note.passed_to
                && survey.get(*saver).is_some()
            {
                *seen_at = Instant::now();
            }
        }
    }

    /// It has had the signal, or is about to.
    pub fn tell(&mut self, entry: &Entry, survey: &Survey) {
        self.edit(entry).told_at = Some(Instant::now());
        let catches = self[entry].catches;
        *self.groups.entry(entry.group).or_default() |= catches;
        self.note_saver(entry, survey);
    }

    fn note_saver(&mut self, entry: &Entry, survey: &Survey) {
        if self[entry].catches {
            for elder in survey.ancestors(entry) {
                self.edit(elder).saver_seen_at = Some(Instant::now());
            }
        }
    }

    /// For a stop by SIGINT: such shells count as having no handler.
    pub fn find_bare_shells(&mut self, survey: &Survey) {
        for shell in survey.workers() {
            let note = &self[shell];
            let is_rank = |job: &Entry| {
                kinds::catches(job, Signal::SIGINT) && kinds::is_in_foreground(job, shell)
            };
            if note.catches
                && note.is_only_interruptible
                && note.lacks_trap.is_none()
                && note.told_at.is_none()
                && kinds::is_shell(shell)
                && survey.children(shell).any(is_rank)
            {
                let may_trap = self.traps.may_trap_interrupt(shell);
                let note = self.edit(shell);
                (note.lacks_trap, note.catches) = (Some(!may_trap), may_trap);
            }
        }
    }

    /// Before another signal, which only those that are acting on the first can do without.
    pub fn forget_all_but_savers(&mut self) {
        for note in self.by_process.values_mut() {
            note.told_at = note.told_at.filter(|_| note.catches);
            note.had_handler &= note.told_at.is_some();
        }
    }

    /// For a process that has appeared since the stop came.
    fn origin(&self, entry: &Entry, survey: &Survey) -> Origin {
        let is_checkpoint = match survey.parent(entry) {
            Some(parent) if self[parent].is_checkpoint() => true,
            Some(parent) if survey.is_launcher(parent) || survey.is_spared(parent) => false,
            Some(parent) if self[parent].is_passed_over() => false,
            Some(parent) => {
                (self[parent].catches || parent.ignores(Signal::SIGTERM))
                    && self[parent].may_have_heard(parent)
            }
            // An orphan's group is all that is left of its parent.
            None => match self.groups.get(&entry.group) {
                Some(&has_heard) => has_heard,
                None => self.groups.values().any(|&has_heard| has_heard),
            },
        };
        match is_checkpoint && !kinds::is_data_loader(entry, None) {
            true => Origin::Checkpoint,
            false => Origin::Late,
        }
    }
}
