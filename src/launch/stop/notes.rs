//! What a stop remembers about each process from one survey to the next.

use std::collections::HashMap;
use std::ops::Index;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::kinds;
use super::relays::Relay;
use super::streams::Streams;
use super::survey::Survey;
use super::witness::Witness;
use crate::init::tree::Entry;

/// A wait that lasts this long is not for a command that the handler has just run.
const LONG_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Note {
    pub origin: Origin,
    /// As they were at first sight.
    pub streams: Streams,
    /// A daemon or a mount, which a rank may use with no pipe to show it.
    pub is_service: bool,
    /// It stays true, as a handler often takes itself off while it saves.
    pub catches: bool,
    /// When it got the signal, from us or from above.
    pub told_at: Option<Instant>,
    /// One that it has passed the signal on to, and when that was last seen.
    pub passed_to: Option<(Pid, Instant)>,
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

    pub fn reprieve_as(&mut self, relay: Relay) {
        self.reprieve = Some(Reprieve { relay, until: Instant::now() + relay.patience() });
    }
}

/// One for each process of the latest survey.
#[derive(Default)]
pub struct Notes {
    by_process: HashMap<Pid, Note>,
    /// For each process group seen, whether it has had a process with a handler.
    groups: HashMap<Pid, bool>,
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
        self.by_process.retain(|&pid, _| survey.get(pid).is_some());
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
            // Between its fork and its exec, a new process has its parent's handlers.
            let was_catching = self[entry].catches && self[entry].origin != Origin::Late;
            let catches = was_catching || kinds::catches(entry, signal);
            self.edit(entry).catches = catches;
            *self.groups.entry(entry.group).or_default() |= catches;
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

    /// For a process that has appeared since the stop came.
    fn origin(&self, entry: &Entry, survey: &Survey) -> Origin {
        let is_checkpoint = match survey.parent(entry) {
            Some(parent) if self[parent].is_checkpoint() => true,
            Some(parent) if survey.is_launcher(parent) || survey.is_spared(parent) => false,
            Some(parent) if self[parent].is_passed_over() => false,
            Some(parent) => self[parent].catches || parent.ignores(Signal::SIGTERM),
            // An orphan's group is all that is left of its parent.
            None => self.groups.get(&entry.group) != Some(&false),
        };
        match is_checkpoint && !kinds::is_data_loader(entry, None) {
            true => Origin::Checkpoint,
            false => Origin::Late,
        }
    }
}
