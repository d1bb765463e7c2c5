//! Brings all that is known of a destination into its books: what the first version of the format
//! left inside it, what lies beside it where the books are now inside, and the books of inner
//! destinations. The old books go last, so an interrupted takeover is simply done again.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Dest;
use super::books::{
    Books, CLAIMS, DRAFT, LOCK, MANIFEST, PLAN, RECORD, SETUP, WORK, holds_data, identity,
};
use super::lock::Waiting;
use super::manifest::{Entry, Line, Writer};
use super::nesting::nested;
use super::overlaps::Overlaps;
use super::record::{FIRST_SHARD, NAMELESS, Origin, Record};
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{Folders, Time, names_in};
use crate::data::id::Id;

const FIRST_WORK_PREFIX: &str = ".trainit-work-";

impl Dest {
    pub(super) fn open_books(&mut self, waiting: &Waiting) -> Fallible<()> {
        let root = self.path.canonicalize().reading(&self.path)?;
        let stored = if holds_data(&root) { self.books.record()? } else { Record::default() };
        if !self.books.is_writable() {
            self.record = stored;
            if self.books.has_outlived(&self.record, &root) {
                self.record = Record::default();
            }
            return Ok(());
        }
        if self.books.has_outlived(&stored, &root) {
            self.books.remove(MANIFEST)?;
            self.books.remove(FIRST_SHARD)?;
            self.books.remove_folder(SETUP);
        } else {
            self.record = stored;
        }
        let is_old = !self.record.is_of_this_version();
        if is_old && self.books.has(MANIFEST) {
            let mut draft = Writer::new(self.books.draft()?)?;
            let (here, none) = (Path::new(""), HashSet::new());
            let origins = self.transcribe(&self.books, &self.record, here, &none, &mut draft)?;
            self.books.adopt_draft(draft.finish()?, MANIFEST, true)?;
            self.record.origins = origins.into_iter().collect();
        }
        let identities = || (identity(&root), identity(&self.books.path(LOCK)));
        if is_old || identities() != (self.record.folder.clone(), self.record.lock.clone()) {
            // In a container, a folder of the image is born again when it is first changed.
            let found = root.metadata().reading(&root)?;
            Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 }.stamp(&self.dir);
            (self.record.folder, self.record.lock) = identities();
            self.save_record(self.record.complete)?;
        }
        if is_old && !self.books.is_beside {
            remove_first_version(&self.books)?;
        }
        self.take_over(Path::new(""), waiting)
    }

    /// Takes over the books that an inner destination had while it was staged alone.
    pub fn take_over_inner(
        &mut self,
        under: &Path,
        patience: std::time::Duration,
        check: impl Fn() -> Fallible<()>,
    ) -> Fallible<()> {
        if under.as_os_str().is_empty() || !self.books.is_writable() {
            return Ok(());
        }
        self.take_over(under, &Waiting { path: &self.path.join(under), patience, check: &check })
    }

    fn take_over(&mut self, under: &Path, waiting: &Waiting) -> Fallible<()> {
        let folder = self.path.join(under).canonicalize().reading(&self.path)?;
        for other in [Books::inside(&folder).ok(), Books::beside(&folder)].into_iter().flatten() {
            let is_there = [LOCK, RECORD, MANIFEST].iter().any(|name| other.has(name));
            // Books that cannot be removed are read only once.
            let is_spent = !other.is_writable() && self.books.has(MANIFEST);
            if !is_there || is_spent || other.path(LOCK) == self.books.path(LOCK) {
                continue;
            }
            let _lock = waiting.lock_books(&other)?;
            let theirs = other.record()?;
            if other.has(MANIFEST) && !other.has_outlived(&theirs, &folder) {
                self.absorb(&other, &theirs, under)?;
            }
            if other.is_writable() {
                other.remove(MANIFEST)?;
                other.remove_folder(WORK);
                if !other.is_beside {
                    remove_first_version(&other)?;
                }
                [RECORD, DRAFT, PLAN, CLAIMS, LOCK]
                    .iter()
                    .try_for_each(|name| other.remove(name))?;
            }
        }
        Ok(())
    }

    fn absorb(&mut self, other: &Books, theirs: &Record, under: &Path) -> Fallible<()> {
        let ours = self.books.list(MANIFEST)?.objects()?;
        let known = ours.iter().map(|&(_, id)| id).filter(|&id| id != Id::default()).collect();
        let mut plan = Writer::new(self.books.create(PLAN)?)?;
        let origins = self.transcribe(other, theirs, under, &known, &mut plan)?;
        self.copy_manifest(|_| true, &mut plan)?;
        plan.finish()?.sync_all().writing(self.books.path(PLAN))?;

        for (id, origin) in origins {
            let keepers = origin.keepers.clone();
            self.record.origins.entry(id).or_insert(origin).keepers.extend(keepers);
        }
        if ours.is_empty() {
            (self.record.complete, self.record.unflushed_in_boot) = (true, None);
        }
        if theirs.is_trusted() && self.record.unflushed_in_boot.is_none() {
            self.record.unflushed_in_boot = theirs.unflushed_in_boot.clone();
        }
        self.save_record(true)?;
        self.books.rename(PLAN, MANIFEST)?;
        // The old books must not be gone from the disk before these are on it.
        let _ = nix::unistd::fsync(&self.books.dir);
        Ok(())
    }

    /// Lists the objects of other books, but for the `known` ones, and returns their sources.
    fn transcribe(
        &self,
        books: &Books,
        record: &Record,
        under: &Path,
        known: &HashSet<Id>,
        list: &mut Writer,
    ) -> Fallible<HashMap<String, Origin>> {
        let objects = books.list(MANIFEST)?.objects()?;
        let is_trusted = record.is_trusted();
        let vouched = |id| match is_trusted && id != Id::default() {
            true => nested(id, under),
            false => Id::default(),
        };
        let last_writers = last_writers(books, objects.len())?;
        let (mut manifest, mut folders) = (books.list(MANIFEST)?, Folders::new(&self.dir));
        let (mut read, mut is_known, mut overlays) = (0, false, HashSet::new());
        while let Some(line) = manifest.next()? {
            let (entry, path) = match line {
                Line::Object { source, id } => {
                    (read, is_known) = (read + 1, known.contains(&vouched(id)));
                    if !is_known {
                        list.object(nested(source, under), vouched(id))?;
                    }
                    continue;
                }
                Line::Entry(..) if is_known => continue,
                Line::Entry(entry, path) => (entry, path),
            };
            let later = last_writers.get(&path).filter(|&&(last, _)| last >= read);
            let path = under.join(path);
            let entry = match (entry, later) {
                (Entry::Covered { by }, _) => Entry::Covered { by: vouched(by) },
                _ if !entry.is_vague() => entry,
                (_, Some(&(last, theirs))) => {
                    // Files of unequal size differ, so only an overlay may keep them this way.
                    overlays.extend((!entry.has_shape_of(theirs)).then_some(objects[last].0));
                    Entry::Covered { by: vouched(objects[last].1) }
                }
                // A file of the listed size counts as unchanged, and from now on its time does too.
                (_, None) => {
                    let found = Entry::at(&mut folders, &path).ok().flatten();
                    found.filter(|&found| entry.describes(found)).unwrap_or(entry)
                }
            };
            list.entry(entry, &path)?;
        }

        let checkouts = record.origins().filter(|(_, origin)| origin.is_checkout);
        let sources = objects.iter().map(|&(source, _)| source).chain(checkouts.map(|(id, _)| id));
        let origin = |source| {
            let origin = record.origin(source).cloned();
            let origin = origin.unwrap_or_else(|| Origin::of_unknown_keeper(NAMELESS));
            let under = under.iter().chain(&origin.under).collect();
            Origin { under, overlaid: origin.overlaid || overlays.contains(&source), ..origin }
        };
        let sources = sources.collect::<HashSet<_>>().into_iter();
        Ok(sources.map(|source| (nested(source, under).to_string(), origin(source))).collect())
    }
}

/// In the first version, of the objects that list one path the last has its file there.
fn last_writers(books: &Books, objects: usize) -> Fallible<HashMap<PathBuf, (usize, Entry)>> {
    let mut last = HashMap::new();
    if objects > 1 {
        let overlaps = Overlaps::among(|| Ok(vec![books.list(MANIFEST)?]))?;
        let mut manifest = books.list(MANIFEST)?;
        while let Some((object, entry, path)) = manifest.next_entry()? {
            if entry.is_vague() && overlaps.has(&path) {
                last.insert(path, (object, entry));
            }
        }
    }
    Ok(last)
}

fn remove_first_version(inside: &Books) -> Fallible<()> {
    let is_work = |name: &str| name.starts_with(FIRST_WORK_PREFIX);
    for name in names_in(&inside.dir).filter(|name| name.to_str().is_some_and(is_work)) {
        // It is never read, so it only wastes room.
        let _ = inside.dir.remove_dir_all(name);
    }
    inside.remove(FIRST_SHARD)
}
