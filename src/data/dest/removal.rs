//! Removes what a manifest lists and is still as listed, and nothing else.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cap_std::fs::MetadataExt;
use tracing::info;

use super::asked::Asked;
use super::checkout;
use super::destination::Dest;
use super::manifest::{Entry, Line};
use super::nesting::root_of;
use super::open::open;
use super::overlaps::Overlaps;
use super::set_aside::SetAside;
use super::state::{DRAFT, LOCK, MANIFEST, PLAN, RECORD, SETUP, StateFiles, USAGE, WORK};
use super::work;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{Folders, set_mode};
use crate::data::id::Id;
use crate::data::names::is_hub_cache_folder;
use crate::data::request::Removal;

const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
pub const CHANGED: &str = "has changed since it was staged";

/// Says why the checkout in a folder must stay, if it must.
type ReasonToKeep = fn(&Path) -> Option<String>;

pub fn remove(path: &Path, reason_to_keep: ReasonToKeep) -> Fallible<Removal> {
    let Ok(folder) = path.canonicalize() else {
        // The destination is gone, but its state may still lie beside where it was.
        let state = std::path::absolute(path).ok().and_then(|path| StateFiles::left_by(&path));
        state.filter(StateFiles::is_writable).iter().try_for_each(remove_state)?;
        return Ok(Removal::Done);
    };
    let (root, under) = root_of(&folder, &[]);
    let states = [StateFiles::of(&root).reading(path)?, StateFiles::inside(&root).reading(path)?];
    if states.iter().all(|state| !state.has(LOCK) && !state.has(MANIFEST)) {
        // Another host that shares the folder may have been here first.
        let is_cache = is_hub_cache_folder(path) && folder.join("snapshots").is_dir();
        return Ok(if is_cache { left_in_hub_cache() } else { Removal::Done });
    }
    let mut dest = open(&root, true, LOCK_TIMEOUT, || Ok(()))?;
    let here = dest.record.sources().filter(|(_, staged)| staged.under == under);
    let sources: HashSet<_> = here.map(|(id, _)| id).collect();
    if sources.iter().any(|&source| dest.is_in_use(source)) {
        return Ok(Removal::Kept { reason: "a running job uses it".into() });
    }
    checkout::migrate(&folder);
    if checkout::is_ours(&folder) {
        if let Some(reason) = reason_to_keep(&folder) {
            return Ok(Removal::Kept { reason });
        }
        remove_checkout(&dest, &under, None)?;
    }
    let is_cache = sources.iter().any(|&source| dest.is_in_hub_cache(source));
    work::remove(&dest);
    remove_sources(&mut dest, &sources)?;
    if dest.record.sources.is_empty() {
        remove_state(&dest.state)?;
    }
    drop(dest);
    // It stays if the user has files in it, or if it is a mount point.
    let _ = std::fs::remove_dir(path);
    Ok(if is_cache { left_in_hub_cache() } else { Removal::Done })
}

fn left_in_hub_cache() -> Removal {
    Removal::Kept { reason: "it is in the hub's cache, which other programs use too".into() }
}

fn remove_state(state: &StateFiles) -> Fallible<()> {
    [SETUP, WORK].iter().for_each(|name| state.remove_folder(name));
    state.remove(&[MANIFEST, RECORD, DRAFT, PLAN, USAGE, LOCK])
}

/// Removes the checkouts among the `unnamed` sources, or `all` of those sources, at once.
pub fn remove_unnamed(
    dest: &mut Dest,
    unnamed: &mut HashSet<Id>,
    all: bool,
    reason_to_keep: ReasonToKeep,
) -> Fallible<()> {
    let mut now = HashSet::new();
    for (id, staged) in dest.record.sources().filter(|(id, _)| unnamed.contains(id)) {
        if staged.is_checkout && dest.has_checkout(&staged.under) {
            remove_checkout(dest, &staged.under, reason_to_keep(&dest.path.join(&staged.under)))?;
        }
        now.extend((all || staged.is_checkout).then_some(id));
    }
    unnamed.retain(|id| !now.contains(id));
    announce(dest, &now);
    remove_sources(dest, &now)
}

