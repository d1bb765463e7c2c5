//! Removes what a manifest lists and is still as listed, and nothing else.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cap_std::fs::MetadataExt;
use tracing::info;

use super::Dest;
use super::aside::Aside;
use super::books::{Books, CLAIMS, DRAFT, LOCK, MANIFEST, PLAN, RECORD, SETUP};
use super::checkout;
use super::manifest::{Entry, Line, Writer};
use super::nesting::root_of;
use super::overlaps::Overlaps;
use super::sources::Asked;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{Folders, set_mode};
use crate::data::id::Id;
use crate::data::request::Removal;

const PATIENCE: Duration = Duration::from_secs(60);
pub const CHANGED: &str = "has changed since it was staged";

/// Says why the checkout at a place in the destination must stay, if it must.
type ReasonToKeep = fn(&Dest, &Path) -> Option<String>;

pub fn remove(path: &Path, reason_to_keep: ReasonToKeep) -> Fallible<Removal> {
    let Ok(folder) = path.canonicalize() else { return remove_orphans(path) };
    let (root, under) = root_of(&folder, &[]);
    let books = Books::of(&root).reading(path)?;
    let inside = Books::inside(&root).reading(path)?;
    if [books, inside].iter().all(|books| !books.has(LOCK) && !books.has(MANIFEST)) {
        return Ok(Removal::Done);
    }
    let mut dest = Dest::lock(&root, true, PATIENCE, || Ok(()))?;
    let here = dest.record.origins().filter(|(_, origin)| origin.under == under);
    let sources: HashSet<_> = here.map(|(id, _)| id).collect();
    if sources.iter().any(|&source| dest.is_in_use(source)) {
        return Ok(Removal::Kept { reason: "a running job uses it".into() });
    }
    checkout::take_over(&folder);
    if checkout::is_ours(&folder) {
        if let Some(reason) = reason_to_keep(&dest, &under) {
            return Ok(Removal::Kept { reason });
        }
        dest.remove_checkout(&under, None)?;
    }
    dest.remove_work();
    dest.remove_sources(&sources, || Ok(()))?;
    if dest.record.origins.is_empty() {
        remove_books(&dest.books)?;
    }
    drop(dest);
    // It stays if the user has files in it, or if it is a mount point.
    let _ = std::fs::remove_dir(path);
    Ok(Removal::Done)
}

/// The destination is gone, but its books may still lie beside where it was.
fn remove_orphans(path: &Path) -> Fallible<Removal> {
    let books = std::path::absolute(path).ok().and_then(|path| Books::left_by(&path));
    books.filter(Books::is_writable).map_or(Ok(()), |books| remove_books(&books))?;
    Ok(Removal::Done)
}

fn remove_books(books: &Books) -> Fallible<()> {
    books.remove_folder(SETUP);
    books.remove_folder(super::books::WORK);
    [MANIFEST, RECORD, DRAFT, PLAN, CLAIMS, LOCK].iter().try_for_each(|name| books.remove(name))
}

/// Which lines of the manifest go.
pub struct Going<'a> {
    goes: &'a dyn Fn(usize, &Path) -> bool,
    /// The folders that stay, and the files that one object gives up but another has too.
    pub needed: HashSet<PathBuf>,
}

impl Going<'_> {
    pub fn has(&self, object: usize, entry: Entry, path: &Path) -> bool {
        !matches!(entry, Entry::Covered { .. })
            && (self.goes)(object, path)
            && !self.needed.contains(path)
    }
}

/// What a removal has left for its caller.
#[derive(Default)]
pub struct Remains {
    /// Staged files that are not as they were listed.
    pub changed: BTreeSet<PathBuf>,
    emptied: BTreeSet<PathBuf>,
}

impl Remains {
    fn note_folders_of(&mut self, entry: Entry, path: &Path) {
        for folder in path.ancestors().skip(usize::from(!entry.is_folder())) {
            if self.emptied.contains(folder) {
                break;
            }
            self.emptied.insert(folder.to_owned());
        }
    }
}

impl Dest {
    /// Removes the checkouts among the `unnamed` sources, or `all` of those sources, at once.
    pub fn remove_unnamed(
        &mut self,
        unnamed: &mut HashSet<Id>,
        all: bool,
        reason_to_keep: ReasonToKeep,
        check: impl Fn() -> Fallible<()>,
    ) -> Fallible<()> {
        let mut now = HashSet::new();
        for (id, origin) in self.record.origins().filter(|(id, _)| unnamed.contains(id)) {
            if origin.is_checkout && checkout::is_ours(&self.path.join(&origin.under)) {
                let reason = reason_to_keep(self, &origin.under);
                self.remove_checkout(&origin.under, reason)?;
            }
            now.extend((all || origin.is_checkout).then_some(id));
        }
        unnamed.retain(|id| !now.contains(id));
        self.announce_removal(&now);
        self.remove_sources(&now, check)
    }

