//! Decides whose bytes take a path that several senders hold, and where the others' go.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::messages::{Entry, Name};

/// One sender's file.
pub struct Copy {
    pub sender: usize,
    pub entry: Entry,
}

/// Every path, with its copies: first the one that takes it.
pub struct Copies {
    pub paths: Vec<Vec<Copy>>,
    /// Paths that no copy may take, such as folders.
    reserved: HashSet<Name>,
    taken: HashSet<Name>,
}

impl Copies {
    /// `listings` are in order of precedence.
    pub fn of(listings: Vec<Vec<Entry>>) -> Self {
        let mut paths = BTreeMap::<Name, Vec<Copy>>::new();
        for (sender, listing) in listings.into_iter().enumerate() {
            for entry in listing {
                paths.entry(entry.name.clone()).or_default().push(Copy { sender, entry });
            }
        }
        let mut folders = HashSet::new();
        for (name, copies) in &mut paths {
            // A shard that was staged on every node, and saved anew on one, is that one's.
            copies.sort_by_key(|copy| !copy.entry.is_fresh);
            folders.extend(name.match_indices('/').map(|(slash, _)| name[..slash].to_owned()));
        }
        let taken = paths.keys().cloned().collect();
        Self { paths: paths.into_values().collect(), reserved: folders, taken }
    }

    /// Reserves the paths at which other outputs have put other files.
    pub fn yield_to(&mut self, others: &[Entry]) {
        for other in others {
            let ours = self.paths.binary_search_by(|copies| copies[0].entry.name.cmp(&other.name));
            let ours = ours.ok().map(|path| &self.paths[path][0].entry);
            if ours.is_none_or(|ours| (ours.size, ours.time) != (other.size, other.time)) {
                self.reserved.insert(other.name.clone());
            }
        }
    }

    /// The copies of a path that only their bytes can tell apart.
    pub fn same_sized(&self, path: usize) -> impl Iterator<Item = &Copy> {
        let mut sizes = HashMap::<u64, usize>::new();
        self.paths[path].iter().for_each(|copy| *sizes.entry(copy.entry.size).or_default() += 1);
        self.paths[path].iter().filter(move |copy| sizes[&copy.entry.size] > 1)
    }

    /// Who sends a path's distinct copies, and under which names.
    pub fn settle<'a>(
        &mut self,
        path: usize,
        hash_of: impl Fn(&Copy) -> Option<&'a str>,
        node_of: impl Fn(usize) -> &'a str,
    ) -> Vec<(usize, Name)> {
        let (mut seen, mut placed) = (HashSet::new(), Vec::new());
        for copy in &self.paths[path] {
            let (name, node) = (&copy.entry.name, node_of(copy.sender));
            if hash_of(copy).is_some_and(|hash| !seen.insert(hash)) {
                continue;
            }
            if placed.is_empty() && !self.reserved.contains(name) {
                placed.push((copy.sender, name.clone()));
                continue;
            }
            let numbered = (2..).map(|number| format!("{name}.{node}.{number}"));
            let mut names = [format!("{name}.{node}")].into_iter().chain(numbered);
            let free =
                names.find(|to| !self.reserved.contains(to) && self.taken.insert(to.clone()));
            placed.extend(free.map(|to| (copy.sender, to)));
        }
        placed
    }
}