/// An `unnamed` source that was staged further out loses only its files in the asked destinations.
pub fn remove_from_outer(dest: &Dest, asked: &Asked, unnamed: &mut HashSet<Id>) -> Fallible<()> {
    let is_outer = |&id: &Id| dest.record.source(id).is_some_and(|it| !asked.is_in_scope(it));
    let outer: HashSet<_> = unnamed.extract_if(is_outer).collect();
    if outer.is_empty() {
        return Ok(());
    }
    announce(dest, &outer);
    let (objects, places) = (dest.state.manifest()?.objects()?, asked.places());
    let is_inside = |path: &Path| places.iter().any(|it| path.starts_with(it) && path != it);
    let goes = |number: usize, path: &Path| {
        objects.get(number).is_some_and(|it| outer.contains(&it.0)) && is_inside(path)
    };
    Selection::new(dest, &goes, true)?.clear(dest)?;
    let mut manifest = dest.state.manifest()?;
    dest.state.write_list(MANIFEST, true, |list| {
        while let Some(line) = manifest.next()? {
            match line {
                Line::Object { source, id } => list.object(source, id)?,
                // No object has that id, so this one will be fetched again if it is wanted.
                Line::Entry(_, path) if goes(manifest.object(), &path) => {
                    list.entry(Entry::Covered { by: Id::random() }, &path)?;
                }
                Line::Entry(entry, path) => list.entry(entry, &path)?,
            }
        }
        Ok(())
    })
}

/// Removes the staged files that lie on a checkout's paths. Their sources put them back.
pub fn remove_tracked(dest: &Dest, is_tracked: impl Fn(&Path) -> bool) -> Fallible<()> {
    let goes = |_, path: &Path| is_tracked(path);
    Selection::new(dest, &goes, false)?.remove_files(dest, &BTreeSet::new()).map(drop)
}

pub fn announce(dest: &Dest, sources: &HashSet<Id>) {
    for &source in sources.iter().filter(|&&source| !dest.is_in_hub_cache(source)) {
        let (name, path) = (dest.record.name_of(source), dest.path.display());
        info!("removing from {path} what an earlier job staged from {name}");
    }
}

/// The files go first, since that may be what makes room for the new manifest on a full disk.
fn remove_sources(dest: &mut Dest, sources: &HashSet<Id>) -> Fallible<()> {
    if sources.is_empty() {
        return Ok(());
    }
    let objects = dest.state.manifest()?.objects()?;
    let stays = |number: usize| objects.get(number).is_some_and(|it| !sources.contains(&it.0));
    let goes = |number, _: &Path| !stays(number);
    Selection::new(dest, &goes, (0..objects.len()).any(stays))?.clear(dest)?;
    dest.record.remove(sources);
    if dest.record.sources.is_empty() {
        return dest.state.remove(&[MANIFEST, RECORD]);
    }
    dest.state.write_list(MANIFEST, true, |list| dest.state.manifest()?.copy_to(list, stays))?;
    dest.finish_folders()?;
    dest.save_record(true)
}

/// With a reason to keep it, the checkout is set aside instead. Untracked files stay, and so do
/// those that another source has too.
fn remove_checkout(dest: &Dest, under: &Path, reason: Option<String>) -> Fallible<()> {
    let why = reason.map(|reason| format!("is of a checkout that is not named now, and {reason}"));
    let (mut own, mut emptied) = (BTreeSet::new(), Emptied::default());
    let mut tracked = checkout::tracked_files(&dest.path.join(under))?;
    while let Some((_, entry, path)) = tracked.next_entry()? {
        emptied.add(entry, &under.join(&path));
        own.insert(under.join(path));
    }
    let mut manifest = dest.state.manifest()?;
    while let Some((_, entry, path)) = manifest.next_entry()? {
        if !entry.is_covered() {
            own.remove(&path);
        }
    }
    let (mut aside, mut folders) = (SetAside::new(dest), Folders::new(&dest.dir));
    for path in own {
        match (dest.entry_at(&mut folders, &path)?, &why) {
            (None | Some(Entry::Folder(_)), _) => {}
            (_, Some(why)) => aside.take(&path, why)?,
            (_, None) => unlink(dest, &mut folders, &path)?,
        }
    }
    let repository = under.join(".git");
    match why {
        Some(why) => aside.take(&repository, &why)?,
        None => dest.dir.remove_dir_all(&repository).writing(dest.path.join(&repository))?,
    }
    emptied.remove(dest, &HashSet::new());
    Ok(())
}