    /// Those of the `unnamed` sources that were staged further out lose only the files in the
    /// asked destinations.
    pub fn vacate(
        &mut self,
        asked: &Asked,
        unnamed: &mut HashSet<Id>,
        check: impl Fn() -> Fallible<()>,
    ) -> Fallible<()> {
        let is_outer = |&id: &Id| self.record.origin(id).is_some_and(|it| !asked.is_in_scope(it));
        let outer: HashSet<_> = unnamed.extract_if(is_outer).collect();
        if outer.is_empty() {
            return Ok(());
        }
        self.announce_removal(&outer);
        let (objects, places) = (self.books.list(MANIFEST)?.objects()?, asked.places());
        let is_inside = |path: &Path| places.iter().any(|it| path.starts_with(it) && path != it);
        let goes = |number: usize, path: &Path| {
            objects.get(number).is_some_and(|it| outer.contains(&it.0)) && is_inside(path)
        };
        self.clear(&self.going(&goes, true)?, check)?;
        let (mut manifest, mut is_outer) = (self.books.list(MANIFEST)?, false);
        let mut draft = Writer::new(self.books.draft()?)?;
        while let Some(line) = manifest.next()? {
            match line {
                Line::Object { source, id } => {
                    is_outer = outer.contains(&source);
                    draft.object(source, id)?;
                }
                // No object has that id, so this one will be fetched again if it is wanted.
                Line::Entry(_, path) if is_outer && is_inside(&path) => {
                    draft.entry(Entry::Covered { by: Id::random() }, &path)?;
                }
                Line::Entry(entry, path) => draft.entry(entry, &path)?,
            }
        }
        self.books.adopt_draft(draft.finish()?, MANIFEST, true)
    }

    /// Removes the staged files that lie on a checkout's paths. Their sources put them back.
    pub fn uncover(&self, is_tracked: impl Fn(&Path) -> bool) -> Fallible<()> {
        let goes = |_, path: &Path| is_tracked(path);
        self.remove_listed(&self.going(&goes, false)?, &BTreeSet::new(), || Ok(())).map(drop)
    }

    fn clear(&self, going: &Going, check: impl Fn() -> Fallible<()>) -> Fallible<()> {
        let (remains, mut aside) =
            (self.remove_listed(going, &BTreeSet::new(), check)?, Aside::new(self));
        remains.changed.iter().try_for_each(|path| aside.take(path, CHANGED))?;
        self.remove_emptied(&remains, &going.needed);
        Ok(())
    }

    pub(super) fn announce_removal(&self, sources: &HashSet<Id>) {
        for &source in sources {
            let (name, path) = (self.record.name_of(source), self.path.display());
            info!("removing from {path} what an earlier job staged from {name}");
        }
    }

    /// The files go first, since that may be what makes room for the books on a full disk.
    fn remove_sources(
        &mut self,
        sources: &HashSet<Id>,
        check: impl Fn() -> Fallible<()>,
    ) -> Fallible<()> {
        if sources.is_empty() {
            return Ok(());
        }
        let objects = self.books.list(MANIFEST)?.objects()?;
        let goes = |number: usize| objects.get(number).is_none_or(|it| sources.contains(&it.0));
        let of_object = |number, _: &Path| goes(number);
        let going = self.going(&of_object, (0..objects.len()).any(|number| !goes(number)))?;
        self.clear(&going, check)?;
        sources.iter().for_each(|id| drop(self.record.origins.remove(&id.to_string())));
        if self.record.origins.is_empty() {
            return [MANIFEST, RECORD].iter().try_for_each(|name| self.books.remove(name));
        }
        let mut draft = Writer::new(self.books.draft()?)?;
        self.copy_manifest(|number| !goes(number), &mut draft)?;
        self.books.adopt_draft(draft.finish()?, MANIFEST, true)?;
        self.finish_folders()?;
        self.save_record(true)
    }

