//! The hidden folder that objects are downloaded into. An object gets its id as its name only when
//! it is whole, so a later run in the same boot can take it from there. A large file has a journal,
//! by which any later run can tell what is sound of it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use cap_std::fs::{Dir, MetadataExt as _, OpenOptions};
use nix::fcntl::renameat;

use super::asked::Wanted;
use super::destination::Dest;
use super::early_flush::EarlyFlush;
use super::manifest::{Reader, Writer, parse_id};
use super::state::WORK;
use super::volume::Volume;
use crate::base::error::Error;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{Time, WriteOptions, make_folder, names_in, open_folder};
use crate::data::folders::{open_file, replacing, set_mode};
use crate::data::id::Id;
use crate::data::source::Item;
use crate::data::store::journal;
use crate::data::store::partial::{self, Partial};
use crate::os::host::boot_id;

const INSIDE: &str = ".trainit-work";
/// Only a file system that keeps nanoseconds can store this time.
const ODD_TIME: Time = Time { seconds: 1, nanos: 123_456_789 };

pub struct Work {
    pub options: WriteOptions,
    pub early_flush: EarlyFlush,
    pub(super) dir: Dir,
    /// Whether the file system keeps any time that a file is given, to the nanosecond.
    pub(super) keeps_times: bool,
    fresh: bool,
}

/// What a download in ranges is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    File,
    /// It is removed once it is unpacked.
    Zip,
}

impl Purpose {
    const ALL: [Self; 2] = [Self::File, Self::Zip];

    fn name(self, id: Id) -> String {
        match self {
            Self::File => format!("{id}.part"),
            Self::Zip => format!("{id}.zip"),
        }
    }
}

/// What an earlier boot downloaded may not have reached the disk.
fn this_boot() -> String {
    boot_id().unwrap_or_else(|| std::process::id().to_string())
}

/// The folder that holds a work folder for each boot.
fn home(dest: &Dest) -> Option<Dir> {
    let beside = open_folder(&dest.state.dir, dest.state.name(WORK).as_ref());
    beside.or_else(|_| open_folder(&dest.dir, INSIDE.as_ref())).ok()
}

/// It is made in the destination and then moved out, so that files inherit the group and the ACL.
fn make_home(dest: &Dest) -> io::Result<Dir> {
    let home = make_folder(&dest.dir, INSIDE.as_ref())?;
    let (mode, allowed) = (home.dir_metadata()?.mode(), dest.dir.dir_metadata()?.mode());
    if mode & !allowed & 0o077 != 0 {
        set_mode(&home, mode & (allowed | !0o077));
    }
    // A quota that forbids this move would forbid moving the files back, so the folder stays.
    let _ = renameat(&dest.dir, INSIDE, &dest.state.dir, &*dest.state.name(WORK));
    Ok(home)
}

/// Frees the space of everything in the work folder but the wanted objects that are whole or can
/// be resumed. What cannot be removed is never trusted, so it only wastes room.
pub fn discard_unfinished(dest: &Dest, wanted: &Wanted) {
    let (Some(home), boot) = (home(dest), this_boot()) else { return };
    for name in names_in(&home).filter(|name| *name != *boot) {
        // At worst they are fetched again.
        let _ = rescue(&home, &name, &boot, wanted);
        let _ = home.remove_dir_all(name);
    }
    let Ok(work) = home.open_dir(&boot) else { return remove(dest) };
    let is_useful = |name: &OsString| {
        let Some((id, name)) = owner(name, wanted).zip(name.to_str()) else { return false };
        let (whole, file) = (id.to_string(), name.trim_end_matches(journal::ENDING));
        match work.exists(&whole) {
            true => name.trim_end_matches(".list") == whole || file != name,
            false => journal::exists(&work, file) && work.is_file(file),
        }
    };
    for name in names_in(&work).filter(|name| !is_useful(name)) {
        let _ = work.remove_file(&name).or_else(|_| work.remove_dir_all(&name));
    }
    if home.remove_dir(&boot).is_ok() {
        remove(dest);
    }
}

/// The wanted object that a file in the work folder belongs to.
fn owner(name: &OsStr, wanted: &Wanted) -> Option<Id> {
    parse_id(name.to_str()?.split('.').next()?).filter(|id| wanted.contains_key(id))
}

/// Takes over the files of another boot that have a journal. A whole one must be checked too.
fn rescue(home: &Dir, other: &OsStr, boot: &str, wanted: &Wanted) -> io::Result<()> {
    let from = open_folder(home, other)?;
    let journals =
        names_in(&from).filter(|name| name.as_bytes().ends_with(journal::ENDING.as_bytes()));
    for id in Vec::from_iter(journals.filter_map(|name| owner(&name, wanted))) {
        let to = make_folder(home, boot.as_ref())?;
        for purpose in Purpose::ALL {
            let (name, whole) = (purpose.name(id), id.to_string());
            let file =
                if purpose == Purpose::File && from.is_file(&whole) { &whole } else { &name };
            let notes = format!("{name}{}", journal::ENDING);
            if journal::exists(&from, &name)
                && !to.exists(&name)
                && from.rename(file, &to, &name).is_ok()
            {
                from.rename(&notes, &to, &notes)?;
            }
        }
    }
    Ok(())
}