fn unlink(dest: &Dest, folders: &mut Folders, path: &Path) -> Fallible<()> {
    let removed = folders.find_parent(path).and_then(|(folder, name)| folder.remove_file(name));
    removed.writing(dest.path.join(path))
}

/// The lines of the manifest that are to be removed.
pub struct Selection<'a> {
    goes: &'a dyn Fn(usize, &Path) -> bool,
    /// The folders that stay, and the files that one object gives up but another has too.
    pub needed: HashSet<PathBuf>,
}

impl<'a> Selection<'a> {
    pub fn new(
        dest: &Dest,
        goes: &'a dyn Fn(usize, &Path) -> bool,
        some_stay: bool,
    ) -> Fallible<Self> {
        let mut needed = HashSet::new();
        if some_stay {
            let overlaps = Overlaps::among(|| Ok(vec![dest.state.manifest()?]))?;
            let mut manifest = dest.state.manifest()?;
            while let Some((object, entry, path)) = manifest.next_entry()? {
                let is_shared = entry.is_folder() || (entry.is_leaf() && overlaps.has(&path));
                if is_shared && !goes(object, &path) {
                    needed.insert(path);
                }
            }
        }
        Ok(Self { goes, needed })
    }

    pub fn has(&self, object: usize, entry: Entry, path: &Path) -> bool {
        !entry.is_covered() && (self.goes)(object, path) && !self.needed.contains(path)
    }

    fn clear(&self, dest: &Dest) -> Fallible<()> {
        let (changed, emptied) = self.remove_files(dest, &BTreeSet::new())?;
        let mut aside = SetAside::new(dest);
        changed.iter().try_for_each(|path| aside.take(path, CHANGED))?;
        emptied.remove(dest, &self.needed);
        Ok(())
    }

    /// Makes all listed folders writable, and removes the selected files. Returns those that it
    /// has left because they are `spared` or have changed.
    pub fn remove_files(
        &self,
        dest: &Dest,
        spared: &BTreeSet<PathBuf>,
    ) -> Fallible<(BTreeSet<PathBuf>, Emptied)> {
        let (mut manifest, mut folders) = (dest.state.manifest()?, Folders::new(&dest.dir));
        while let Some((path, mode, _)) = manifest.next_folder()? {
            if mode & 0o700 != 0o700
                && let Ok(folder) = folders.find(&path)
                && let Ok(found) = folder.dir_metadata()
            {
                set_mode(folder, found.mode() | 0o700);
            }
        }

        let (mut left, mut emptied) = (BTreeSet::new(), Emptied::default());
        let (mut manifest, mut is_in_hub_cache) = (dest.state.manifest()?, false);
        while let Some(line) = manifest.next()? {
            (dest.check)()?;
            let (entry, path) = match line {
                Line::Entry(entry, path) => (entry, path),
                Line::Object { source, .. } => {
                    is_in_hub_cache = dest.is_in_hub_cache(source);
                    continue;
                }
            };
            if !self.has(manifest.object(), entry, &path) || entry.is_own() || is_in_hub_cache {
                continue;
            }
            emptied.add(entry, &path);
            if entry.is_folder() {
                continue;
            }
            match dest.entry_at(&mut folders, &path)? {
                // It is gone, or the user has put a folder in its place.
                None | Some(Entry::Folder(_)) => {}
                Some(found) if entry.describes(found) && !spared.contains(&path) => {
                    // An archive may name a path twice.
                    left.remove(&path);
                    unlink(dest, &mut folders, &path)?;
                }
                Some(_) => drop(left.insert(path)),
            }
        }
        Ok((left, emptied))
    }
}

/// The folders that a removal may have left empty.
#[derive(Default)]
pub struct Emptied(BTreeSet<PathBuf>);

impl Emptied {
    fn add(&mut self, entry: Entry, path: &Path) {
        for folder in path.ancestors().skip(usize::from(!entry.is_folder())) {
            if self.0.contains(folder) {
                break;
            }
            self.0.insert(folder.to_owned());
        }
    }

    pub fn remove(&self, dest: &Dest, needed: &HashSet<PathBuf>) {
        let mut folders = Folders::new(&dest.dir);
        for path in self.0.iter().rev().filter(|&path| !needed.contains(path)) {
            // One that still holds anything stays.
            let _ = folders.find_parent(path).and_then(|(folder, name)| folder.remove_dir(name));
        }
    }
}
