//! Moves downloaded objects into place. Interrupted at any point, it leaves no record, and a
//! manifest that lists everything the next run may have to remove.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use cap_std::fs::{Dir, MetadataExt};
use nix::errno::Errno;
use nix::fcntl::renameat;

use super::manifest::{Entry, Line, Reader, Writer};
use super::survey::{Fate, Survey};
use super::work::{Work, names_in};
use super::{Dest, MANIFEST, Wanted};
use crate::data::archive::writers::replacing;
use crate::data::fault::{Attempt, OnDisk};
use crate::data::folders::{Folders, Time, make_folder, open_folder, set_mode};
use crate::data::session::Session;
use crate::data::source::{Id, Item, Source};
use crate::data::store::Kind;

impl Dest {
    pub fn publish(
        &self,
        session: &Session,
        work: &Work,
        survey: &Survey,
        sources: &[Arc<Source>],
        wanted: &Wanted,
    ) -> Attempt<()> {
        let mut draft = Writer::new(self.draft()?)?;
        self.list_foreign(survey, &mut draft)?;
        let archives = self.list_wanted(work, survey, sources, wanted, &mut draft)?;
        let draft = draft.finish()?;
        session.check()?;

        self.withdraw_record()?;
        self.remove_listed(MANIFEST, survey, || session.check())?;
        self.adopt_draft(draft, MANIFEST)?;
        if !archives.is_empty() && sources.iter().any(|source| source.objects.len() > 1) {
            self.warn_of_clashes(wanted)?;
        }
        let mut folders = Folders::new(&self.dir);
        for (index, item) in wanted.values().enumerate().filter(|&(index, _)| !survey.has(index)) {
            session.check()?;
            // Of two objects that give one path the later wins, also when only the earlier is new.
            let yields = |path: &Path| matches!(survey.owner(path), Some(Fate::Keep(later)) if later > index);
            if archives.binary_search(&index).is_ok() {
                self.move_tree(work, item, !survey.fates.is_empty(), yields)?;
            } else if !yields(&item.object().name) {
                move_object(work, &mut folders, item)
                    .writing(self.path.join(&item.object().name))?;
            }
        }
        self.remove_work_folders(None);
        self.finish_folders()?;
        session.check()?;

        let mut names = survey.record.clone().unwrap_or_default().sources;
        names.extend(sources.iter().map(|source| (source.id.to_string(), source.name.clone())));
        self.write_record(names)
    }

    fn list_foreign(&self, survey: &Survey, draft: &mut Writer) -> Attempt<()> {
        if !survey.fates.contains(&Fate::Foreign) {
            return Ok(());
        }
        let (mut old, mut fates, mut copying) =
            (Reader::open(&self.dir, MANIFEST)?, survey.fates.iter(), false);
        while let Some(line) = old.next()? {
            match line {
                Line::Object { source, id } => {
                    copying = fates.next() == Some(&Fate::Foreign);
                    if copying {
                        // The new record must not vouch for what the old one did not.
                        draft.object(
                            source,
                            if survey.record.is_some() { id } else { Id::default() },
                        )?;
                    }
                }
                Line::Entry(entry, path) if copying => draft.entry(entry, &path)?,
                Line::Entry(..) => {}
            }
        }
        Ok(())
    }

    /// Returns the indices of the new objects that were unpacked.
    fn list_wanted(
        &self,
        work: &Work,
        survey: &Survey,
        sources: &[Arc<Source>],
        wanted: &Wanted,
        draft: &mut Writer,
    ) -> Attempt<Vec<usize>> {
        let mut old = Reader::open(&self.dir, MANIFEST)?;
        let (mut next_old, mut archives) = (old.next_entry()?, Vec::new());
        let add_new = |draft: &mut Writer, entry, path: &Path| {
            if !matches!(entry, Entry::Folder(_)) {
                sources.iter().try_for_each(|source| source.store.refuse_to_overwrite(path))?;
            }
            draft.entry(entry, path)
        };
        for (index, item) in wanted.values().enumerate() {
            draft.object(item.source.id, item.id)?;
            let object = item.object();
            if survey.has(index) {
                // The kept objects are in the same order in both lists.
                while let Some((number, entry, path)) = &next_old {
                    match survey.fate(*number) {
                        Fate::Keep(kept) if kept > index => break,
                        Fate::Keep(_) => draft.entry(*entry, path)?,
                        Fate::Foreign | Fate::Drop => {}
                    }
                    next_old = old.next_entry()?;
                }
                continue;
            }
            let entry = match object.kind {
                Kind::Link(_) => Entry::Link,
                Kind::Folder => Entry::Folder(
                    object.mode.map(|mode| work.manner.modes.apply(mode)).zip(object.time),
                ),
                Kind::File => {
                    let found =
                        work.dir.symlink_metadata(item.id.to_string()).writing(&object.name)?;
                    if found.is_dir() {
                        archives.push(index);
                        let mut list = work.list(item)?;
                        while let Some((_, entry, path)) = list.next_entry()? {
                            add_new(draft, entry, &path)?;
                        }
                        continue;
                    }
                    Entry::File { size: found.len() }
                }
            };
            add_new(draft, entry, &object.name)?;
        }
        Ok(archives)
    }

