//! Decides, round by round, which processes get the signal.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpgrp};

use super::handlers::{self, Handler};
use super::kinds;
use super::pipes::SparePipes;
use super::relays::{self, Writer};
use super::scan::Scan;
use super::state::{Delay, Relay, Started, States};
use super::tracer::{Policy, Tracer};
use crate::os::init::tree::Entry;

pub struct Sequence {
    signal: Signal,
    pass_on_time: Duration,
    states: States,
    has_begun: bool,
    /// The relays of spared launchers, which are not waited for either.
    staying: HashSet<Pid>,
    pipes: SparePipes,
}

impl Sequence {
    pub fn new(signal: Signal, grace: Option<Duration>) -> Self {
        let (states, staying, pipes) = Default::default();
        let pass_on_time = handlers::pass_on_time(grace);
        Self { signal, pass_on_time, states, has_begun: false, staying, pipes }
    }

    /// Turns a forwarded signal into a stop. Whoever is handling the first signal gets no second.
    pub fn continue_with(mut self, signal: Signal, grace: Option<Duration>) -> Self {
        self.states.forget_all_but_savers();
        Self { signal, pass_on_time: handlers::pass_on_time(grace), ..self }
    }

    /// For another signal, with the same pipes kept open.
    pub fn start_over(self, signal: Signal) -> Self {
        Self { pipes: self.pipes, ..Self::new(signal, None) }
    }

