//! Keeps what a failed job left of a save from being mixed into a whole one in the store.

use std::collections::{HashMap, HashSet};

use super::markers::{is_marker, step_of};
use super::messages::{Entry, Name};
use super::saves::{Saves, without_digits};
use crate::data::store::split_key;

/// The files that must not take their paths. `entries` are sorted by name.
pub fn would_tear(entries: &[Entry], saves: &Saves, stored: &[Name]) -> Vec<Name> {
    let find = |name: &str| entries.binary_search_by(|entry| entry.name.as_str().cmp(name)).ok();
    // Each folder with a marker, and whether the job brings a successor for all of its markers.
    let mut is_renewed = HashMap::<&str, bool>::new();
    for marker in stored.iter().filter(|name| is_marker(split_key(name).1)) {
        *is_renewed.entry(split_key(marker).0).or_insert(true) &=
            find(marker).is_some_and(|own| !is_left_over(own, entries, saves));
    }
    for &marker in saves.markers.keys() {
        is_renewed.entry(split_key(&entries[marker].name).0).or_insert(true);
    }
    let marked_folder = |name: &str| {
        let mut folders = name.rmatch_indices('/').map(|(slash, _)| &name[..=slash]).chain([""]);
        folders.find_map(|folder| is_renewed.get_key_value(folder)).map(|(&folder, _)| folder)
    };

    // Files whose names differ only in a number are shards. A whole save rewrites all or none.
    let (mut rewritten, mut torn) = (HashMap::new(), HashSet::new());
    for name in stored {
        let Some(folder) = marked_folder(name) else { continue };
        let is_fresh = find(name).is_some_and(|own| entries[own].is_fresh);
        let inner = &name[folder.len()..];
        let (way, last) = split_key(inner);
        // What counts steps is kept whole, so that only the shards of one step are compared.
        let shape =
            |part: &str| step_of(part).map_or_else(|| without_digits(part), |_| part.into());
        let kind = (folder, Vec::from_iter(way.split('/').chain([last]).map(shape)));
        if *rewritten.entry(kind).or_insert(is_fresh) != is_fresh {
            torn.insert(folder);
        }
    }

    let in_store: HashSet<_> = stored.iter().collect();
    let tears = |entry: &&Entry| {
        marked_folder(&entry.name).is_some_and(|folder| match in_store.contains(&entry.name) {
            true => torn.contains(folder) || !is_renewed[folder],
            false => torn.contains(folder) && is_marker(split_key(&entry.name).1),
        })
    };
    entries.iter().filter(tears).map(|entry| entry.name.clone()).collect()
}

/// Whether a marker was left in a folder which the job then began to overwrite.
fn is_left_over(marker: usize, entries: &[Entry], saves: &Saves) -> bool {
    let Some(cover) = saves.markers.get(&marker) else { return true };
    let from_cover = &entries[entries.partition_point(|entry| entry.name < *cover)..];
    let mut covered = from_cover.iter().take_while(|entry| entry.name.starts_with(cover));
    !entries[marker].is_fresh && covered.any(|entry| entry.is_fresh)
}