    /// With a reason to keep it, the checkout is set aside instead. Untracked files stay.
    fn remove_checkout(&self, under: &Path, reason: Option<String>) -> Fallible<()> {
        let (mut aside, mut remains) = (Aside::new(self), Remains::default());
        let why =
            reason.map(|reason| format!("is of a checkout that is not named now, and {reason}"));
        let (mut tracked, mut folders) =
            (checkout::tracked_files(&self.path.join(under))?, Folders::new(&self.dir));
        let shared = self.files_among(checkout::tracked_files(&self.path.join(under))?, under)?;
        while let Some((_, entry, path)) = tracked.next_entry()? {
            let path = under.join(path);
            remains.note_folders_of(entry, &path);
            match (Entry::at(&mut folders, &path).reading(self.path.join(&path))?, &why) {
                (None | Some(Entry::Folder(_)), _) => {}
                _ if shared.contains(&path) => {}
                (_, Some(why)) => aside.take(&path, why)?,
                (_, None) => self.unlink(&mut folders, &path)?,
            }
        }
        let repository = under.join(".git");
        match why {
            Some(why) => aside.take(&repository, &why)?,
            None => self.dir.remove_dir_all(&repository).writing(self.path.join(&repository))?,
        }
        self.remove_emptied(&remains, &HashSet::new());
        Ok(())
    }

    /// Those of a checkout's files that other sources have too.
    fn files_among(
        &self,
        mut tracked: super::manifest::Reader,
        under: &Path,
    ) -> Fallible<HashSet<PathBuf>> {
        let (mut names, mut shared) = (HashSet::new(), HashSet::new());
        while let Some((_, _, path)) = tracked.next_entry()? {
            names.insert(under.join(path));
        }
        let mut manifest = self.books.list(MANIFEST)?;
        while let Some((_, entry, path)) = manifest.next_entry()? {
            shared.extend(names.take(&path).filter(|_| !matches!(entry, Entry::Covered { .. })));
        }
        Ok(shared)
    }

    pub(super) fn going<'a>(
        &self,
        goes: &'a dyn Fn(usize, &Path) -> bool,
        some_stay: bool,
    ) -> Fallible<Going<'a>> {
        let mut needed = HashSet::new();
        if some_stay {
            let overlaps = Overlaps::among(|| Ok(vec![self.books.list(MANIFEST)?]))?;
            let mut manifest = self.books.list(MANIFEST)?;
            while let Some((object, entry, path)) = manifest.next_entry()? {
                let is_there = !matches!(entry, Entry::Covered { .. });
                if is_there && (entry.is_folder() || overlaps.has(&path)) && !goes(object, &path) {
                    needed.insert(path);
                }
            }
        }
        Ok(Going { goes, needed })
    }

    /// Removes the files that go, but for the `spared` ones and those that are the user's by now.
    /// Makes all listed folders writable on the way.
    pub(super) fn remove_listed(
        &self,
        going: &Going,
        spared: &BTreeSet<PathBuf>,
        check: impl Fn() -> Fallible<()>,
    ) -> Fallible<Remains> {
        let mut folders = Folders::new(&self.dir);
        let mut entries = self.books.list(MANIFEST)?;
        while let Some((_, entry, path)) = entries.next_entry()? {
            if matches!(entry, Entry::Folder(Some((mode, _))) if mode & 0o700 != 0o700)
                && let Ok(folder) = folders.find(&path)
                && let Ok(found) = folder.dir_metadata()
            {
                set_mode(folder, found.mode() | 0o700);
            }
        }

        let mut remains = Remains::default();
        let mut entries = self.books.list(MANIFEST)?;
        while let Some((object, entry, path)) = entries.next_entry()? {
            check()?;
            if !going.has(object, entry, &path) || entry.is_own() {
                continue;
            }
            remains.note_folders_of(entry, &path);
            if entry.is_folder() {
                continue;
            }
            match Entry::at(&mut folders, &path).reading(self.path.join(&path))? {
                // It is gone, or the user has put a folder in its place.
                None | Some(Entry::Folder(_)) => {}
                Some(found) if entry.describes(found) && !spared.contains(&path) => {
                    // An archive may name a path twice.
                    remains.changed.remove(&path);
                    self.unlink(&mut folders, &path)?;
                }
                Some(_) => drop(remains.changed.insert(path)),
            }
        }
        Ok(remains)
    }

    fn unlink(&self, folders: &mut Folders, path: &Path) -> Fallible<()> {
        let removed = folders.find_parent(path).and_then(|(folder, name)| folder.remove_file(name));
        removed.writing(self.path.join(path))
    }

    pub(super) fn remove_emptied(&self, remains: &Remains, needed: &HashSet<PathBuf>) {
        let mut folders = Folders::new(&self.dir);
        for path in remains.emptied.iter().rev().filter(|&path| !needed.contains(path)) {
            // One that still holds anything stays.
            let _ = folders.find_parent(path).and_then(|(folder, name)| folder.remove_dir(name));
        }
    }
}
