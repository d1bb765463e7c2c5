//! Makes the next snapshot from a verdict: adds what is whole, and follows the script's rotation.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::case::Case;
use super::judge::Verdict;
use super::naming::{folders_of, may_hold_state};
use super::newest::newest;
use super::saves::{Catalog, Front, SaveId, save_of};
use crate::data::folders::Moment;
use crate::data::generation::{Entry, Kind, Snapshot};
use crate::data::names::Name;

pub struct Advance {
    pub catalog: Catalog,
    /// The changes that it has taken in, with their ids.
    pub accepted: Vec<Entry>,
    /// What leaves every node's disk.
    pub removed: Vec<Name>,
    /// Files of saves that the script rotated away before they were ever judged.
    pub discarded: Vec<Name>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Deletions {
    /// They are followed if a save that is as new remains.
    WithASave,
    /// No store keeps anything, so the snapshot has to say what is there.
    Always,
}

pub fn advance(case: &Case, verdict: &Verdict, deletions: Deletions, now: Moment) -> Advance {
    let with = build(case, verdict, gone(case, verdict), now);
    let written = |catalog| newest(catalog).map(|save| (save.fitness, save.written));
    let is_safe = || !verdict.accepted.is_empty() && written(&with.catalog) >= written(case.base);
    match with.removed.is_empty() || deletions == Deletions::Always || is_safe() {
        true => with,
        false => build(case, verdict, HashSet::new(), now),
    }
}

fn build(case: &Case, verdict: &Verdict, gone: HashSet<&str>, now: Moment) -> Advance {
    let (base, changes) = (&case.base.snapshot, &case.sight.changes);
    // A log goes along unless it would give a torn save a folder.
    let torn = case.saves.iter().zip(&verdict.is_whole);
    let torn = torn.filter(|(save, is_whole)| !**is_whole && !save.files.is_empty());
    let torn =
        torn.filter(|(save, _)| save.id.is_some() && !case.base.saves.contains_key(&save.id));
    let torn: HashSet<_> = torn.flat_map(|(save, _)| &save.members).collect();
    let logs = changes.iter().enumerate().filter(|(at, change)| {
        change.entry.is_log && change.entry.kind != Kind::Folder && !torn.contains(at)
    });
    let taken = verdict.accepted.iter().map(|&at| &changes[at]).chain(logs.map(|it| it.1));
    let sequence = base.sequence + 1;
    let stamp = |entry: &Entry| Entry { id: rand::random(), written: sequence, ..entry.clone() };
    let mut accepted = Vec::from_iter(taken.map(|change| stamp(&change.entry)));

    let mut writers = HashMap::<&str, Vec<u32>>::new();
    accepted.iter().for_each(|new| writers.entry(&new.name).or_default().push(new.node));
    let new_folders: HashSet<_> = accepted.iter().flat_map(|new| folders_of(&new.name)).collect();
    let stays = |old: &&Entry| match (writers.get(&*old.name), &old.kind) {
        _ if folders_of(&old.name).any(|folder| writers.contains_key(folder)) => false,
        (None, Kind::Folder) => !gone.contains(&*old.name) || new_folders.contains(&*old.name),
        (None, _) => !gone.contains(&*old.name) && !new_folders.contains(&*old.name),
        (Some(_), Kind::Folder) => false,
        // Each node's copy stays until that node replaces it, or the job changes size.
        (Some(nodes), _) => {
            let is_of_this_size = base.size == case.size && old.written >= base.size_since;
            (is_of_this_size || old.is_log)
                && !nodes.contains(&old.node)
                && !gone.contains(&*old.name)
        }
    };
    let mut entries = Vec::from_iter(base.entries.iter().filter(stays).cloned());

    let mut holding: HashSet<_> = entries.iter().flat_map(|it| folders_of(&it.name)).collect();
    holding.extend(new_folders);
    let numbered = case.saves.iter().zip(&verdict.is_whole);
    let unfinished = numbered.filter(|(save, is_whole)| save.id.is_some() && !**is_whole);
    let unfinished: HashSet<_> = unfinished.flat_map(|(save, _)| &save.members).collect();
    let folders = changes.iter().enumerate().filter(|(at, change)| {
        let is_plain = verdict.is_at_rest && !unfinished.contains(at) && !change.is_temporary();
        change.entry.kind == Kind::Folder
            && !writers.contains_key(&*change.entry.name)
            && (holding.contains(&*change.entry.name)
                || (is_plain && !gone.contains(&*change.entry.name)))
    });
    let folders = Vec::from_iter(folders.map(|(_, change)| stamp(&change.entry)));
    drop((holding, writers));
    accepted.extend(folders);

    entries.extend(accepted.iter().cloned());
    // A folder has one entry: the newest, and of those the lowest node's.
    entries.sort_by(|a, b| match a.kind {
        Kind::Folder if a.name == b.name => (b.written, a.node).cmp(&(a.written, b.node)),
        _ => (&a.name, a.node).cmp(&(&b.name, b.node)),
    });
    entries.dedup_by(|later, first| later.name == first.name && first.kind == Kind::Folder);

    let has_save = !verdict.accepted.is_empty();
    let is_resized = has_save && base.size != case.size;
    let is_state = |&at: &usize| may_hold_state(&changes[at].entry.name);
    let has_numbered =
        case.saves.iter().zip(&verdict.is_whole).any(|(it, is_whole)| *is_whole && it.id.is_some());
    let is_news = has_numbered
        || verdict.accepted.iter().any(is_state)
        || (has_save && newest(case.base).is_none());
    let snapshot = Snapshot {
        lineage: base.lineage,
        sequence,
        taken: if is_news || base.taken == 0 { now } else { base.taken },
        size: if has_save { case.size } else { base.size },
        size_since: if is_resized { sequence } else { base.size_since },
        entries,
    };
    let is_left =
        |name: &&str| snapshot.entries.binary_search_by(|it| (*it.name).cmp(name)).is_err();
    let removed = Vec::from_iter(gone.iter().copied().filter(is_left).map(String::from));
    Advance {
        catalog: Catalog::new(snapshot),
        accepted,
        removed,
        discarded: skipped(case, verdict),
    }
}

/// Of the saves that have just been found whole.
fn front<'c>(case: &'c Case, verdict: &Verdict) -> Front<'c> {
    Front::of(case.saves.iter().zip(&verdict.is_whole).filter(|it| *it.1).map(|it| &it.0.id))
}

