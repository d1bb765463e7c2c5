//! Finds the saves in a folder's files, and the order in which the files may appear.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::markers::{is_marker, is_piece, points_at, step_of};
use super::messages::{Entry, Moment};
use crate::data::store::split_key;

/// Places in the list of all files.
pub type Files = Vec<usize>;

struct Save {
    files: Files,
    /// When it was written. Loose files that are added to it later do not count.
    time: Moment,
    /// The folder or the file that a pointer would call it by.
    name: String,
}

pub struct Saves {
    /// Each in the order of writing.
    pub newest_first: Vec<Files>,
    /// The markers, each with the folder that it vouches for: empty, or ending in a slash.
    pub markers: HashMap<usize, String>,
}

impl Saves {
    pub fn of(files: &[Entry]) -> Self {
        let mut finder = Finder { files, markers: HashMap::new() };
        let saves = finder.within("", (0..files.len()).collect());
        let in_order = |mut save: Save| {
            save.files.sort_by_key(|&file| (files[file].time, &files[file].name));
            save.files
        };
        Self { newest_first: saves.into_iter().map(in_order).collect(), markers: finder.markers }
    }

    /// Splits saves that go up together into waves, each of which waits for the one before. The
    /// last `one_by_one` files of each save get a wave each, in case one is a marker that is not
    /// known here. Known markers follow, the innermost first.
    pub fn waves(&self, files: &[Entry], saves: &[Files], one_by_one: usize) -> Vec<Files> {
        let mut from_the_end = vec![Files::new(); one_by_one + 1];
        let mut kinds = BTreeMap::<_, Files>::new();
        for save in saves {
            let (markers, plain): (Files, Files) =
                save.iter().partition(|file| self.markers.contains_key(file));
            for (place, &file) in plain.iter().enumerate() {
                from_the_end[(plain.len() - 1 - place).min(one_by_one)].push(file);
            }
            for marker in markers {
                let name = &files[marker].name;
                let kind = (name.matches('/').count(), without_digits(split_key(name).1));
                kinds.entry(kind).or_default().push(marker);
            }
        }
        let mut kinds = Vec::from_iter(kinds);
        kinds.sort_by_key(|((depth, _), markers)| {
            (Reverse(*depth), markers.iter().map(|&marker| files[marker].time).max())
        });
        let plain = from_the_end.into_iter().rev().filter(|wave| !wave.is_empty());
        plain.chain(kinds.into_iter().map(|(_, markers)| markers)).collect()
    }
}

struct Finder<'a> {
    files: &'a [Entry],
    markers: HashMap<usize, String>,
}

impl Finder<'_> {
    /// The saves among `members`, which are all that lies in `folder`, newest first.
    fn within(&mut self, folder: &str, members: Files) -> Vec<Save> {
        let files = self.files;
        let below = |file: usize| &files[file].name[folder.len()..];
        let (mut children, mut loose, mut markers) =
            (BTreeMap::<&str, Files>::new(), Files::new(), Files::new());
        for &file in &members {
            match below(file).split_once('/') {
                Some((child, _)) => children.entry(child).or_default().push(file),
                None if is_marker(below(file)) => markers.push(file),
                None => loose.push(file),
            }
        }
        let pointed_at = |marker: usize, name: &str| {
            files[marker].points_to.as_ref().is_some_and(|text| points_at(text, name))
        };
        for &marker in &markers {
            let child = children.keys().find(|child| pointed_at(marker, child));
            let cover = child.map_or(folder.to_owned(), |child| format!("{folder}{child}/"));
            self.markers.insert(marker, cover);
        }

        let own_name = split_key(folder.trim_end_matches('/')).1;
        let step_folders = children.keys().filter(|child| step_of(child).is_some()).count();
        let mut is_series = (step_folders > 0 && children.len() > 1) || are_alike(&children, below);
        let mut saves = Vec::new();
        for (child, members) in children {
            let inner = self.within(&format!("{folder}{child}/"), members);
            is_series |= inner.len() > 1;
            saves.extend(inner.into_iter().map(|save| Save { name: child.into(), ..save }));
        }
        let mut steps = BTreeMap::<u64, Files>::new();
        for &file in &loose {
            step_of(below(file)).into_iter().for_each(|n| steps.entry(n).or_default().push(file));
        }
        if steps.len() > 1 {
            is_series = true;
            loose.retain(|&file| step_of(below(file)).is_none());
            saves.extend(steps.into_values().map(|flat| self.save(below(flat[0]), flat)));
        }
        // `checkpoint-5` is one save, however alike its `model` and `optimizer` look.
        if !is_series || (step_of(own_name).is_some() && step_folders < 2) {
            return vec![self.save(own_name, members)];
        }

        saves.sort_by_key(|save| Reverse((save.time, step_of(&save.name))));
        // A loose file may vouch for the save before it, and so must not overtake that.
        let mut earliest = Files::new();
        for file in loose {
            let before = saves.partition_point(|save| save.time > files[file].time);
            saves.get_mut(before).map_or(&mut earliest, |save| &mut save.files).push(file);
        }
        if !earliest.is_empty() {
            saves.push(self.save("", earliest));
        }
        for marker in markers {
            let named = saves.iter().rposition(|save| pointed_at(marker, &save.name));
            let last = named.unwrap_or(saves.len() - 1);
            saves[last].files.push(marker);
        }
        saves
    }

    fn save(&self, name: &str, files: Files) -> Save {
        let time = files.iter().map(|&file| self.files[file].time).max().unwrap_or(0);
        Save { files, time, name: name.into() }
    }
}

