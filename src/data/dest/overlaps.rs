//! Finds the paths that several lines of a list give, in memory that does not grow with the list.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use super::manifest::{Entry, Reader};
use crate::data::fault::Fallible;

/// Longer lists are read several times, for a share of their paths each time.
const MOST_AT_ONCE: usize = 2 << 20;
/// The bit of a hash that tells a file or link from a folder.
const LEAF: u64 = 1;

#[derive(Default)]
pub struct Overlaps {
    hasher: RandomState,
    found: HashSet<u64>,
}

impl Overlaps {
    /// Each file or link that another line gives too, or needs as a folder.
    pub fn among(lists: impl Fn() -> Fallible<Vec<Reader>>) -> Fallible<Self> {
        Self::in_shares(lists, MOST_AT_ONCE)
    }

    fn in_shares(lists: impl Fn() -> Fallible<Vec<Reader>>, most: usize) -> Fallible<Self> {
        let (mut overlaps, mut hashes) = (Self::default(), Vec::new());
        let (mut share, mut shares) = (0, 1);
        while share < shares {
            let mut count = 0;
            hashes.clear();
            overlaps.hash_all(lists()?, |hash| {
                count += 1;
                if (hash >> 1) % shares == share && (shares > 1 || count <= most) {
                    hashes.push(hash);
                }
            })?;
            if shares == 1 && count > most {
                shares = count.div_ceil(most) as u64;
                continue;
            }
            hashes.sort_unstable();
            let pairs = hashes.windows(2).filter(|pair| pair[0] | LEAF == pair[1]);
            overlaps.found.extend(pairs.map(|pair| pair[1]));
            share += 1;
        }
        Ok(overlaps)
    }

    fn hash_all(&self, lists: Vec<Reader>, mut add: impl FnMut(u64)) -> Fallible<()> {
        let mut last_parent = PathBuf::new();
        for mut list in lists {
            while let Some((_, entry, path)) = list.next_entry()? {
                match entry {
                    Entry::Covered { .. } => continue,
                    Entry::Folder(_) => add(self.hash(&path) & !LEAF),
                    _ => add(self.hash(&path)),
                }
                let parent = path.parent().unwrap_or(&path);
                if parent.as_os_str() != last_parent.as_os_str() {
                    let new = parent.ancestors().take_while(|&up| !last_parent.starts_with(up));
                    new.for_each(|folder| add(self.hash(folder) & !LEAF));
                    last_parent = parent.to_owned();
                }
            }
        }
        Ok(())
    }

    fn hash(&self, path: &Path) -> u64 {
        self.hasher.hash_one(path) | LEAF
    }

    pub fn is_empty(&self) -> bool {
        self.found.is_empty()
    }

    /// Very rarely it is also true of a path that only one line gives.
    pub fn has(&self, path: &Path) -> bool {
        !self.is_empty() && self.found.contains(&self.hash(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::dest::state::StateFiles;

    #[test]
    fn a_list_that_is_read_in_shares_gives_the_same_overlaps() {
        let dir = tempfile::tempdir().unwrap();
        let state = StateFiles::inside(dir.path()).unwrap();
        let mut list = state.create_list("list").unwrap();
        let mut paths: Vec<_> = (0..500).map(|n| format!("d{}/{n}", n % 7)).collect();
        paths.extend(["d0/0", "d2/499", "d3", "d1/1/below"].map(String::from));
        paths.iter().for_each(|path| list.entry(Entry::Link(None), path.as_ref()).unwrap());
        list.finish().unwrap();
        for most in [40, MOST_AT_ONCE] {
            let overlaps = Overlaps::in_shares(|| Ok(vec![state.list("list")?]), most).unwrap();
            let found = paths[..503].iter().filter(|path| overlaps.has(path.as_ref()));
            assert_eq!(Vec::from_iter(found), ["d0/0", "d1/1", "d2/499", "d0/0", "d2/499", "d3"]);
        }
    }
}
