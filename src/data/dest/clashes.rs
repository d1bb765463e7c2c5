//! Notices archives of one source that overwrite each other's files, which is seldom meant.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use tracing::warn;

use super::manifest::{Entry, Line, Reader};
use super::{Dest, MANIFEST, Wanted};
use crate::data::fault::{Attempt, shown};
use crate::data::source::Item;

/// Bounds the memory. Archives that clash mostly do so from their first files on.
const MOST_REMEMBERED: usize = 100_000;

impl Dest {
    pub(super) fn warn_of_clashes(&self, wanted: &Wanted) -> Attempt<()> {
        let (hasher, mut givers) = (RandomState::new(), HashMap::<u64, &Item>::new());
        let (mut current, mut first, mut count) = (None, None, 0u64);
        let mut manifest = Reader::open(&self.dir, MANIFEST)?;
        while let Some(line) = manifest.next()? {
            match (line, current) {
                (Line::Object { id, .. }, _) => current = wanted.get(&id),
                (Line::Entry(Entry::Folder(_), _), _) | (_, None) => {}
                (Line::Entry(_, path), Some(item)) => {
                    let key = hasher.hash_one((item.source.id, &path));
                    if let Some(earlier) = givers.get(&key).filter(|giver| giver.id != item.id) {
                        count += 1;
                        first.get_or_insert((path, *earlier, item));
                    } else if givers.len() < MOST_REMEMBERED {
                        givers.insert(key, item);
                    }
                }
            }
        }
        if let Some((path, earlier, later)) = first {
            warn!(
                "{}: {} of {} replaces that of {} (at least {count} replaced in all); \
                 to keep both, put each archive in a folder of its own, or set `unpack` to `never`",
                later.source.name,
                shown(&path),
                shown(&later.object().name),
                shown(&earlier.object().name),
            );
        }
        Ok(())
    }
}
