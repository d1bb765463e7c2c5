//! Decides how long the signal for a process is left to a handler above it.
//!
//! A process with a handler gets the signal alone, as under any init. It may pass the signal on
//! to the ranks that it started, and it may need its helpers in order to save.

use std::collections::HashMap;
use std::time::Duration;

use nix::unistd::Pid;

use super::kinds;
use super::scan::Scan;
use super::state::{State, States};
use super::tracer::Tracer;
use crate::os::init::tree::Entry;

/// How long a process has to pass the signal on.
pub const PASS_ON_TIME: Duration = Duration::from_secs(10);

/// Most of a short grace period is left for the save.
pub fn pass_on_time(grace: Option<Duration>) -> Duration {
    grace.map_or(PASS_ON_TIME, |grace| PASS_ON_TIME.min(grace / 3))
}

/// The process that is expected to pass the signal on to another below it.
#[derive(Clone, Copy)]
pub struct Handler<'a> {
    pub process: &'a Entry,
    /// Its child on the way to that other process.
    branch: &'a Entry,
}

/// The handler of each process that has one above it.
pub fn find<'a>(scan: &'a Scan, states: &States) -> HashMap<Pid, Handler<'a>> {
    let mut handlers = HashMap::new();
    for entry in scan.all() {
        let Some(parent) = scan.parent(entry) else { continue };
        let (state, inherited) = (&states[parent], handlers.get(&parent.pid).copied());
        let handler = if scan.is_launcher(parent) {
            // Once the handler's signal to the launcher has been blocked, the ranks need ours.
            inherited.filter(|_| !state.tracer.as_ref().is_some_and(Tracer::has_blocked))
        } else if state.is_passed_over() || !can_pass_on(parent, scan, states) {
            inherited
        } else if is_waiting_in_foreground(parent, entry, scan, states) {
            inherited.filter(|_| state.signalled_at.is_none())
        } else {
            Some(Handler { process: parent, branch: entry })
        };
        handlers.extend(handler.map(|handler| (entry.pid, handler)));
    }
    handlers
}

/// Whether any process above `entry` could send it the signal.
pub fn is_below_a_handler(entry: &Entry, scan: &Scan, states: &States) -> bool {
    scan.ancestors(entry).any(|ancestor| can_pass_on(ancestor, scan, states))
}

/// The processes above `entry` that can send it the signal while it runs.
pub fn senders<'a>(entry: &'a Entry, scan: &'a Scan, states: &States) -> Vec<&'a Entry> {
    let children = std::iter::once(entry).chain(scan.ancestors(entry));
    let pairs = scan.ancestors(entry).zip(children).filter(|(parent, child)| {
        can_pass_on(parent, scan, states)
            && !(kinds::is_shell(parent) && kinds::is_in_foreground(child, parent))
    });
    pairs.map(|(parent, _)| parent).collect()
}

fn can_pass_on(entry: &Entry, scan: &Scan, states: &States) -> bool {
    states[entry].catches
        && !(scan.is_launcher(entry) || scan.is_spared(entry) || scan.is_loader(entry))
}

/// Whether it is a shell whose trap has to wait for `child`, or for a saver or relay, to end.
fn is_waiting_in_foreground(shell: &Entry, child: &Entry, scan: &Scan, states: &States) -> bool {
    let lasts = |state: &State| state.delay.is_some() || state.catches && !state.is_from_handler();
    kinds::is_shell(shell)
        && scan.children(shell).any(|job| {
            (job.pid == child.pid || lasts(&states[job])) && kinds::is_in_foreground(job, shell)
        })
}

impl Handler<'_> {
    /// Whether to stop waiting for it, and signal `entry` ourselves.
    pub fn is_late(&self, entry: &Entry, limit: Duration, scan: &Scan, states: &States) -> bool {
        let above = &states[self.process];
        let Some(signalled_at) = above.signalled_at else { return false };
        let is_rank = || kinds::is_further_rank(entry, self.process);
        if signalled_at.elapsed() >= limit {
            // A handler that has signalled some children may be keeping a server up for them.
            let is_in_charge = above.passed_to.is_some_and(|(saver, seen_at)| {
                scan.get(saver).is_some() || seen_at.elapsed() < limit && !above.is_only_waiting()
            });
            return !self.is_needed_helper(entry, scan, states) && (!is_in_charge || is_rank());
        }
        // A script whose trap only waits counts on an init that signals its whole group.
        let is_unasked = above.passed_to.is_none() && states[entry].tracer.is_some();
        above.is_only_waiting()
            && (is_unasked || above.has_outlasted_its_savers())
            && kinds::is_shell(self.process)
            && !is_rank()
    }

    /// Whether the signal would just kill what the handler may use: a pool, a server, a compressor.
    fn is_needed_helper(&self, entry: &Entry, scan: &Scan, states: &States) -> bool {
        let Self { process, branch } = *self;
        let (above, below) = (&states[process].streams, &states[branch].streams);
        let is_fed = above.written_pipes.iter().any(|pipe| below.has_as_stdin(pipe));
        // A process that reads its child's stderr is that child's wrapper, and not its client.
        let is_run = below.stderr.as_ref().is_some_and(|log| above.reads.contains_key(log));
        let talks = scan.is_loader(branch)
            || !is_run && (above.reads_pipe_from(below) || below.reads_pipe_from(above));
        // A link by socket or shared memory does not show, so assume one. But a script may be
        // polling for its job's end, and a rank's wrapper must not live to run its next line.
        let may_serve = || {
            let is_wrapped = |it: &Entry| states[it].has_own_handler() && scan.is_above(entry, it);
            (!is_run || below.has_socket || states[entry].streams.has_socket)
                && !kinds::is_shell(process)
                && !scan.workers().any(is_wrapped)
        };
        // Python, at its exit, waits for helpers that nobody has told to end.
        let is_awaited = states[process].is_only_waiting();
        !states[entry].has_own_handler()
            && (is_fed || !is_awaited && (talks || may_serve()))
            && !kinds::is_further_rank(entry, process)
    }
}
