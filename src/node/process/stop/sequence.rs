//! One stop, turn by turn: whose turn it is to get the signal.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgrp};

use super::holds::{self, Hold};
use super::kinds;
use super::notes::{Notes, Origin, Reprieve};
use super::relays::{self, Relay, Writer};
use super::spill::Spill;
use super::survey::Survey;
use super::witness::{Duty, Witness};
use crate::os::init::tree::Entry;

pub struct Sequence {
    signal: Signal,
    /// How long a process has to pass the signal on.
    hold: Duration,
    notes: Notes,
    is_first_turn: bool,
    /// The relays of spared launchers, which are not waited for either.
    staying: HashSet<Pid>,
    spill: Spill,
}

impl Sequence {
    pub fn new(signal: Signal, grace: Option<Duration>) -> Self {
        let (notes, staying, spill) = Default::default();
        Self { signal, hold: holds::length(grace), notes, is_first_turn: true, staying, spill }
    }

    /// The stop that follows an only turn. Whoever is acting on that signal gets no other.
    pub fn go_on_with(mut self, signal: Signal, grace: Option<Duration>) -> Self {
        self.notes.forget_all_but_savers();
        Self { signal, hold: holds::length(grace), ..self }
    }

    /// For another signal, with the same pipes kept open.
    pub fn start_over(self, signal: Signal) -> Self {
        Self { spill: self.spill, ..Self::new(signal, None) }
    }

    /// Those that get the signal now. `typed` says that our own process group has had it.
    pub fn next_turn<'a>(&mut self, survey: &'a Survey, typed: bool) -> Vec<&'a Entry> {
        self.notes.update(survey, self.signal, self.is_first_turn);
        self.notes.find_bare_shells(survey);
        self.reprieve_relays(survey);
        self.shield_launchers(survey);
        match std::mem::take(&mut self.is_first_turn) {
            true => self.spill.guard_savers(survey, &self.notes),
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
            self.notes.tell(entry, survey);
        }
        due
    }

    /// Those that get a signal that is passed on as it comes, with no later turn. As under any
    /// init, a process with a handler answers for those below it.
    pub fn only_turn<'a>(&mut self, survey: &'a Survey, typed: bool) -> Vec<&'a Entry> {
        self.notes.update(survey, self.signal, true);
        self.reprieve_relays(survey);
        self.spill.guard_savers(survey, &self.notes);
        self.is_first_turn = false;
        let holds = holds::find(survey, &self.notes);
        let is_due = |entry: &&Entry| {
            typed && entry.group == getpgrp()
                || !self.notes[entry].is_reprieved() && !holds.contains_key(&entry.pid)
        };
        let due: Vec<_> = survey.workers().filter(is_due).collect();
        for entry in due.iter().filter(|entry| !entry.ignores(self.signal)) {
            self.notes.tell(entry, survey);
        }
        due
    }

    /// Looks after the pipes that an only turn has kept open, and returns whether any are left.
    pub fn tend_pipes(&mut self, survey: &Survey) -> bool {
        self.notes.update(survey, self.signal, false);
        self.spill.take_over(survey, &self.notes);
        !self.spill.is_empty()
    }

    /// Whether the signal alone would not stop it.
    pub fn needs_sigterm(&self, entry: &Entry) -> bool {
        // A shell starts its background jobs deaf to the terminal's signals.
        kinds::heard_as(entry, self.signal) != self.signal || self.notes[entry].is_bare_shell()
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
        let writers =
            survey.workers().map(|entry| Writer { entry, lasts: self.lasts(entry, survey) });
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
    fn lasts(&self, entry: &Entry, survey: &Survey) -> bool {
        let note = &self.notes[entry];
        let is_deaf = || entry.ignores(Signal::SIGTERM) && !kinds::is_resource_tracker(entry);
        match note.origin {
            Origin::Early => (note.catches || is_deaf()) && !note.is_passed_over(),
            Origin::Checkpoint => true,
            // Until its exec it shows its parent's handlers, which would keep a looping relay for good.
            Origin::Late => {
                note.has_own_handler()
                    && !note.is_passed_over()
                    && survey.parent(entry).is_none_or(|it| it.arguments() != entry.arguments())
                    && !kinds::is_shell(entry)
            }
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
                && !self.watch(launcher, Duty::Shield)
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
        let has_senders = survey.ancestors(entry).any(|elder| survey.is_launcher(elder))
            || holds::is_below_a_handler(entry, survey, &self.notes);
        // A tracer is not told of a signal that is taken with `sigwait`.
        if has_senders && entry.handles(kinds::heard_as(entry, self.signal)) {
            self.watch(entry, Duty::Once);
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
    fn watch(&mut self, entry: &Entry, duty: Duty) -> bool {
        let note = self.notes.edit(entry);
        if note.witness.is_none() && !note.was_refused_a_witness {
            let signal = kinds::heard_as(entry, self.signal);
            note.witness = Witness::attach(entry.pid, signal, duty);
            note.was_refused_a_witness = note.witness.is_none();
        }
        note.witness.is_some()
    }

    fn is_due(&self, entry: &Entry, hold: Option<&Hold>, survey: &Survey) -> bool {
        let note = &self.notes[entry];
        if !survey.is_spared(entry) {
            return !note.is_reprieved()
                && hold.is_none_or(|hold| hold.is_over(entry, self.hold, survey, &self.notes));
        }
        // A launcher with no ranks may wait for good, and with it a wrapper that we wait for.
        survey.is_launcher(entry)
            && note.reprieve.is_some_and(|reprieve| reprieve.until.elapsed() >= self.hold)
            && survey.children(entry).all(kinds::is_resource_tracker)
            && survey.ancestors(entry).any(|elder| self.notes[elder].told_at.is_some())
    }
}
