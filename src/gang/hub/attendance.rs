//! Says whom the job is waiting for, and why.

use humantime::format_duration;

use super::{Hub, Occupant, Phase};
use crate::base::error::Error;
use crate::base::outcome::Failure;

/// How many nodes a message names.
const NAMED_NODES: usize = 5;

impl Hub {
    pub(super) fn join_timeout(&self) -> Failure {
        let (joined, expected) = self.head_count();
        let limit = format_duration(self.rules.limits.join_timeout);
        let missing = self.name_missing();
        Error::infrastructure(format!(
            "{joined} of {expected} nodes joined within {limit}; missing {missing}"
        ))
        .hint("read that node's log first; if it was still pulling the image, raise --join-timeout")
        .into()
    }

    /// Who keeps the others at the current barrier, if there is one.
    pub(super) fn hold_up(&self) -> Option<String> {
        let (joined, expected) = self.head_count();
        let (what, is_late): (_, fn(&Occupant) -> bool) = match self.phase {
            Phase::Gathering { .. } if joined < expected => {
                let missing = self.name_missing();
                return Some(format!(
                    "{joined} of {expected} nodes have joined; waiting for {missing}"
                ));
            }
            Phase::Gathering { .. } => {
                ("all nodes have joined; still preparing:", |o| o.ready.is_none())
            }
            Phase::Opening { .. } => ("waiting for a server to listen on", Occupant::opens),
            Phase::Halting { .. } => ("waiting for processes to end on", |o| o.running),
            // A set-up step that was interrupted ends in this phase.
            Phase::WindingUp(_) => ("waiting for processes or uploads to end on", |o| !o.wound_up),
            Phase::Running | Phase::Telling { .. } | Phase::Done => return None,
        };
        let late = self.occupants().filter(|occupant| is_late(occupant));
        let names: Vec<_> =
            late.map(|occupant| format!("`{}`", self.rules.label(occupant.entrant.seat))).collect();
        (!names.is_empty()).then(|| format!("{what} {}", first_few(names)))
    }

    fn head_count(&self) -> (usize, usize) {
        let joined = self.occupants().count();
        (joined, joined + self.absent.len())
    }

    fn name_missing(&self) -> String {
        let mut missing: Vec<_> = self.absent.iter().collect();
        missing.sort();
        let named =
            missing.iter().map(|(seat, why)| format!("`{}` ({why})", self.rules.label(**seat)));
        first_few(named.collect())
    }
}

fn first_few(mut names: Vec<String>) -> String {
    if names.len() > NAMED_NODES {
        let more = names.drain(NAMED_NODES..).count();
        names.push(format!("and {more} more"));
    }
    names.join(", ")
}
