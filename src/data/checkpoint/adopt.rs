//! Takes in what a folder held before trainit came, so that new nodes get it too.

use std::collections::{BTreeSet, HashSet};

use super::advance::{Deletions, advance};
use super::case::Case;
use super::judge::{Writers, judge};
use super::naming::{Rules, WEIGHTS, folders_of};
use super::saves::{Catalog, Front, SaveId, save_of};
use super::sight::{Change, Sight};
use crate::data::folders::Moment;
use crate::data::generation::{JobSize, Kind};

pub struct Adopted {
    pub catalog: Catalog,
    /// Why one of the saves is not resumed from.
    pub obstacle: Option<String>,
}

/// Nothing replaces a file of `base`, and nothing older passes its saves.
pub fn adopt(base: &Catalog, mut sight: Sight, rules: &Rules, now: Moment) -> Option<Adopted> {
    let snapshot = &base.snapshot;
    // Nobody knows how many ranks wrote them.
    let size = JobSize { ranks: 1, folders: 0 };
    let id_of = |Change { entry, .. }: &Change| save_of(&entry.name, &entry.kind, 1).map(|it| it.0);
    let names: HashSet<_> = snapshot.entries.iter().map(|entry| &*entry.name).collect();
    let leaves = snapshot.entries.iter().filter(|entry| entry.kind != Kind::Folder);
    let leaves: HashSet<_> = leaves.map(|entry| &*entry.name).collect();
    let front = Front::of(base.saves.keys());
    let is_newer = |id: &SaveId, change: &Change| {
        front.step(id).map_or(change.entry.time > snapshot.taken, |step| id.step > step)
    };
    let is_free =
        |name: &str| !names.contains(name) && !folders_of(name).any(|it| leaves.contains(it));
    let fits =
        |it: &Change| is_free(&it.entry.name) && id_of(it).is_none_or(|id| is_newer(&id, it));
    let unfit = sight.changes.iter().filter(|change| change.is_data() && !fits(change));
    let unfit = BTreeSet::from_iter(unfit.filter_map(id_of));
    sight.changes.retain(|it| fits(it) && id_of(it).is_none_or(|id| !unfit.contains(&id)));
    (sight.deleted, sight.vanished) = Default::default();

    let case = Case::new(base, &sight, rules, size);
    let verdict = judge(&case, Writers::Succeeded);
    if verdict.accepted.is_empty() {
        return verdict
            .obstacle
            .map(|why| Adopted { catalog: Catalog::new(snapshot.clone()), obstacle: Some(why) });
    }
    let next = advance(&case, &verdict, Deletions::WithASave, now).catalog.snapshot;
    let mut next = std::sync::Arc::unwrap_or_clone(next);
    let has_saves = !leaves.is_empty();
    for entry in next.entries.iter_mut().filter(|entry| entry.written > snapshot.sequence) {
        let is_numbered = save_of(&entry.name, &entry.kind, 1).is_some();
        if !is_numbered && (has_saves || !WEIGHTS.matches(&entry.name)) {
            entry.written = 0;
        }
    }
    Some(Adopted { catalog: Catalog::new(next), obstacle: verdict.obstacle })
}
