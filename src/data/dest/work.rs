//! The hidden folder that objects are downloaded into. An object gets its id as its name only when
//! it is whole, so a later run in the same boot can take it from there.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use cap_std::fs::{Dir, MetadataExt as _, OpenOptions};
use nix::fcntl::renameat;

use super::books::WORK;
use super::manifest::{Reader, Writer};
use super::{Dest, Wanted};
use crate::base::error::Error;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{Modes, Time, make_folder, names_in, open_folder, set_mode};
use crate::data::id::Id;
use crate::data::source::Item;
use crate::os::host::boot_id;

const WRITEBACK_STEP: u64 = 8 << 20;
const INSIDE: &str = ".trainit-work";
/// No coarser clock has this time.
const ODD_TIME: Time = Time { seconds: 1, nanos: 123_456_789 };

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
    /// Whether the file system keeps any time that a file is given, to the nanosecond.
    pub(super) keeps_times: bool,
    fresh: bool,
}

/// What an earlier boot downloaded may not have reached the disk.
fn this_boot() -> String {
    boot_id().unwrap_or_else(|| std::process::id().to_string())
}

impl Dest {
    pub fn work(&self, wanted: &Wanted) -> Fallible<Work> {
        self.discard_unfinished(wanted);
        let home = self.work_home().map_or_else(|| self.make_work_home(), Ok);
        let (home, name) = (home.writing(&self.path)?, this_boot());
        let fresh = !home.exists(&name);
        let dir = make_folder(&home, name.as_ref()).writing(&self.path)?;
        // Asking for the umask would change it for a moment, for all threads.
        let probe = make_folder(&dir, "probe".as_ref()).writing(&self.path)?;
        ODD_TIME.stamp(&probe);
        let probe = probe.dir_metadata().writing(&self.path)?;
        let keeps_times =
            (probe.mtime(), probe.mtime_nsec() as u32) == (ODD_TIME.seconds, ODD_TIME.nanos);
        let modes = Modes { umask: !probe.mode() & 0o777, exact: nix::unistd::geteuid().is_root() };
        Ok(Work { manner: Manner { modes, flush: self.flush }, dir, keeps_times, fresh })
    }

    fn work_home(&self) -> Option<Dir> {
        let beside = open_folder(&self.books.dir, self.books.name(WORK).as_ref());
        beside.or_else(|_| open_folder(&self.dir, INSIDE.as_ref())).ok()
    }

    /// It is born in the destination, so that files inherit that folder's group and ACL.
    fn make_work_home(&self) -> io::Result<Dir> {
        let home = make_folder(&self.dir, INSIDE.as_ref())?;
        let (mode, allowed) = (home.dir_metadata()?.mode(), self.dir.dir_metadata()?.mode());
        if mode & !allowed & 0o077 != 0 {
            set_mode(&home, mode & (allowed | !0o077));
        }
        // Where a quota forbids the move, it forbids the way back too, so the folder stays.
        let _ = renameat(&self.dir, INSIDE, &self.books.dir, &*self.books.name(WORK));
        Ok(home)
    }

    /// Frees the space of everything in the work folder but the wanted objects that are whole.
    /// What cannot be removed is never trusted, so it only wastes room.
    pub fn discard_unfinished(&self, wanted: &Wanted) {
        let (Some(home), boot) = (self.work_home(), this_boot()) else { return };
        for name in names_in(&home).filter(|name| *name != *boot) {
            let _ = home.remove_dir_all(name);
        }
        let Ok(work) = home.open_dir(&boot) else { return self.remove_work() };
        let useful = |name: &OsString| {
            let id = name
                .to_str()
                .and_then(|name| u128::from_str_radix(name.trim_end_matches(".list"), 16).ok());
            id.map(Id).is_some_and(|id| wanted.contains_key(&id) && work.exists(id.to_string()))
        };
        for name in names_in(&work).filter(|name| !useful(name)) {
            let _ = work.remove_file(&name).or_else(|_| work.remove_dir_all(&name));
        }
        if home.remove_dir(&boot).is_ok() {
            self.remove_work();
        }
    }

    pub(super) fn remove_work(&self) {
        self.books.remove_folder(WORK);
        let _ = self.dir.remove_dir_all(INSIDE);
    }
}

impl Work {
    pub fn has(&self, item: &Item) -> bool {
        !self.fresh && self.dir.exists(item.id.to_string())
    }

    pub fn create_file(&self, item: &Item) -> Fallible<File> {
        let object = item.object();
        self.manner
            .modes
            .create(&self.dir, OsStr::new(&partial(item)), object.mode)
            .writing(&object.name)
    }

    pub fn finish_file(&self, item: &Item, file: &File) -> Fallible<()> {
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
    pub fn create_tree(&self, item: &Item) -> Fallible<(Dir, Writer)> {
        let root = make_folder(&self.dir, partial(item).as_ref()).writing(&item.object().name)?;
        let list = self.dir.create(list_name(item)).writing(&item.object().name)?;
        Ok((root, Writer::new(list.into_std())?))
    }

    pub fn finish_tree(&self, item: &Item) -> Fallible<()> {
        renameat(&self.dir, &*partial(item), &self.dir, &*item.id.to_string())
            .writing(&item.object().name)
    }

    pub(super) fn list(&self, item: &Item) -> Fallible<Reader> {
        Reader::open(&self.dir, &list_name(item))
    }

    /// Marks an object as no longer whole, since its files are about to be moved out.
    pub(super) fn take_apart(&self, item: &Item) -> Fallible<String> {
        let name = partial(item);
        renameat(&self.dir, &*item.id.to_string(), &self.dir, &*name)
            .writing(&item.object().name)?;
        Ok(name)
    }

    /// A file without a name, which disappears when it is closed.
    pub fn scratch_file(&self) -> Fallible<File> {
        let name = format!("{}.scratch", Id::random());
        let file =
            self.dir.open_with(&name, OpenOptions::new().read(true).write(true).create_new(true));
        file.and_then(|file| self.dir.remove_file(&name).map(|()| file.into_std())).writing(&name)
    }

    /// A file must not become a staged copy of itself, which could later be removed as stale.
    pub fn refuse_to_replace(&self, item: &Item, source: &File) -> Fallible<()> {
        let place = item.source.request.dest.join(&item.object().name);
        let both = place.symlink_metadata().ok().zip(source.metadata().ok());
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
