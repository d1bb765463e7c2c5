//! Learns what only looks like an unfinished save, from its lasting while no save is whole.

use std::collections::HashMap;
use std::time::Instant;

use crate::data::checkpoint::judge::{PATIENCE, QUIET, Verdict};
use crate::data::checkpoint::naming::{Rules, may_hold_state};
use crate::data::checkpoint::sight::{Change, Sight};
use crate::data::names::Name;

/// Each with when it was first seen.
#[derive(Default)]
pub struct Habits {
    doubts: HashMap<String, Instant>,
    restless: HashMap<Name, Instant>,
}

impl Habits {
    pub fn doubts(&self, now: Instant) -> Vec<String> {
        let lasting = self.doubts.iter().filter(|(_, since)| now - **since >= PATIENCE);
        lasting.map(|(doubt, _)| doubt.clone()).collect()
    }

    /// Returns the files that have turned out to be logs: notes that are never left alone.
    pub fn note(
        &mut self,
        sight: &Sight,
        verdict: &Verdict,
        rules: &Rules,
        now: Instant,
    ) -> Vec<Name> {
        for doubt in &verdict.doubts {
            self.doubts.entry(doubt.clone()).or_insert(now);
        }
        let is_restless_note = |change @ Change { entry, .. }: &&Change| {
            change.is_data()
                && (change.is_open || change.still < QUIET)
                && entry.points_to.is_none()
                && !may_hold_state(&entry.name)
                && !rules.is_marker(&entry.name)
        };
        let names = sight.changes.iter().filter(is_restless_note).map(|it| &it.entry.name);
        let since = |name: &Name| (name.clone(), self.restless.get(name).copied().unwrap_or(now));
        self.restless = names.map(since).collect();
        self.restless.extract_if(|_, since| now - *since >= PATIENCE).map(|it| it.0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::checkpoint::fixtures::sight;

    #[test]
    fn only_a_note_that_never_rests_becomes_a_log() {
        let (mut habits, start) = (Habits::default(), Instant::now());
        let mut look = |changes, after| {
            let sight = sight(changes, QUIET);
            habits.note(&sight, &Verdict::default(), &Rules::default(), start + after)
        };
        assert!(look("!out.txt !notes.txt !last.pt !state.json", QUIET).is_empty());
        assert!(look("!out.txt notes.txt !last.pt !state.json", PATIENCE).is_empty());
        assert_eq!(look("!out.txt !notes.txt !last.pt !state.json", PATIENCE + QUIET), ["out.txt"]);
    }
}