/// The names that leave the snapshot. A save that one node has removed goes with all nodes' files.
fn gone<'a>(case: &Case<'a>, verdict: &Verdict) -> HashSet<&'a str> {
    let (base, sight) = (case.base, case.sight);
    let deleted: HashSet<_> = sight.deleted.iter().map(|(node, name)| (*node, &**name)).collect();
    let names: HashSet<_> = deleted.iter().map(|&(_, name)| name).collect();
    // A node that has removed only some files from a folder means to keep the others.
    let thinned =
        deleted.iter().flat_map(|&(node, name)| folders_of(name).map(move |it| (node, it)));
    let thinned: HashSet<_> = thinned.filter(|it| !deleted.contains(it)).map(|it| it.1).collect();
    let is_in_removed_folder =
        |name: &str| folders_of(name).any(|it| names.contains(it) && !thinned.contains(it));
    let taken: HashSet<_> =
        verdict.accepted.iter().map(|&at| &sight.changes[at].entry.name).collect();
    let lagging =
        base.files(&None).filter(|it| it.points_to.is_some() && !taken.contains(&it.name));
    let lagging = Vec::from_iter(lagging.filter(|it| !names.contains(&*it.name)));

    let (mut gone, front) = (HashSet::new(), front(case, verdict));
    for (save, entries) in &base.saves {
        let all = || entries.iter().map(|&at| &base.snapshot.entries[at]);
        let is_removed = |it: &&Entry| names.contains(&*it.name) || is_in_removed_folder(&it.name);
        let is_wholly_removed = match save {
            Some(_) => {
                let has_deleted_all = |node| {
                    let mut own = base.files(save).filter(|entry| entry.node == node).peekable();
                    own.peek().is_some() && own.all(|it| deleted.contains(&(node, &*it.name)))
                };
                let mut deleters =
                    base.files(save).filter(|it| deleted.contains(&(it.node, &*it.name)));
                all().all(|entry| is_removed(&entry))
                    || (save.as_ref().is_some_and(|id| id.is_certain)
                        && has_deleted_all(0)
                        && deleters.all(|entry| has_deleted_all(entry.node)))
            }
            None => false,
        };

        let is_named = || lagging.iter().any(|pointer| base.is_named_by(save, pointer));
        if is_wholly_removed && (verdict.is_at_rest || (front.has_passed(save) && !is_named())) {
            gone.extend(all().map(|entry| &*entry.name));
        } else if verdict.is_at_rest && !(verdict.is_cut_off && save.is_some()) {
            gone.extend(all().filter(is_removed).map(|entry| &*entry.name));
        }
    }
    gone
}

