//! Tells what an attempt left behind from what a user has changed since its end.

use super::keeper::Folder;
use crate::data::checkpoint::sight::Sight;
use crate::data::fault::Fallible;
use crate::data::names::Name;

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
        self.ledger.is_open || self.ledger.torn.get(name).is_some_and(is_as_left)
    }

    /// The attempt's changes, and the later ones.
    pub fn sights(&mut self) -> [Sight; 2] {
        let mut own = self.sight();
        let changes = own.changes.extract_if(.., |it| !self.is_cut_off(&it.entry.name)).collect();
        let deleted = own.deleted.extract_if(.., |(_, name)| !self.is_cut_off(name)).collect();
        [own, Sight { changes, deleted, ..Sight::of_none_yet() }]
    }
}