/// Whether two folders look like two versions of one thing: by their names, or their files' names.
fn are_alike<'n>(children: &BTreeMap<&str, Files>, below: impl Fn(usize) -> &'n str) -> bool {
    let (mut stems, mut contents) = (HashSet::new(), HashSet::new());
    children.iter().filter(|(child, _)| !is_piece(child)).any(|(child, files)| {
        !stems.insert(without_digits(child))
            || files.iter().any(|&file| !contents.insert(&below(file)[child.len()..]))
    })
}

pub fn without_digits(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// `written` is in the order of writing, with `name>text` for a pointer.
    fn entries(written: &str) -> Vec<Entry> {
        let entry = |(time, word): (usize, &str)| {
            let (name, text) =
                word.split_once('>').map_or((word, None), |(a, b)| (a, Some(b.into())));
            Entry { name: name.into(), time: time as Moment, points_to: text, ..Entry::default() }
        };
        written.split_whitespace().enumerate().map(entry).collect()
    }

    fn order(written: &str) -> String {
        let files = entries(written);
        let saves = Saves::of(&files);
        let waves = saves.newest_first.chunks(1).flat_map(|save| saves.waves(&files, save, 32));
        Vec::from_iter(waves.flatten().map(|file| files[file].name.as_str())).join(" ")
    }

    #[test]
    fn the_newest_save_goes_first_and_its_markers_last() {
        for (written, published) in [
            ("model optimizer manifest", "model optimizer manifest"),
            ("weights/a optimizer/b manifest", "weights/a optimizer/b manifest"),
            ("c/trainer_state.json c/rng_state_1.pth", "c/rng_state_1.pth c/trainer_state.json"),
            ("old/model old/ok new/model new/ok", "new/model new/ok old/model old/ok"),
            ("args step1/a step2/b final", "step2/b final step1/a args"),
            ("ckpt-1.pt ckpt-2.pt", "ckpt-2.pt ckpt-1.pt"),
            ("r/9/a r/10/b notes/n", "notes/n r/10/b r/9/a"),
            (
                "global_step1/a global_step2/a latest>global_step2 global_step2/b",
                "global_step2/a global_step2/b latest global_step1/a",
            ),
            (
                "iter_01/mp_rank_0/w iter_01/mp_rank_1/w latest_checkpointed_iteration.txt>1 iter_02/w",
                "iter_02/w iter_01/mp_rank_0/w iter_01/mp_rank_1/w latest_checkpointed_iteration.txt",
            ),
            ("step1/a latest>gone step2/a", "step2/a step1/a latest"),
            (
                "step5/m/0 step5/m/.metadata step5/o/0 step5/o/.metadata step5/trainer_state.json",
                "step5/m/0 step5/o/0 step5/m/.metadata step5/o/.metadata step5/trainer_state.json",
            ),
            (
                "ckpt-1.index ckpt-2.data-0-of-1 ckpt-2.index checkpoint>ckpt-2",
                "ckpt-2.data-0-of-1 ckpt-2.index checkpoint ckpt-1.index",
            ),
        ] {
            assert_eq!(order(written), published);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_file_goes_once_and_no_marker_before_what_it_vouches_for(
            names in proptest::collection::hash_set(
                "((step[12]|a|b|rank[01])/){0,3}(w|x|model[34]|DONE|\\.metadata|latest>step[12])",
                1..25,
            ).prop_map(|names| {
                let mut names = Vec::from_iter(names);
                names.sort();
                names.dedup_by_key(|name| name.split('>').next().map(String::from));
                names
            }).prop_shuffle(),
            together in 1..4usize,
            one_by_one in 0..4usize,
        ) {
            let files = entries(&names.join(" "));
            let saves = Saves::of(&files);
            let batches = saves.newest_first.chunks(together);
            let mut wave_of = HashMap::new();
            for (wave, members) in batches.flat_map(|b| saves.waves(&files, b, one_by_one)).enumerate() {
                for file in members {
                    prop_assert!(wave_of.insert(file, wave).is_none());
                }
            }
            prop_assert_eq!(wave_of.len(), files.len());
            for (marker, cover) in &saves.markers {
                let folder = split_key(&files[*marker].name).0;
                for (file, entry) in files.iter().enumerate() {
                    let is_peer = saves.markers.contains_key(&file) && split_key(&entry.name).0 == folder;
                    if entry.name.starts_with(cover) && !is_peer {
                        prop_assert!(wave_of[&file] < wave_of[marker], "{} {}", entry.name, cover);
                    }
                }
            }
        }
    }
}
