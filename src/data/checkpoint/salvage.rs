//! Makes the best of a whole snapshot of which some files exist no more.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::naming::{OCCASIONAL, folders_of, last_name, may_hold_state};
use super::newest::newest;
use super::saves::{Catalog, SaveId};
use crate::data::generation::{Entry, FileId, Kind, Snapshot};

/// `stored` is the latest generation. The result has none of the `lost` files, and no half save.
pub fn salvage(whole: &Catalog, stored: &Catalog, lost: &HashSet<FileId>) -> Snapshot {
    let is_lost = |entry: &Entry| lost.contains(&entry.id);
    let is_broken = |save: &Option<SaveId>| whole.files(save).any(is_lost);
    let numbered = || whole.saves.keys().filter(|save| save.is_some());
    let has_lost_newest = newest(whole).is_some_and(|save| save.files.into_iter().any(is_lost));
    let needs_store = (has_lost_newest || is_broken(&None)) && !stored.snapshot.entries.is_empty();
    // A number that may be a rank says nothing of where a save ends.
    let is_apart =
        |save: &Option<SaveId>| save.as_ref().is_some_and(|id| id.is_certain || id.is_folder());
    let loose =
        whole.saves.keys().filter(|save| !is_apart(save)).flat_map(|save| whole.files(save));
    let is_state = |it: &Entry| {
        it.points_to.is_none()
            && may_hold_state(&it.name)
            && !OCCASIONAL.matches(last_name(&it.name))
    };
    let torn: HashSet<_> =
        loose.filter(|it| is_lost(it) && is_state(it)).map(|it| it.written).collect();
    let is_companion =
        |entry: &Entry| torn.contains(&entry.written) && !OCCASIONAL.matches(&entry.name);

    let is_intact = |save: &&Option<SaveId>| match is_apart(save) {
        true => !is_broken(save),
        false => !needs_store && !is_broken(save) && !whole.files(save).any(is_companion),
    };
    let intact = BTreeSet::from_iter(numbered().filter(is_intact));
    let mut entries = Vec::from_iter(intact.iter().flat_map(|save| whole.entries(save)));
    let names_no_broken_save = |pointer: &Entry| {
        !numbered().any(|save| !intact.contains(&save) && whole.is_named_by(save, pointer))
    };
    entries.extend(whole.entries(&None).filter(|entry| match () {
        () if entry.is_log || entry.kind == Kind::Folder => true,
        () if entry.points_to.is_some() && needs_store => {
            intact.iter().any(|it| whole.is_named_by(it, entry))
        }
        () if entry.points_to.is_some() => names_no_broken_save(entry),
        () => !needs_store && !is_companion(entry),
    }));
    entries.retain(|entry| !is_lost(entry));

    let names: HashSet<_> = entries.iter().map(|entry| (&*entry.name, entry.node)).collect();
    let kinds: HashMap<_, _> =
        entries.iter().map(|it| (&*it.name, it.kind == Kind::Folder)).collect();
    for save in stored.saves.keys() {
        let is_wanted = needs_store && !intact.contains(&save);
        let fits = |entry: &&Entry| match entry.is_log {
            true => !names.contains(&(&*entry.name, entry.node)) && (is_wanted || save.is_none()),
            false => is_wanted && !kinds.contains_key(&*entry.name),
        };
        let is_reachable =
            |it: &&Entry| folders_of(&it.name).all(|it| kinds.get(it) != Some(&false));
        entries.extend(Vec::from_iter(stored.entries(save).filter(fits).filter(is_reachable)));
    }

    // A script may take an empty folder for a save.
    let (used, was_used) =
        (holding(entries.iter().copied()), holding(whole.snapshot.entries.iter()));
    entries.retain(|it| used.contains(&*it.name) || !was_used.contains(&*it.name));

    let data = |entries: &mut dyn Iterator<Item = &Entry>| -> HashSet<FileId> {
        entries.filter(|it| it.kind != Kind::Folder && !it.is_log).map(|it| it.id).collect()
    };
    if data(&mut entries.iter().copied()) == data(&mut stored.snapshot.entries.iter())
        && needs_store
    {
        return (*stored.snapshot).clone();
    }
    let mut snapshot =
        Snapshot { entries: entries.into_iter().cloned().collect(), ..whole.snapshot.header() };
    snapshot.sort();
    snapshot
}

/// The folders that these files lie in.
fn holding<'e>(entries: impl Iterator<Item = &'e Entry>) -> HashSet<&'e str> {
    entries.filter(|it| it.kind != Kind::Folder).flat_map(|it| folders_of(&it.name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::checkpoint::fixtures::{catalog, catalog_after, listing};

    #[test]
    fn no_half_of_a_save_is_left() {
        // The store's generation, the later verdicts, the file that is lost, and what is left.
        for (stored, later, lost, expected) in [
            ("step1/a", "step2/a step2/b@1", "step2/b", "step1/a"),
            ("step1/a", "step2/a step2/b | step3/a -step1 -step1/a", "step2/b", "step3/a"),
            ("step1/a", "step2/a -step1 -step1/a | step3/a step3/b", "step3/b", "step1/a step2/a"),
            ("step1/a latest>step1", "step2/a latest>step2", "step2/a", "latest step1/a"),
            ("m.pt o.pt", "m.pt o.pt new.pt", "o.pt", "m.pt o.pt"),
            ("", "config.json | m.pt o.pt best.pt", "o.pt", "best.pt config.json"),
            ("", "current/a current/b@1", "current/b", ""),
            ("", "step1/a latest>step1", "step1/a", ""),
        ] {
            let stored = catalog(stored);
            let whole = catalog_after(Catalog::new(stored.snapshot.clone()), later);
            let ids = whole
                .snapshot
                .entries
                .iter()
                .filter(|it| it.name == lost)
                .map(|it| it.id)
                .collect();
            let left = salvage(&whole, &stored, &ids);
            assert_eq!(listing(&left.entries), expected, "{later}");
            assert!(!expected.is_empty() || left.entries.is_empty(), "{later}");
            let is_old = |entry: &Entry| stored.snapshot.entries.contains(entry);
            let mut loose =
                left.entries.iter().filter(|it| it.name == "m.pt" || it.name == "latest");
            assert!(loose.all(is_old), "{later}");
        }
    }
}
