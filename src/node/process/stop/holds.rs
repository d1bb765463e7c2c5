//! Who leaves the signal to a process above it.
//!
//! A process with a handler gets the signal alone, as under any init. It may pass the signal on
//! to the ranks that it started, and it may need its helpers in order to save.

use std::collections::HashMap;
use std::time::Duration;

use nix::unistd::Pid;

use super::kinds;
use super::notes::{Note, Notes};
use super::survey::Survey;
use super::witness::Witness;
use crate::os::init::tree::Entry;

/// How long a process has to pass the signal on.
pub const HOLD: Duration = Duration::from_secs(10);

/// Most of a short grace period is left for the save.
pub fn length(grace: Option<Duration>) -> Duration {
    grace.map_or(HOLD, |grace| HOLD.min(grace / 3))
}

#[derive(Clone, Copy)]
pub struct Hold<'a> {
    pub holder: &'a Entry,
    /// The holder's child that this process is, or descends from.
    branch: &'a Entry,
}

pub fn find<'a>(survey: &'a Survey, notes: &Notes) -> HashMap<Pid, Hold<'a>> {
    let mut holds = HashMap::new();
    for entry in survey.all() {
        let Some(parent) = survey.parent(entry) else { continue };
        let (note, inherited) = (&notes[parent], holds.get(&parent.pid).copied());
        let hold = if survey.is_launcher(parent) {
            // Its parent has tried to pass the signal on.
            inherited.filter(|_| !note.witness.as_ref().is_some_and(Witness::has_kept_it_off))
        } else if note.is_passed_over() || !can_pass_on(parent, survey, notes) {
            inherited
        } else if is_tied_up(parent, entry, survey, notes) {
            inherited.filter(|_| note.told_at.is_none())
        } else {
            Some(Hold { holder: parent, branch: entry })
        };
        holds.extend(hold.map(|hold| (entry.pid, hold)));
    }
    holds
}

/// Whether any process above `entry` could send it the signal.
pub fn is_below_a_handler(entry: &Entry, survey: &Survey, notes: &Notes) -> bool {
    survey.ancestors(entry).any(|elder| can_pass_on(elder, survey, notes))
}

/// Those of them that are free to do so while it runs.
pub fn senders<'a>(entry: &'a Entry, survey: &'a Survey, notes: &Notes) -> Vec<&'a Entry> {
    let children = std::iter::once(entry).chain(survey.ancestors(entry));
    let pairs = survey.ancestors(entry).zip(children).filter(|(parent, child)| {
        can_pass_on(parent, survey, notes)
            && !(kinds::is_shell(parent) && kinds::is_in_foreground(child, parent))
    });
    pairs.map(|(parent, _)| parent).collect()
}

fn can_pass_on(entry: &Entry, survey: &Survey, notes: &Notes) -> bool {
    notes[entry].catches
        && !(survey.is_launcher(entry) || survey.is_spared(entry) || survey.is_loader(entry))
}

/// Whether it is a shell that cannot run its trap before `child`, or another that lasts, has ended.
fn is_tied_up(shell: &Entry, child: &Entry, survey: &Survey, notes: &Notes) -> bool {
    let lasts = |note: &Note| note.reprieve.is_some() || note.catches && !note.is_checkpoint();
    kinds::is_shell(shell)
        && survey.children(shell).any(|job| {
            (job.pid == child.pid || lasts(&notes[job])) && kinds::is_in_foreground(job, shell)
        })
}

impl Hold<'_> {
    pub fn is_over(&self, entry: &Entry, length: Duration, survey: &Survey, notes: &Notes) -> bool {
        let above = &notes[self.holder];
        let Some(told_at) = above.told_at else { return false };
        let is_rank = || kinds::is_further_rank(entry, self.holder);
        if told_at.elapsed() >= length {
            // One that passes the signal on to some may be keeping a server up for them.
            let is_in_charge = above.passed_to.is_some_and(|(saver, seen_at)| {
                survey.get(saver).is_some()
                    || seen_at.elapsed() < length && !above.is_only_waiting()
            });
            return !self.is_needed_helper(entry, survey, notes) && (!is_in_charge || is_rank());
        }
        // A script whose trap only waits counts on an init that signals its whole group.
        let is_unasked = above.passed_to.is_none() && notes[entry].witness.is_some();
        above.is_only_waiting()
            && (is_unasked || above.has_outlasted_its_savers())
            && kinds::is_shell(self.holder)
            && !is_rank()
    }

    /// It would only die of the signal, and the holder may use it: a pool, a server, a compressor.
    fn is_needed_helper(&self, entry: &Entry, survey: &Survey, notes: &Notes) -> bool {
        let Self { holder, branch } = *self;
        let (above, below) = (&notes[holder].streams, &notes[branch].streams);
        let is_fed = above.written_pipes.iter().any(|pipe| below.has_as_stdin(pipe));
        // Whoever reads its child's stderr is running it, and not using it.
        let is_run = below.stderr.as_ref().is_some_and(|log| above.reads.contains_key(log));
        let talks = survey.is_loader(branch)
            || !is_run && (above.reads_pipe_from(below) || below.reads_pipe_from(above));
        // A socket or shared memory shows no link. But a script may be polling for its job's end,
        // and a wrapper must not outlive its rank and run its next line.
        let may_serve = || {
            let is_wrapped = |it: &Entry| notes[it].has_own_handler() && survey.is_above(entry, it);
            (!is_run || below.has_socket || notes[entry].streams.has_socket)
                && !kinds::is_shell(holder)
                && !survey.workers().any(is_wrapped)
        };
        // As at Python's exit, which waits for processes that nobody has told to end.
        let is_awaited = notes[holder].is_only_waiting();
        !notes[entry].has_own_handler()
            && (is_fed || !is_awaited && (talks || may_serve()))
            && !kinds::is_further_rank(entry, holder)
    }
}
