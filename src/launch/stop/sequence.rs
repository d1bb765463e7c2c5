//! One stop, turn by turn: whose turn it is to get the signal.

use std::collections::HashSet;
use std::time::Instant;

use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgrp};

use super::holds::{self, HOLD, Hold};
use super::kinds;
use super::notes::{Notes, Origin, Reprieve};
use super::relays::{self, Relay, Writer};
use super::spill::Spill;
use super::survey::Survey;
use super::witness::{Duty, Witness};
use crate::init::tree::Entry;

pub struct Sequence {
    signal: Signal,
    notes: Notes,
    is_first_turn: bool,
    /// The relays of spared launchers, which are not waited for either.
    staying: HashSet<Pid>,
    spill: Spill,
}

impl Sequence {
    pub fn new(signal: Signal) -> Self {
        let (notes, staying, spill) = Default::default();
        Self { signal, notes, is_first_turn: true, staying, spill }
    }

    /// Those that get the signal now. `typed` says that our own process group has had it.
    pub fn next_turn<'a>(&mut self, survey: &'a Survey, typed: bool) -> Vec<&'a Entry> {
        self.notes.update(survey, self.signal, self.is_first_turn);
        self.reprieve_relays(survey);
        self.shield_launchers(survey);
        match std::mem::take(&mut self.is_first_turn) {
            true => self.spill = Spill::new(survey, &self.notes),
            false => self.spill.take_over(survey, &self.notes),
        }
        let holds = holds::find(survey, &self.notes);
        let mut due = Vec::new();
        for entry in survey.all().filter(|entry| !survey.is_loader(entry)) {
            if self.notes[entry].told_at.is_some() || self.notes[entry].is_checkpoint() {
                continue;
            }
            let hold = holds.get(&entry.pid);
            if typed && entry.group == getpgrp() {
                due.push(entry);
            } else if self.hears_from_above(entry, hold, survey) {
                if let Some(Hold { holder, .. }) = hold {
                    self.notes.edit(holder).passed_to = Some((entry.pid, Instant::now()));
                }
            } else if self.is_due(entry, hold, survey) {
                let is_ours = self.notes[entry].witness.as_ref().is_none_or(Witness::claim);
                due.extend(is_ours.then_some(entry));
            } else {
                continue;
            }
            self.notes.edit(entry).told_at = Some(Instant::now());
        }
        due
    }

    /// Those that get a signal that is passed on as it comes, with no later turn.
    pub fn only_turn(mut self, survey: &Survey) -> Vec<&Entry> {
        self.notes.update(survey, self.signal, true);
        self.reprieve_relays(survey);
        let holds = holds::find(survey, &self.notes);
        // SIGTERM comes here only when it is repeated, and the stop sees to those that are held.
        let is_held = |entry: &Entry| {
            holds.get(&entry.pid).is_some_and(|hold| {
                self.signal == Signal::SIGTERM || hold.is_needed_helper(entry, survey, &self.notes)
            })
        };
        let is_due = |entry: &&Entry| !self.notes[entry].is_reprieved() && !is_held(entry);
        survey.workers().filter(is_due).collect()
    }

    pub fn is_over(&self, survey: &Survey) -> bool {
        survey.workers().all(|worker| self.staying.contains(&worker.pid))
    }

    fn reprieve_relays(&mut self, survey: &Survey) {
        let spared = survey.all().filter(|entry| survey.is_spared(entry));
        let spared = spared.map(|entry| Writer { entry, lasts: true });
        let staying = relays::find(spared.collect(), survey, &self.notes);
        self.staying = staying.keys().copied().collect();
        // One that the signal ends at once counts only once, for the sake of its last lines.
        let writers = survey.workers().map(|entry| Writer { entry, lasts: self.lasts(entry) });
        let writers = writers.filter(|writer| writer.lasts || self.is_first_turn);
        let writers: Vec<_> = writers.collect();
        let savers: Vec<_> = writers.iter().filter(|it| it.lasts).map(|it| it.entry).collect();
        let mut found = relays::find(writers, survey, &self.notes);
        for service in relays::services(&savers, survey, &self.notes) {
            found.entry(service.pid).or_insert(Relay::Follower);
        }
        found.extend(staying);
        for entry in survey.all() {
            let is_new_launcher = survey.is_launcher(entry) && self.notes[entry].reprieve.is_none();
            let inherited = self.inherited_reprieve(entry, survey);
            let note = self.notes.edit(entry);
            match found.get(&entry.pid) {
                Some(&relay) => note.reprieve_as(relay),
                None if is_new_launcher => note.reprieve_as(Relay::Runner),
                None => note.reprieve = inherited.or(note.reprieve),
            }
        }
    }

    /// Whether it may be saving after the signal.
    fn lasts(&self, entry: &Entry) -> bool {
        let note = &self.notes[entry];
        let is_deaf = || entry.ignores(Signal::SIGTERM) && !kinds::is_resource_tracker(entry);
        match note.origin {
            Origin::Early => (note.catches || is_deaf()) && !note.is_passed_over(),
            Origin::Checkpoint => true,
            Origin::Late => false,
        }
    }

    /// What a relay runs is part of it, as is `date` in a `while read` loop.
    fn inherited_reprieve(&self, entry: &Entry, survey: &Survey) -> Option<Reprieve> {
        let parent = survey.parent(entry).filter(|parent| !survey.is_launcher(parent))?;
        let (above, note) = (&self.notes[parent], &self.notes[entry]);
        let reprieve = above.reprieve.filter(|_| above.is_passed_over())?;
        let is_tool = reprieve.relay != Relay::Runner && !note.catches;
        (is_tool || note.origin == Origin::Late).then_some(reprieve)
    }

    /// A wrapper such as `timeout` would pass the signal on to a launcher, which must not get it.
    /// Where that cannot be prevented, the wrapper is passed over too.
    fn shield_launchers(&mut self, survey: &Survey) {
        for launcher in survey.all().filter(|entry| survey.is_launcher(entry)) {
            if holds::is_below_a_handler(launcher, survey, &self.notes)
                && !self.watch(launcher, survey, Duty::Shield)
            {
                for sender in holds::senders(launcher, survey, &self.notes) {
                    self.notes.edit(sender).reprieve_as(Relay::Runner);
                    self.staying.extend(survey.is_spared(launcher).then_some(sender.pid));
                }
            }
        }
    }

    /// Whether a process above it has passed the signal on, or is known to.
    fn hears_from_above(&mut self, entry: &Entry, hold: Option<&Hold>, survey: &Survey) -> bool {
        if !self.notes[entry].catches || survey.is_spared(entry) || survey.is_launcher(entry) {
            return false;
        }
        // A launcher signals the other ranks when one has ended with an error.
        if survey.ancestors(entry).any(|elder| survey.is_launcher(elder))
            || holds::is_below_a_handler(entry, survey, &self.notes)
        {
            self.watch(entry, survey, Duty::Once);
        }
        match &self.notes[entry].witness {
            Some(witness) => witness.has_let_it_through(),
            None => hold.is_some_and(|&Hold { holder, .. }| {
                self.signal == Signal::SIGTERM
                    && self.notes[holder].told_at.is_some()
                    && kinds::is_lightning_rank(entry, holder)
            }),
        }
    }

    /// Returns whether it has a witness.
    fn watch(&mut self, entry: &Entry, survey: &Survey, duty: Duty) -> bool {
        let note = self.notes.edit(entry);
        if note.witness.is_none() && !note.was_refused_a_witness {
            let above = survey.ancestors(entry).map(|elder| elder.pid).collect();
            let signal = kinds::heard_as(entry, self.signal);
            note.witness = Witness::attach(entry.pid, signal, above, duty);
            note.was_refused_a_witness = note.witness.is_none();
        }
        note.witness.is_some()
    }

    fn is_due(&self, entry: &Entry, hold: Option<&Hold>, survey: &Survey) -> bool {
        let note = &self.notes[entry];
        if !survey.is_spared(entry) {
            return !note.is_reprieved()
                && hold.is_none_or(|hold| hold.is_over(entry, survey, &self.notes));
        }
        // A launcher with no ranks may wait for good, and with it a wrapper that we wait for.
        survey.is_launcher(entry)
            && note.reprieve.is_some_and(|reprieve| reprieve.until.elapsed() >= HOLD)
            && survey.children(entry).all(kinds::is_resource_tracker)
            && survey.ancestors(entry).any(|elder| self.notes[elder].told_at.is_some())
    }
}
