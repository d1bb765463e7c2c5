//! Folders for unit tests, in a short notation.
//!
//! A file is `name`, with any of `@node`, `=size` and `>what it points to` after it. It is written
//! a moment after the one before. A `!` in front says that it is open, and `-` that it is gone.

use std::collections::BTreeSet;
use std::time::Duration;

use super::advance::{Deletions, advance};
use super::case::Case;
use super::judge::{Verdict, Writers};
use super::naming::{Rules, TRAINER_STATE, folders_of};
use super::saves::Catalog;
use super::sight::{Change, Check, Sight};
use crate::data::generation::{Entry, JobSize, Kind};

pub const SIZE: JobSize = JobSize { ranks: 2, folders: 2 };

pub fn sight(text: &str, still: Duration) -> Sight {
    let (mut sight, rules) =
        (Sight { still, ..Sight::of_none_yet() }, Rules::new(None, &[]).unwrap());
    let (words, mut folders) = (Vec::from_iter(text.split_whitespace()), BTreeSet::new());
    for (time, word) in words.iter().enumerate() {
        let (word, points_to) =
            word.split_once('>').map_or((*word, None), |(a, b)| (a, Some(b.into())));
        let number = |word: &'_ str, mark| {
            let split =
                word.rsplit_once(mark).and_then(|(a, b)| Some((a.to_owned(), b.parse().ok()?)));
            split.map_or((word.to_owned(), None), |(word, number): (_, u64)| (word, Some(number)))
        };
        let (word, size) = number(word, '=');
        let (word, node) = number(&word, '@');
        let (node, name) =
            (node.unwrap_or(0) as u32, word.trim_start_matches(['!', '-']).to_owned());
        if word.starts_with('-') {
            sight.deleted.push((node, name));
            continue;
        }
        folders.extend(folders_of(&name).map(|folder| (folder.to_owned(), node)));
        let is_intact = name.ends_with(TRAINER_STATE) || name.ends_with(".ckpt");
        let (size, is_log) = (size.unwrap_or(5), rules.is_log(name.as_ref()));
        sight.changes.push(Change {
            entry: Entry {
                name,
                node,
                size,
                time: time as i64,
                is_log,
                points_to,
                ..Entry::default()
            },
            check: if size == 0 {
                Check::CutShort
            } else if is_intact {
                Check::Intact
            } else {
                Check::Unknown
            },
            is_open: word.starts_with('!'),
            still,
            age: still + Duration::from_millis(100 * (words.len() - time) as u64),
        });
    }
    let folder = |(name, node)| Entry { name, node, kind: Kind::Folder, ..Entry::default() };
    sight.changes.extend(folders.into_iter().map(|it| Change {
        entry: folder(it),
        still,
        ..Change::default()
    }));
    sight
}

/// After these verdicts, which `|` separates. Each takes all that it names.
pub fn catalog(verdicts: &str) -> Catalog {
    catalog_after(Catalog::default(), verdicts)
}

pub fn catalog_after(start: Catalog, verdicts: &str) -> Catalog {
    let rules = Rules::default();
    verdicts.split('|').filter(|text| !text.trim().is_empty()).fold(start, |base, text| {
        let sight = sight(text, Duration::MAX / 2);
        let case = Case::new(&base, &sight, &rules, SIZE);
        let accepted = (0..sight.changes.len()).filter(|&at| sight.changes[at].is_data()).collect();
        let verdict = Verdict {
            is_whole: vec![true; case.saves.len()],
            accepted,
            is_at_rest: true,
            ..Verdict::default()
        };
        advance(&case, &verdict, Deletions::Always, base.snapshot.taken + 1).catalog
    })
}

/// Its files, with the node where that is not the first.
pub fn listing<'e>(entries: impl IntoIterator<Item = &'e Entry>) -> String {
    let files = entries.into_iter().filter(|entry| entry.kind != Kind::Folder);
    let show = |it: &Entry| {
        if it.node == 0 { it.name.clone() } else { format!("{}@{}", it.name, it.node) }
    };
    Vec::from_iter(BTreeSet::from_iter(files.map(show))).join(" ")
}

pub const ALIVE: Writers = Writers::Alive { is_hurried: false };