    /// Those that get the signal now. `typed` says that our own process group has had it.
    pub fn next_round<'a>(&mut self, scan: &'a Scan, typed: bool) -> Vec<&'a Entry> {
        self.states.update(scan, self.signal, !self.has_begun);
        self.states.find_shells_without_trap(scan);
        self.delay_relays(scan);
        self.block_for_launchers(scan);
        match std::mem::replace(&mut self.has_begun, true) {
            false => self.pipes.open_for_savers(scan, &self.states),
            true => self.pipes.drain_abandoned(scan, &self.states),
        }
        let handlers = handlers::find(scan, &self.states);
        let mut due = Vec::new();
        for entry in scan.all().filter(|entry| !scan.is_loader(entry)) {
            if self.states[entry].signalled_at.is_some() || self.states[entry].is_from_handler() {
                continue;
            }
            let handler = handlers.get(&entry.pid);
            if typed && entry.group == getpgrp() {
                due.push(entry);
            } else if self.got_from_above(entry, handler, scan) {
                if let Some(handler) = handler {
                    self.states.edit(handler.process).passed_to = Some((entry.pid, Instant::now()));
                }
            } else if self.is_due(entry, handler, scan) {
                let is_ours = self.states[entry].tracer.as_ref().is_none_or(Tracer::claim);
                due.extend(is_ours.then_some(entry));
            } else {
                continue;
            }
            self.states.mark_signalled(entry, scan);
        }
        due
    }

    /// Those that get a forwarded signal. As under any init, it is up to a process with a handler
    /// whether those below it get it.
    pub fn single_round<'a>(&mut self, scan: &'a Scan, typed: bool) -> Vec<&'a Entry> {
        self.states.update(scan, self.signal, true);
        self.delay_relays(scan);
        self.pipes.open_for_savers(scan, &self.states);
        self.has_begun = true;
        let handlers = handlers::find(scan, &self.states);
        let is_due = |entry: &&Entry| {
            typed && entry.group == getpgrp()
                || !self.states[entry].is_delayed() && !handlers.contains_key(&entry.pid)
        };
        let due: Vec<_> = scan.workers().filter(is_due).collect();
        for entry in due.iter().filter(|entry| !entry.ignores(self.signal)) {
            self.states.mark_signalled(entry, scan);
        }
        due
    }

    /// Drains those of a single round's spare pipes that need it, and returns whether any are left.
    pub fn check_pipes(&mut self, scan: &Scan) -> bool {
        self.states.update(scan, self.signal, false);
        self.pipes.drain_abandoned(scan, &self.states);
        !self.pipes.is_empty()
    }

    /// Whether the signal alone would not stop it.
    pub fn needs_sigterm(&self, entry: &Entry) -> bool {
        // A shell's background jobs ignore the terminal's signals.
        kinds::effective_signal(entry, self.signal) != self.signal
            || self.states[entry].is_shell_without_trap()
    }

    pub fn is_over(&self, scan: &Scan) -> bool {
        scan.workers().all(|worker| self.staying.contains(&worker.pid))
    }

    fn delay_relays(&mut self, scan: &Scan) {
        let spared = scan.all().filter(|entry| scan.is_spared(entry));
        let spared = spared.map(|entry| Writer { entry, may_save: true });
        let staying = relays::find(spared.collect(), scan, &self.states);
        self.staying = staying.keys().copied().collect();
        // A process that dies of the signal counts in the first round, so that its last lines show.
        let writers =
            scan.workers().map(|entry| Writer { entry, may_save: self.may_save(entry, scan) });
        let writers = writers.filter(|writer| writer.may_save || !self.has_begun);
        let writers: Vec<_> = writers.collect();
        let savers: Vec<_> = writers.iter().filter(|it| it.may_save).map(|it| it.entry).collect();
        let mut found = relays::find(writers, scan, &self.states);
        for service in relays::services(&savers, scan, &self.states) {
            found.entry(service.pid).or_insert(Relay::Follower);
        }
        found.extend(staying);
        for entry in scan.all() {
            let is_new_launcher = scan.is_launcher(entry) && self.states[entry].delay.is_none();
            let inherited = self.inherited_delay(entry, scan);
            let state = self.states.edit(entry);
            match found.get(&entry.pid) {
                Some(&relay) => state.delay_as(relay),
                None if is_new_launcher => state.delay_as(Relay::Caller),
                None => state.delay = inherited.or(state.delay),
            }
        }
    }

    fn may_save(&self, entry: &Entry, scan: &Scan) -> bool {
        let state = &self.states[entry];
        let is_ignoring = || entry.ignores(Signal::SIGTERM) && !kinds::is_resource_tracker(entry);
        match state.started {
            Started::BeforeStop => (state.catches || is_ignoring()) && !state.is_passed_over(),
            Started::ByHandler => true,
            // Until its exec it has its parent's handlers, which would keep a looping relay up.
            Started::Later => {
                state.has_own_handler()
                    && !state.is_passed_over()
                    && scan.parent(entry).is_none_or(|it| it.arguments() != entry.arguments())
                    && !kinds::is_shell(entry)
            }
        }
    }

    /// What a relay runs is part of it, as is `date` in a `while read` loop.
    fn inherited_delay(&self, entry: &Entry, scan: &Scan) -> Option<Delay> {
        let parent = scan.parent(entry).filter(|parent| !scan.is_launcher(parent))?;
        let (above, state) = (&self.states[parent], &self.states[entry]);
        let delay = above.delay.filter(|_| above.is_passed_over())?;
        let is_tool = delay.relay != Relay::Caller && !state.catches;
        (is_tool || state.started == Started::Later).then_some(delay)
    }

    /// A wrapper such as `timeout` would pass the signal on to a launcher, which must not get it.
    /// Where that cannot be prevented, the wrapper is passed over too.
    fn block_for_launchers(&mut self, scan: &Scan) {
        for launcher in scan.all().filter(|entry| scan.is_launcher(entry)) {
            if handlers::is_below_a_handler(launcher, scan, &self.states)
                && !self.trace(launcher, Policy::Block)
            {
                for sender in handlers::senders(launcher, scan, &self.states) {
                    self.states.edit(sender).delay_as(Relay::Caller);
                    self.staying.extend(scan.is_spared(launcher).then_some(sender.pid));
                }
            }
        }
    }

    /// Whether a process above it has passed the signal on, or is known to.
    fn got_from_above(&mut self, entry: &Entry, handler: Option<&Handler>, scan: &Scan) -> bool {
        if !self.states[entry].catches || scan.is_spared(entry) || scan.is_launcher(entry) {
            return false;
        }
        // A launcher signals the other ranks when one has ended with an error.
        let has_senders = scan.ancestors(entry).any(|ancestor| scan.is_launcher(ancestor))
            || handlers::is_below_a_handler(entry, scan, &self.states);
        // A tracer is not told of a signal that is taken with `sigwait`.
        if has_senders && entry.handles(kinds::effective_signal(entry, self.signal)) {
            self.trace(entry, Policy::Once);
        }
        match &self.states[entry].tracer {
            Some(tracer) => tracer.has_delivered(),
            None => handler.is_some_and(|&Handler { process, .. }| {
                self.signal == Signal::SIGTERM
                    && self.states[process].signalled_at.is_some()
                    && kinds::is_lightning_rank(entry, process)
            }),
        }
    }

    /// Returns whether it has a tracer.
    fn trace(&mut self, entry: &Entry, policy: Policy) -> bool {
        let state = self.states.edit(entry);
        if state.tracer.is_none() && !state.is_untraceable {
            let signal = kinds::effective_signal(entry, self.signal);
            state.tracer = Tracer::attach(entry.pid, signal, policy);
            state.is_untraceable = state.tracer.is_none();
        }
        state.tracer.is_some()
    }

    fn is_due(&self, entry: &Entry, handler: Option<&Handler>, scan: &Scan) -> bool {
        let state = &self.states[entry];
        if !scan.is_spared(entry) {
            return !state.is_delayed()
                && handler
                    .is_none_or(|it| it.is_late(entry, self.pass_on_time, scan, &self.states));
        }
        // A spared launcher with no ranks may never end, and neither would its signalled wrapper.
        scan.is_launcher(entry)
            && state.delay.is_some_and(|delay| delay.until.elapsed() >= self.pass_on_time)
            && scan.children(entry).all(kinds::is_resource_tracker)
            && scan.ancestors(entry).any(|ancestor| self.states[ancestor].signalled_at.is_some())
    }
}
