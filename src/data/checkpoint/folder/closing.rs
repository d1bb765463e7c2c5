//! Tells what an attempt left behind from what a user has changed since its end.

use super::keeper::Folder;
use crate::data::checkpoint::sight::Sight;
use crate::data::fault::Fallible;
use crate::data::names::Name;
use crate::os::host::boot_id;

impl Folder {
    pub fn close(&mut self, has_succeeded: bool) -> Fallible<()> {
        let seen = &self.watch.seen;
        let removed = self.ledger.files.keys().filter(|name| !seen.contains_key(*name)).cloned();
        let with_date = |name: Name| {
            let date = seen.get(&name).map(|seen| seen.time);
            (name, date)
        };
        let unjudged = self.changed().into_iter().chain(removed).filter(|_| !has_succeeded);
        (self.ledger.torn, self.ledger.is_open) = (unjudged.map(with_date).collect(), false);
        self.ledger.write(&self.book)
    }

    /// Of a file that has changed or gone since the last verdict.
    pub fn is_cut_off(&self, name: &str) -> bool {
        let date = self.watch.seen.get(name).map(|seen| seen.time);
        let is_as_left = |left: &Option<_>| *left == date || self.is_folder(name);
        self.ledger.is_open
            || self.ledger.torn.get(name).is_some_and(is_as_left)
            || self.has_lost_its_end(name)
    }

    /// Nothing waits for the disk: not a restore, a script or the end of a job.
    pub(super) fn may_have_lost_power(&self) -> bool {
        self.ledger.boot != boot_id()
    }

    /// A power cut can shorten a file and keep its date. A user's edit changes the date.
    fn has_lost_its_end(&self, name: &str) -> bool {
        let both = self.ledger.files.get(name).zip(self.watch.seen.get(name));
        both.is_some_and(|(known, seen)| seen.time == known.time && seen.size < known.size)
            && self.may_have_lost_power()
    }

    /// The attempt's changes, and the later ones.
    pub fn sights(&mut self) -> [Sight; 2] {
        let mut own = self.sight();
        let changes = own.changes.extract_if(.., |it| !self.is_cut_off(&it.entry.name)).collect();
        let deleted = own.deleted.extract_if(.., |(_, name)| !self.is_cut_off(name)).collect();
        [own, Sight { changes, deleted, ..Sight::of_none_yet() }]
    }
}
