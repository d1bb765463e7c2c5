//! Opens a destination, and migrates into its state all else that describes it: version 1's files
//! inside it, files beside it where the state is now inside, and the state of inner destinations.
//! The old files go last, so an interrupted migration is simply done again.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::asked::Asked;
use super::checkout;
use super::destination::Dest;
use super::lock::Waiting;
use super::manifest::{Entry, Line, Writer};
use super::nesting::{inner_destinations, nested};
use super::overlaps::Overlaps;
use super::record::{NAMELESS, Sources, StagedSource, StagingRecord, VERSION};
use super::state::{DRAFT, LOCK, MANIFEST, PLAN, RECORD, SETUP, USAGE, V1_SHARD, WORK};
use super::state::{StateFiles, holds_data, identity};
use super::usage::Usage;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{self, Folders, Time, is_local, names_in};
use crate::data::id::Id;
use crate::os::host::boot_id;

const V1_WORK_PREFIX: &str = ".trainit-work-";

pub fn open<'a>(
    path: &Path,
    flush: bool,
    timeout: Duration,
    check: impl Fn() -> Fallible<()> + 'a,
) -> Fallible<Dest<'a>> {
    let (dir, check) = (folders::open(path).writing(path)?, Box::new(check));
    let (state, _lock) = Waiting { path, timeout, check: &check }.lock()?;
    // Another host cannot tell whether this one has rebooted since.
    let flush = flush || boot_id().is_none() || !is_local(&dir);
    let (record, usage) = (StagingRecord::default(), Usage::open(&state));
    let mut dest =
        Dest { path: path.into(), flush, dir, state, record, usage, timeout, check, _lock };
    let (root, here) = (path.canonicalize().reading(path)?, Path::new(""));
    let stored = if holds_data(&root) { dest.state.record()? } else { StagingRecord::default() };
    let is_stale = dest.state.is_stale(&stored, &root);
    if !is_stale {
        dest.record = stored;
    }
    if !dest.state.is_writable() {
        return Ok(dest);
    }
    if is_stale {
        dest.state.remove(&[MANIFEST, V1_SHARD])?;
        dest.state.remove_folder(SETUP);
    }
    let is_old = dest.record.version != VERSION;
    if is_old && dest.state.has(MANIFEST) {
        dest.record.sources = dest.state.write_list(MANIFEST, true, |list| {
            convert(&dest, &dest.state, &dest.record, here, &HashSet::new(), list)
        })?;
    }
    let identities = || (identity(&root), identity(&dest.state.path(LOCK)));
    if is_old || identities() != (dest.record.folder.clone(), dest.record.lock.clone()) {
        // An overlay file system gives a folder of the image a new identity at its first change.
        let found = root.metadata().reading(&root)?;
        Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 }.stamp(&dest.dir);
        (dest.record.folder, dest.record.lock) = identities();
        dest.save_record(dest.record.complete)?;
    }
    if is_old && !dest.state.is_beside {
        remove_v1_files(&dest.state)?;
    }
    merge_others(&mut dest, here, path).map(|()| dest)
}

/// Merges in the state that inner destinations had while they were staged alone.
pub fn merge_inner(dest: &mut Dest, asked: &Asked) -> Fallible<()> {
    for under in asked.places().into_iter().chain(inner_destinations(&dest.path)) {
        let path = dest.path.join(&under);
        if !under.as_os_str().is_empty() && dest.state.is_writable() {
            merge_others(dest, &under, &path)?;
        }
        checkout::migrate(&path);
    }
    Ok(())
}

/// `path` is the folder at `under`, as messages name it.
fn merge_others(dest: &mut Dest, under: &Path, path: &Path) -> Fallible<()> {
    let folder = path.canonicalize().reading(&dest.path)?;
    let others = [StateFiles::inside(&folder).ok(), StateFiles::beside(&folder)];
    for other in others.into_iter().flatten() {
        let is_there = [LOCK, RECORD, MANIFEST].iter().any(|name| other.has(name));
        // Files that cannot be removed are read only once.
        let was_merged = !other.is_writable() && dest.state.has(MANIFEST);
        if !is_there || was_merged || other.path(LOCK) == dest.state.path(LOCK) {
            continue;
        }
        let _lock =
            Waiting { path, timeout: dest.timeout, check: &dest.check }.lock_state(&other)?;
        let theirs = other.record()?;
        if other.has(MANIFEST) && !other.is_stale(&theirs, &folder) {
            merge(dest, &other, &theirs, under)?;
        }
        if other.is_writable() {
            other.remove(&[MANIFEST])?;
            other.remove_folder(WORK);
            if !other.is_beside {
                remove_v1_files(&other)?;
            }
            other.remove(&[RECORD, DRAFT, PLAN, USAGE, LOCK])?;
        }
    }
    Ok(())
}

