//! Says who has joined, who is missing and why.

use humantime::format_duration;

use super::Hub;
use crate::error::Error;
use crate::outcome::Failure;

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

    pub(super) fn progress(&self) -> String {
        let (joined, expected) = self.head_count();
        if joined < expected {
            return format!(
                "{joined} of {expected} nodes have joined; waiting for {}",
                self.name_missing()
            );
        }
        let preparing = self.occupants().filter(|occupant| occupant.ready.is_none());
        let names =
            preparing.map(|occupant| format!("`{}`", self.rules.label(occupant.entrant.seat)));
        format!("all nodes have joined; still preparing: {}", first_few(names.collect()))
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