fn skipped(case: &Case, verdict: &Verdict) -> Vec<Name> {
    let sight = case.sight;
    let whole = verdict.accepted.iter().map(|&at| sight.changes[at].age);
    let youngest = whole.min();
    if sight.vanished.is_empty() {
        return Vec::new();
    }
    let save_of = |name: &Name, kind| {
        save_of(name, kind, case.size.ranks).filter(|it| it.1 == name).map(|it| it.0)
    };
    let vanished = sight
        .vanished
        .iter()
        .flat_map(|name| [&Kind::Folder, &Kind::File].map(|kind| save_of(name, kind)));
    let (vanished, front) = (BTreeSet::from_iter(vanished.flatten()), front(case, verdict));
    let saves = case.saves.iter().zip(&verdict.is_whole).filter(|(save, is_whole)| {
        let is_rotated = |id: &SaveId| {
            id.is_certain
                && vanished.contains(id)
                && (front.has_passed(&save.id) || (save.is_remnant && verdict.is_over))
        };
        // Under a name that is used again, the files are of the next save.
        let is_older =
            save.files.iter().all(|file| youngest.is_none_or(|it| file.age > it) && !file.is_open);
        !**is_whole && is_older && save.id.as_ref().is_some_and(is_rotated)
    });
    let saves = saves.filter(|(save, _)| !case.base.saves.contains_key(&save.id));
    let members = saves.flat_map(|(save, _)| &save.members);
    members.map(|&at| sight.changes[at].entry.name.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::checkpoint::fixtures::{SIZE, catalog, listing, sight};
    use crate::data::checkpoint::judge::{QUIET, Writers, judge};
    use crate::data::checkpoint::naming::Rules;

    fn next(before: &str, changes: &str, writers: Writers, vanished: &[&str]) -> Advance {
        let (base, mut sight, rules) = (catalog(before), sight(changes, QUIET), Rules::default());
        sight.vanished = vanished.iter().map(|&name| name.into()).collect();
        let case = Case::new(&base, &sight, &rules, SIZE);
        advance(&case, &judge(&case, writers), Deletions::WithASave, 9)
    }

    #[test]
    fn the_scripts_rotation_is_followed_on_all_nodes() {
        for (before, changes, expected) in [
            ("s-1/a s-1/b@1", "s-2/a s-2/b@1 -s-1 -s-1/a", "s-2/a s-2/b@1"),
            (
                "step1-rank0 step1-rank1@1",
                "step2-rank0 step2-rank1@1 -step1-rank0",
                "step2-rank0 step2-rank1@1",
            ),
            // The leader keeps the weights, and the worker's folder was left empty.
            (
                "s-1/m s-1/o0 s-1/o1@1",
                "s-2/m s-2/o0 s-2/o1@1 -s-1/o0 -s-1/o1@1 -s-1@1",
                "s-1/m s-2/m s-2/o0 s-2/o1@1",
            ),
            // Deleting first, and saving much later.
            ("s-1/a.pt", "-s-1 -s-1/a.pt config.json", "config.json s-1/a.pt"),
            ("state.pt state.pt@1 notes", "state.pt state.pt@1 -notes@1", "state.pt state.pt@1"),
            ("a/b.pt", "-a/b.pt a", "a"),
            ("a", "a/b.pt@1", "a/b.pt@1"),
        ] {
            let next = next(before, changes, Writers::Succeeded, &[]);
            assert_eq!(listing(&next.catalog.snapshot.entries), expected, "{before} | {changes}");
        }
    }

    #[test]
    fn a_save_that_is_half_removed_or_still_named_stays_whole() {
        let old = "step1/a step1/b step1/DONE latest>step1";
        for changes in ["-step1/a", "-step1/a -step1/b -step1/DONE -step1"] {
            let next =
                next(old, &format!("step2/a step2/b step2/DONE {changes}"), Writers::Dead, &[]);
            assert_eq!(
                next.catalog
                    .snapshot
                    .entries
                    .iter()
                    .filter(|it| it.name.starts_with("step"))
                    .count(),
                8
            );
        }
    }

    #[test]
    fn a_rotation_that_was_cut_off_leaves_no_half_save() {
        for writers in [Writers::Interrupted { went_on: true }, Writers::LastResort] {
            let next = next("step1/a step1/b", "step2/a step2/b -step1/b", writers, &[]);
            assert_eq!(listing(&next.catalog.snapshot.entries), "step1/a step1/b step2/a step2/b");
        }
    }

    #[test]
    fn a_workers_part_of_a_save_that_was_never_judged_goes_too() {
        let changes = "step2/rank1@1 step3/rank0 step3/rank1@1 step3/DONE";
        let next = next("step1/rank0 step1/rank1@1 step1/DONE", changes, Writers::Dead, &["step2"]);
        assert_eq!(next.discarded, ["step2/rank1", "step2"]);
    }

    #[test]
    fn what_a_worker_has_left_of_a_removed_save_is_never_whole() {
        for (before, changes) in
            [("step3/a step3/b@1", "step2/b@1"), ("", "step2/b@1 step3/a step3/b@1")]
        {
            let next = next(before, changes, Writers::Succeeded, &["step2"]);
            assert_eq!(listing(&next.catalog.snapshot.entries), "step3/a step3/b@1");
            assert_eq!(next.discarded, ["step2/b", "step2"]);
        }
    }
}
