//! What a restore does with each file that the folder already holds.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::aside::Reason;
use super::keeper::Folder;
use super::probe;
use crate::data::checkpoint::messages::Restore;
use crate::data::checkpoint::naming::folders_of;
use crate::data::checkpoint::saves::{Catalog, save_of};
use crate::data::generation::{Entry, FileId, Kind};
use crate::data::names::{Name, path_of};
use crate::data::vault::download::checksum;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// It is the snapshot's version.
    Is(FileId),
    /// A log that is newer than the snapshot's.
    Stays,
    Foreign,
    /// The store had it, and the script has removed or replaced it since.
    Obsolete,
    Aside(Reason),
}

impl Folder {
    pub fn has_bytes_of(&self, entry: &Entry, path: &std::path::Path) -> bool {
        let Some((stored, file)) = entry.stored.as_ref().zip(probe::open(path).ok()) else {
            return false;
        };
        file.metadata().is_ok_and(|found| found.len() == entry.size)
            && checksum(&file, entry.size).is_ok_and(|own| own == stored.checksum)
    }

    fn holds_version(&self, entry: &Entry) -> bool {
        if self.watch.seen.get(&entry.name).is_none_or(|seen| seen.kind != entry.kind) {
            return false;
        }
        let is_trusted =
            entry.stored.is_none() || !self.book.is_local || !self.may_have_lost_power();
        entry.kind != Kind::File
            || (self.is_unchanged_version(entry) && is_trusted)
            || self.has_bytes_of(entry, &self.book.root.join(path_of(&entry.name)))
    }

    pub fn fates(&self, order: &Restore, catalog: &Catalog) -> BTreeMap<Name, Fate> {
        let wanted: HashMap<_, _> =
            order.snapshot.for_node(self.place).map(|it| (&*it.name, it)).collect();
        let (torn, has_store): (HashSet<_>, _) =
            (order.leftovers.torn.iter().collect(), self.ledger.url.is_some());
        // After `--resume`, the script has not removed what the snapshot lacks.
        let is_one_history = self.ledger.lineage == order.snapshot.lineage;
        let is_in_the_way = |name: &str| {
            let is_leaf =
                |folder| wanted.get(folder).is_some_and(|it: &&Entry| it.kind != Kind::Folder);
            wanted.contains_key(name) || folders_of(name).any(is_leaf)
        };
        let mut fates = BTreeMap::new();
        for (name, seen) in &self.watch.seen {
            let (entry, unchanged) = (wanted.get(&**name), self.unchanged(name));
            let was_foreign = self.ledger.files.get(name).is_some_and(|known| known.is_foreign);
            let is_foreign = unchanged.map_or(!self.is_cut_off(name), |known| known.is_foreign);
            let fate = match (entry, unchanged) {
                (Some(entry), _) if self.holds_version(entry) => Fate::Is(entry.id),
                // Only its bytes differ. A power cut does that, but so may a user's edit.
                (Some(entry), Some(known)) if known.id == Some(entry.id) => {
                    let may_be_users = was_foreign || seen.is_log;
                    Fate::Aside(if may_be_users { Reason::Displaced } else { Reason::Torn })
                }
                (Some(entry), Some(known))
                    if seen.is_log && known.is_stored && entry.stored.is_some() =>
                {
                    Fate::Obsolete
                }
                _ if seen.is_log && entry.is_none_or(|it| it.kind == seen.kind) => Fate::Stays,
                _ if (is_foreign || (was_foreign && seen.kind == Kind::Folder))
                    && !is_in_the_way(name)
                    && !torn.contains(name) =>
                {
                    Fate::Foreign
                }
                _ if is_foreign || was_foreign => Fate::Aside(Reason::Displaced),
                (_, Some(known)) if known.is_stored && is_one_history => Fate::Obsolete,
                (_, Some(_)) if order.leftovers.is_diverged || !is_one_history || !has_store => {
                    Fate::Aside(Reason::Displaced)
                }
                _ => Fate::Aside(Reason::Torn),
            };
            fates.insert(name.clone(), fate);
        }
        // A log must not keep the folder of a save that goes.
        let save = |name: &Name| {
            save_of(name, &self.watch.seen.get(name)?.kind, order.snapshot.size.ranks)
                .map(|it| it.0)
        };
        let going = fates.iter().filter(|(name, fate)| {
            matches!(fate, Fate::Obsolete | Fate::Aside(_)) && !self.is_folder(name)
        });
        let going = going
            .map(|(name, _)| save(name))
            .filter(|id| id.is_some() && !catalog.saves.contains_key(id));
        let going = std::collections::BTreeSet::from_iter(going);
        for (name, fate) in
            fates.iter_mut().filter(|(_, fate)| **fate == Fate::Stays && !going.is_empty())
        {
            if going.contains(&save(name)) {
                *fate = Fate::Aside(Reason::Displaced);
            }
        }
        fates
    }

    pub fn is_folder(&self, name: &str) -> bool {
        self.watch.seen.get(name).is_some_and(|seen| seen.kind == Kind::Folder)
    }
}