pub fn remove(dest: &Dest) {
    dest.state.remove_folder(WORK);
    let _ = dest.dir.remove_dir_all(INSIDE);
}

impl Work {
    pub fn open(dest: &Dest, wanted: &Wanted) -> Fallible<Self> {
        discard_unfinished(dest, wanted);
        let open = || -> io::Result<Self> {
            let (home, name) = (home(dest).map_or_else(|| make_home(dest), Ok)?, this_boot());
            let (fresh, dir) = (!home.exists(&name), make_folder(&home, name.as_ref())?);
            // Asking for the umask would change it for a moment, for all threads.
            let probe = make_folder(&dir, "probe".as_ref())?;
            ODD_TIME.stamp(&probe);
            let probe = probe.dir_metadata()?;
            let keeps_times =
                (probe.mtime(), probe.mtime_nsec()) == (ODD_TIME.seconds, ODD_TIME.nanos.into());
            let (umask, is_root) = (!probe.mode() & 0o777, nix::unistd::geteuid().is_root());
            let options = WriteOptions { umask, is_root, flush: dest.flush };
            let early_flush = EarlyFlush::new(&dir, dest.flush);
            Ok(Self { options, early_flush, dir, keeps_times, fresh })
        };
        open().writing(&dest.path)
    }

    pub fn has(&self, item: &Item) -> bool {
        !self.fresh && self.dir.exists(item.id.to_string())
    }

    pub fn create_file(&self, item: &Item) -> Fallible<File> {
        self.create(&partial(item), item.object().mode).writing(&item.object().name)
    }

    /// An earlier try may have left a file of that name.
    fn create(&self, name: &str, mode: Option<u32>) -> io::Result<File> {
        replacing(&self.dir, name.as_ref(), || self.options.create(&self.dir, name.as_ref(), mode))
    }

    pub fn start(&self, item: &Item, purpose: Purpose) -> Fallible<Partial> {
        let (object, name) = (item.object(), purpose.name(item.id));
        let file = self.create(&name, object.mode).writing(&object.name)?;
        Ok(self
            .with_options(purpose, Partial::start(Arc::new(item.clone()), file, &self.dir, &name)))
    }

    pub async fn resume(&self, item: &Item, purpose: Purpose) -> Fallible<Option<Partial>> {
        let name = purpose.name(item.id);
        let partial = Partial::resume(Arc::new(item.clone()), &self.dir, &name).await?;
        Ok(partial.map(|partial| self.with_options(purpose, partial)))
    }

    /// A zip need never reach the disk.
    fn with_options(&self, purpose: Purpose, mut partial: Partial) -> Partial {
        partial.options = (purpose == Purpose::File).then_some(self.options);
        partial
    }

    /// The item's plain file, whole or not, until it is published.
    pub fn open_download(&self, item: &Item) -> Option<File> {
        [partial(item), item.id.to_string()]
            .iter()
            .find_map(|name| open_file(&self.dir, name.as_ref()))
    }

    pub fn remove_zip(&self, item: &Item) {
        partial::remove(&self.dir, &Purpose::Zip.name(item.id));
    }

    /// The room that an earlier run's download of it takes.
    pub fn bytes_held(&self, item: &Item) -> u64 {
        Purpose::ALL.iter().map(|it| partial::bytes_held(&self.dir, &it.name(item.id))).sum()
    }

    pub fn volume(&self) -> Option<Volume> {
        Volume::of(&self.dir)
    }

    pub fn finish_file(&self, item: &Item, file: &File) -> Fallible<()> {
        item.source.store.time(item.object()).inspect(|time| time.stamp(file));
        self.early_flush.add_file();
        if self.options.flush {
            // NFS reports a failed write when any descriptor of the file is closed, and only then.
            let closed = file.try_clone().and_then(|copy| Ok(nix::unistd::close(copy)?));
            closed.writing(&item.object().name)?;
        }
        self.finish_tree(item)
    }

    /// A tree that mirrors the destination, and the list of what is in it.
    pub fn create_tree(&self, item: &Item) -> Fallible<(Dir, Writer)> {
        // There is none, unless an earlier version with the same `sha256` was sent in another way.
        let _ = self.dir.remove_file(partial(item));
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
        let (whole, name) = (item.id.to_string(), partial(item));
        renameat(&self.dir, &*whole, &self.dir, &*name).writing(&item.object().name).map(|()| name)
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
    Purpose::File.name(item.id)
}

fn list_name(item: &Item) -> String {
    format!("{}.list", item.id)
}