fn merge(
    dest: &mut Dest,
    other: &StateFiles,
    theirs: &StagingRecord,
    under: &Path,
) -> Fallible<()> {
    let ours = dest.state.manifest()?.objects()?;
    let known = ours.iter().map(|&(_, id)| id).filter(|&id| id != Id::default()).collect();
    let mut plan = dest.state.create_list(PLAN)?;
    let sources = convert(dest, other, theirs, under, &known, &mut plan)?;
    dest.state.manifest()?.copy_to(&mut plan, |_| true)?;
    plan.finish()?.sync_all().writing(dest.state.path(PLAN))?;

    for (id, staged) in sources {
        let kept_by = staged.kept_by.clone();
        dest.record.sources.entry(id).or_insert(staged).kept_by.extend(kept_by);
    }
    if ours.is_empty() {
        (dest.record.complete, dest.record.unflushed_in_boot) = (true, None);
    }
    if theirs.is_trusted() && dest.record.unflushed_in_boot.is_none() {
        dest.record.unflushed_in_boot = theirs.unflushed_in_boot.clone();
    }
    dest.save_record(true)?;
    dest.state.rename(PLAN, MANIFEST)?;
    // The old files must not be gone from the disk before these are on it.
    let _ = nix::unistd::fsync(&dest.state.dir);
    Ok(())
}

/// Writes another manifest's objects to `list`, except the `known` ones, and returns their sources.
fn convert(
    dest: &Dest,
    other: &StateFiles,
    record: &StagingRecord,
    under: &Path,
    known: &HashSet<Id>,
    list: &mut Writer,
) -> Fallible<Sources> {
    let (objects, is_trusted) = (other.manifest()?.objects()?, record.is_trusted());
    // No wanted object has the default id, so one that gets it is fetched again.
    let new_id =
        |id| if is_trusted && id != Id::default() { nested(id, under) } else { Id::default() };
    let last_writers = last_writers(other, objects.len())?;
    let (mut manifest, mut folders) = (other.manifest()?, Folders::new(&dest.dir));
    let (mut is_known, mut overlays) = (false, HashSet::new());
    while let Some(line) = manifest.next()? {
        let (entry, path) = match line {
            Line::Object { source, id } => {
                is_known = known.contains(&new_id(id));
                if !is_known {
                    list.object(nested(source, under), new_id(id))?;
                }
                continue;
            }
            Line::Entry(..) if is_known => continue,
            Line::Entry(entry, path) => (entry, path),
        };
        let later = last_writers.get(&path).filter(|&&(last, _)| last > manifest.object());
        let path = under.join(path);
        let entry = match (entry, later) {
            (Entry::Covered { by }, _) => Entry::Covered { by: new_id(by) },
            _ if !entry.is_v1() => entry,
            (_, Some(&(last, theirs))) => {
                // Files of unequal size differ, so only an overlay may keep them this way.
                overlays.extend((!entry.has_shape_of(theirs)).then_some(objects[last].0));
                Entry::Covered { by: new_id(objects[last].1) }
            }
            // A file of the listed size counts as unchanged, and its present time is recorded.
            (_, None) => {
                let found = Entry::at(&mut folders, &path).ok().flatten();
                found.filter(|&found| entry.describes(found)).unwrap_or(entry)
            }
        };
        list.entry(entry, &path)?;
    }

    let checkouts = record.sources().filter(|(_, staged)| staged.is_checkout).map(|(id, _)| id);
    let sources: HashSet<_> = objects.iter().map(|&(source, _)| source).chain(checkouts).collect();
    let converted = |source| {
        let staged = record.source(source).cloned();
        let mut staged = staged.unwrap_or_else(|| StagedSource::kept_by_unknown(NAMELESS));
        staged.under = under.iter().chain(&staged.under).collect();
        staged.overlaid |= overlays.contains(&source);
        (nested(source, under).to_string(), staged)
    };
    Ok(sources.into_iter().map(converted).collect())
}

/// Where several objects list one path, version 1 left the last one's file there.
fn last_writers(state: &StateFiles, objects: usize) -> Fallible<HashMap<PathBuf, (usize, Entry)>> {
    let mut last = HashMap::new();
    if objects > 1 {
        let overlaps = Overlaps::among(|| Ok(vec![state.manifest()?]))?;
        let mut manifest = state.manifest()?;
        while let Some((object, entry, path)) = manifest.next_entry()? {
            if entry.is_v1() && overlaps.has(&path) {
                last.insert(path, (object, entry));
            }
        }
    }
    Ok(last)
}

fn remove_v1_files(inside: &StateFiles) -> Fallible<()> {
    let is_work = |name: &str| name.starts_with(V1_WORK_PREFIX);
    for name in names_in(&inside.dir).filter(|name| name.to_str().is_some_and(is_work)) {
        // It is never read, so it only wastes room.
        let _ = inside.dir.remove_dir_all(name);
    }
    inside.remove(&[V1_SHARD])
}
