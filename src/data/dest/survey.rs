//! Compares what a destination holds with what it should hold.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;
use tracing::warn;

use super::manifest::{Entry, Line, Reader};
use super::record::Record;
use super::{DRAFT, Dest, MANIFEST, Wanted};
use crate::data::fault::Attempt;
use crate::data::folders::Folders;
use crate::data::session::Session;
use crate::data::source::{Id, Source};

/// What becomes of an object in the manifest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// It is whole, and is the wanted object with this index.
    Keep(usize),
    /// It came from a source that was not asked for this time, and stays.
    Foreign,
    Drop,
}

#[derive(Default)]
pub struct Survey {
    pub record: Option<Record>,
    pub fates: Vec<Fate>,
    /// For each wanted object, whether it is in place.
    present: Vec<bool>,
    /// By a hash of the path, to save memory: the last object that wrote each file or link.
    owners: HashMap<u64, usize>,
    folders_that_stay: HashSet<u64>,
    hasher: RandomState,
}

impl Survey {
    pub fn has(&self, wanted: usize) -> bool {
        self.present[wanted]
    }

    pub fn is_current(&self) -> bool {
        self.present.iter().all(|&present| present) && !self.fates.contains(&Fate::Drop)
    }

    pub fn fate(&self, object: usize) -> Fate {
        self.fates.get(object).copied().unwrap_or(Fate::Drop)
    }

    /// The fate of the object whose file is at `path` now.
    pub fn owner(&self, path: &Path) -> Option<Fate> {
        self.owners.get(&self.hasher.hash_one(path)).map(|&object| self.fate(object))
    }

    pub fn folder_stays(&self, path: &Path) -> bool {
        self.folders_that_stay.contains(&self.hasher.hash_one(path))
    }
}

impl Dest {
    pub fn survey(
        &self,
        session: &Session,
        sources: &[Arc<Source>],
        wanted: &Wanted,
    ) -> Attempt<Survey> {
        let mut survey = Survey {
            record: self.record()?,
            present: vec![false; wanted.len()],
            ..Survey::default()
        };
        let foreign = self.inspect(session, sources, wanted, &mut survey)?;
        let all = |test: fn(&Fate) -> bool| survey.fates.iter().all(test);
        let unchanged =
            all(|fate| matches!(fate, Fate::Keep(_))) && survey.fates.len() == wanted.len();
        if !unchanged && !all(|&fate| fate == Fate::Drop) {
            self.resolve_overlaps(&mut survey)?;
        }
        for fate in &survey.fates {
            if let Fate::Keep(index) = *fate {
                survey.present[index] = true;
            }
        }
        let names = survey
            .record
            .iter()
            .flat_map(|record| foreign.iter().filter_map(|id| record.sources.get(&id.to_string())));
        for name in names {
            warn!(
                "{} also holds files from an earlier source, {name}; they stay. \
                 If they are not wanted, choose a new destination, or empty this one first",
                self.path.display()
            );
        }
        Ok(survey)
    }

    /// Gives each object its fate, and returns the sources that were not asked for.
    fn inspect(
        &self,
        session: &Session,
        sources: &[Arc<Source>],
        wanted: &Wanted,
        survey: &mut Survey,
    ) -> Attempt<HashSet<Id>> {
        let mut manifest = Reader::open(&self.dir, MANIFEST)?;
        let mut folders = Folders::new(&self.dir);
        let (mut foreign, mut last_kept) = (HashSet::new(), None);
        // A path that is not as listed, unless a later line explains it.
        let mut suspects = HashMap::<PathBuf, usize>::new();
        while let Some(line) = manifest.next()? {
            session.check()?;
            match line {
                Line::Object { source, id } => {
                    let index = wanted
                        .get_index_of(&id)
                        .filter(|&index| survey.record.is_some() && Some(index) > last_kept);
                    last_kept = index.or(last_kept);
                    survey.fates.push(match index {
                        Some(index) => Fate::Keep(index),
                        None if sources.iter().any(|ours| ours.id == source) => Fate::Drop,
                        None => {
                            foreign.insert(source);
                            Fate::Foreign
                        }
                    });
                }
                Line::Entry(entry, path) => {
                    if !suspects.is_empty() && !matches!(entry, Entry::Folder(_)) {
                        suspects.remove(&path);
                    }
                    if matches!(survey.fates.last(), Some(Fate::Keep(_)))
                        && !is_as_listed(&mut folders, entry, &path)
                    {
                        suspects.insert(path, survey.fates.len() - 1);
                    }
                }
            }
        }
        suspects.into_values().for_each(|object| survey.fates[object] = Fate::Drop);
        Ok(foreign)
    }

    /// An object is not whole if one of its files was overwritten by an object that is not kept.
    fn resolve_overlaps(&self, survey: &mut Survey) -> Attempt<()> {
        let mut shared = Vec::new();
        let mut manifest = Reader::open(&self.dir, MANIFEST)?;
        while let Some((object, entry, path)) = manifest.next_entry()? {
            let key = survey.hasher.hash_one(&path);
            if !matches!(entry, Entry::Folder(_)) {
                shared.extend(survey.owners.insert(key, object).map(|earlier| (earlier, key)));
            } else if survey.fate(object) != Fate::Drop {
                survey.folders_that_stay.insert(key);
            }
        }
        // An owner comes later than those it overwrote, so its own fate is settled first.
        shared.sort_unstable();
        for (earlier, key) in shared.into_iter().rev() {
            let kept = |object| matches!(survey.fate(object), Fate::Keep(_));
            if kept(earlier) && !kept(survey.owners[&key]) {
                survey.fates[earlier] = Fate::Drop;
            }
        }
        Ok(())
    }

    /// Leaves the data as it is, flushing it if that is still owed.
    pub fn keep(&self, survey: &Survey) -> Attempt<()> {
        // What an interrupted run left is never read, so it may stay on a read-only volume.
        self.remove_work_folders(None);
        let _ = self.dir.remove_file(DRAFT);
        match &survey.record {
            Some(record) if self.flush && record.unflushed_in_boot.is_some() => {
                self.write_record(record.sources.clone())
            }
            _ => Ok(()),
        }
    }
}

fn is_as_listed(folders: &mut Folders, entry: Entry, path: &Path) -> bool {
    let Ok((folder, name)) = folders.find_parent(path) else { return false };
    let Ok(found) = fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW) else { return false };
    match (entry, found.st_mode & libc::S_IFMT) {
        (Entry::File { size }, libc::S_IFREG) => found.st_size as u64 == size,
        (Entry::Link, libc::S_IFLNK) | (Entry::Folder(_), libc::S_IFDIR) => true,
        _ => false,
    }
}
