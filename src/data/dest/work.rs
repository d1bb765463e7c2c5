//! The hidden folder that objects are downloaded into. An object gets its id as its name only when
//! it is whole, so a later run in the same boot can take it from there.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use cap_std::fs::{Dir, MetadataExt as _, OpenOptions};
use nix::fcntl::renameat;

use super::manifest::{Reader, Writer};
use super::{Dest, WORK_PREFIX, Wanted};
use crate::data::fault::{Attempt, OnDisk};
use crate::data::folders::{Modes, make_folder};
use crate::data::source::{Id, Item};
use crate::error::Error;
use crate::host::boot_id;

const WRITEBACK_STEP: u64 = 8 << 20;

/// How files are written.
#[derive(Debug, Clone, Copy)]
pub struct Manner {
    pub modes: Modes,
    flush: bool,
}

impl Manner {
    /// Where a flush will follow, lets the disk start on a large file while the rest arrives.
    pub fn wrote(self, file: &File, range: Range<u64>) {
        let [start, end] = [range.start, range.end].map(|at| at - at % WRITEBACK_STEP);
        if self.flush && start < end {
            // SAFETY: the descriptor is open, and the call touches no memory. It is only a hint.
            unsafe {
                libc::sync_file_range(
                    file.as_raw_fd(),
                    start as i64,
                    (end - start) as i64,
                    libc::SYNC_FILE_RANGE_WRITE,
                );
            }
        }
    }
}

pub struct Work {
    pub manner: Manner,
    pub(super) dir: Dir,
    dest: Dir,
    fresh: bool,
}

fn work_name() -> String {
    format!("{WORK_PREFIX}{}", boot_id().unwrap_or_else(|| std::process::id().to_string()))
}

impl Dest {
    pub fn work(&self, wanted: &Wanted) -> Attempt<Work> {
        self.discard_unfinished(wanted);
        let name = work_name();
        let fresh = !self.dir.exists(&name);
        let dir = make_folder(&self.dir, name.as_ref()).writing(&self.path)?;
        // Asking for the umask would change it for a moment, for all threads.
        let probe = make_folder(&dir, "umask".as_ref()).and_then(|probe| probe.dir_metadata());
        let umask = !probe.writing(&self.path)?.mode() & 0o777;
        let modes = Modes { umask, exact: nix::unistd::geteuid().is_root() };
        let dest = self.dir.try_clone().writing(&self.path)?;
        Ok(Work { manner: Manner { modes, flush: self.flush }, dir, dest, fresh })
    }

    /// Frees the space of everything in a work folder but the wanted objects that are whole.
    /// What cannot be removed is never trusted, so it only wastes room.
    pub fn discard_unfinished(&self, wanted: &Wanted) {
        let name = work_name();
        self.remove_work_folders(Some(&name));
        let Ok(work) = self.dir.open_dir(&name) else { return };
        let useful = |name: &OsString| {
            let id = name
                .to_str()
                .and_then(|name| u128::from_str_radix(name.trim_end_matches(".list"), 16).ok());
            id.map(Id).is_some_and(|id| wanted.contains_key(&id) && work.exists(id.to_string()))
        };
        for name in names_in(&work).filter(|name| !useful(name)) {
            let _ = work.remove_file(&name).or_else(|_| work.remove_dir_all(&name));
        }
        let _ = self.dir.remove_dir(&name);
    }

    pub(super) fn remove_work_folders(&self, except: Option<&str>) {
        let is_work = |name: &OsString| name.as_encoded_bytes().starts_with(WORK_PREFIX.as_bytes());
        for name in names_in(&self.dir).filter(|name| is_work(name) && name.to_str() != except) {
            let _ = self.dir.remove_dir_all(name);
        }
    }
}

pub fn names_in(dir: &Dir) -> impl Iterator<Item = OsString> + use<> {
    dir.entries().into_iter().flatten().map_while(|entry| Some(entry.ok()?.file_name()))
}

impl Work {
    pub fn has(&self, item: &Item) -> bool {
        !self.fresh && self.dir.exists(item.id.to_string())
    }

    pub fn create_file(&self, item: &Item) -> Attempt<File> {
        let object = item.object();
        self.manner
            .modes
            .create(&self.dir, OsStr::new(&partial(item)), object.mode)
            .writing(&object.name)
    }

    pub fn finish_file(&self, item: &Item, file: &File) -> Attempt<()> {
        item.source.store.time(item.object()).inspect(|time| time.stamp(file));
        if self.manner.flush {
            // NFS reports a failed write when any descriptor of the file is closed, and only then.
            let copy =
                file.try_clone().map(std::os::fd::OwnedFd::from).writing(&item.object().name)?;
            nix::unistd::close(copy).writing(&item.object().name)?;
        }
        self.finish_tree(item)
    }

    /// A tree that mirrors the destination, and the list of what is in it.
    pub fn create_tree(&self, item: &Item) -> Attempt<(Dir, Writer)> {
        let root = make_folder(&self.dir, partial(item).as_ref()).writing(&item.object().name)?;
        let list = self.dir.create(list_name(item)).writing(&item.object().name)?;
        Ok((root, Writer::new(list.into_std())?))
    }

    pub fn finish_tree(&self, item: &Item) -> Attempt<()> {
        renameat(&self.dir, &*partial(item), &self.dir, &*item.id.to_string())
            .writing(&item.object().name)
    }

    pub(super) fn list(&self, item: &Item) -> Attempt<Reader> {
        Reader::open(&self.dir, &list_name(item))
    }

    /// Marks an object as no longer whole, since its files are about to be moved out.
    pub(super) fn take_apart(&self, item: &Item) -> Attempt<String> {
        let name = partial(item);
        renameat(&self.dir, &*item.id.to_string(), &self.dir, &*name)
            .writing(&item.object().name)?;
        Ok(name)
    }

    /// A file without a name, which disappears when it is closed.
    pub fn scratch_file(&self) -> Attempt<File> {
        let name = format!("{}.scratch", Id::random());
        let file =
            self.dir.open_with(&name, OpenOptions::new().read(true).write(true).create_new(true));
        file.and_then(|file| self.dir.remove_file(&name).map(|()| file.into_std())).writing(&name)
    }

    /// A file must not become a staged copy of itself, which could later be removed as stale.
    pub fn refuse_to_replace(&self, item: &Item, source: &File) -> Attempt<()> {
        let both = self.dest.symlink_metadata(&item.object().name).ok().zip(source.metadata().ok());
        if both.is_some_and(|(a, b)| (a.dev(), a.ino()) == (b.dev(), b.ino())) {
            let error = Error::settings("it is in the destination already");
            return Err(error.hint("choose another destination, or do not stage it").into());
        }
        Ok(())
    }
}

fn partial(item: &Item) -> String {
    format!("{}.part", item.id)
}

fn list_name(item: &Item) -> String {
    format!("{}.list", item.id)
}