    fn move_tree(
        &self,
        work: &Work,
        item: &Item,
        may_yield: bool,
        yields: impl Fn(&Path) -> bool,
    ) -> Attempt<()> {
        let tree = open_folder(&work.dir, work.take_apart(item)?.as_ref()).writing(&self.path)?;
        let mut list = work.list(item)?;
        while may_yield && let Some((_, _, path)) = list.next_entry()? {
            if yields(&path) {
                // The archive may name the path twice.
                let _ = tree.remove_file(path);
            }
        }
        merge(&tree, &self.dir, &self.path)
    }

    /// Sets the folders' modes and times, now that nothing more is put into them.
    fn finish_folders(&self) -> Attempt<()> {
        let (mut manifest, mut folders) =
            (Reader::open(&self.dir, MANIFEST)?, Folders::new(&self.dir));
        let mut finish = |path: &Path, mode, time: Time| {
            if let Ok(folder) = folders.find(path) {
                set_mode(folder, mode);
                time.stamp(folder);
            }
        };
        let mut closed = Vec::new();
        while let Some((_, entry, path)) = manifest.next_entry()? {
            match entry {
                Entry::Folder(Some((mode, time))) if mode & 0o500 == 0o500 => {
                    finish(&path, mode, time)
                }
                Entry::Folder(Some((mode, time))) => closed.push((path, mode, time)),
                _ => {}
            }
        }
        // A folder that its owner cannot enter comes after those inside it.
        closed.sort_by(|a, b| b.0.cmp(&a.0));
        closed.into_iter().for_each(|(path, mode, time)| finish(&path, mode, time));
        Ok(())
    }
}

fn move_object(work: &Work, folders: &mut Folders, item: &Item) -> io::Result<()> {
    let object = item.object();
    if object.kind == Kind::Folder {
        return folders.make(&object.name).map(drop);
    }
    let (folder, name) = folders.make_parent(&object.name)?;
    let Kind::Link(target) = &object.kind else {
        return move_file(&work.dir, item.id.to_string().as_ref(), folder, name);
    };
    if folder.symlink_metadata(name).is_ok_and(|found| found.is_dir()) {
        return Err(Errno::EISDIR.into());
    }
    replacing(folder, name, || folder.symlink_contents(target, name))?;
    object.time.inspect(|time| time.stamp_name(folder, name));
    Ok(())
}

/// Moves everything in `from` into `to`. A folder that is not there yet moves as a whole.
fn merge(from: &Dir, to: &Dir, shown: &Path) -> Attempt<()> {
    // Some file systems skip names when a folder changes while it is read.
    loop {
        let names: Vec<_> = names_in(from).take(4096).collect();
        if names.is_empty() {
            return match from.entries().and_then(|mut names| names.next().transpose()) {
                Ok(_) => Ok(()),
                Err(error) => Err(error).reading(shown),
            };
        }
        for name in names {
            let shown = shown.join(&name);
            if !from.symlink_metadata(&name).writing(&shown)?.is_dir() {
                move_file(from, &name, to, &name).writing(&shown)?;
            } else if to.symlink_metadata(&name).is_ok()
                || renameat(from, &*name, to, &*name).is_err()
            {
                let inner = open_folder(from, &name).writing(&shown)?;
                merge(&inner, &make_folder(to, &name).writing(&shown)?, &shown)?;
                from.remove_dir(&name).writing(&shown)?;
            }
        }
    }
}

fn move_file(from: &Dir, old: &OsStr, to: &Dir, new: &OsStr) -> io::Result<()> {
    match renameat(from, old, to, new) {
        Err(Errno::EXDEV) => {}
        result => return Ok(result?),
    }
    // Another volume is mounted inside the destination.
    let found = from.symlink_metadata(old)?;
    if found.is_symlink() {
        let target = from.read_link_contents(old)?;
        replacing(to, new, || to.symlink_contents(&target, new))?;
    } else {
        // A link of that name must not be written through; any other obstacle fails the copy.
        let _ = to.remove_file(new);
        from.copy(old, to, new)?;
        to.open(new).and_then(|copy| copy.sync_all())?;
    }
    Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 }.stamp_name(to, new);
    from.remove_file(old)
}
