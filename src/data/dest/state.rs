//! Where a destination's state lies, and how its files are read and replaced.
//!
//! Beside the folder `data` the names are `.trainit-for-data.record` and so on; inside a folder,
//! `.trainit-record`. What lasts is a file, since a data loader might take a folder for a class.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, renameat};
use nix::unistd::{AccessFlags, faccessat, geteuid};
use serde::Serialize;

use super::manifest::{Reader, Writer, too_new};
use super::record::{StagingRecord, VERSION};
use crate::base::digest::Digest;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{names_in, open, set_mode};
use crate::data::names::{BOOKKEEPING_PREFIX, is_bookkeeping, is_hub_cache_folder};

pub const MANIFEST: &str = "manifest";
pub const RECORD: &str = "record";
pub const LOCK: &str = "lock";
pub const USAGE: &str = "claims";
pub const WORK: &str = "work";
pub const ASIDE: &str = "aside";
pub const SETUP: &str = "setup";
/// The next version of a file, until it is whole.
pub const DRAFT: &str = "draft";
/// The next manifest, until it lists all that may be in the destination.
pub const PLAN: &str = "plan";
pub const V1_SHARD: &str = "shard";

/// Leaves room for the rest of the name.
const LONGEST_NAME: usize = 100;

pub struct StateFiles {
    pub(super) dir: Dir,
    pub(super) is_beside: bool,
    folder: PathBuf,
    prefix: String,
    /// Whoever may not list the destination may not read its manifest either.
    mode: u32,
}

impl StateFiles {
    /// The state of the destination `root`, which must be a canonical path.
    pub(super) fn of(root: &Path) -> io::Result<Self> {
        let inside = Self::inside(root)?;
        // Whoever put it inside could not reach the parent, as when the folder is mounted.
        if inside.record().map_or(true, |record| record.version == VERSION) {
            return Ok(inside);
        }
        let is_usable = |beside: &Self| match is_writable(root) {
            true => beside.is_writable(),
            false => beside.has(RECORD),
        };
        // The hub's client reports any file beside its repositories as damage.
        let beside = Self::beside(root).filter(|_| !is_hub_cache_folder(root));
        Ok(beside.filter(is_usable).unwrap_or(inside))
    }

    pub(super) fn inside(folder: &Path) -> io::Result<Self> {
        let (dir, prefix) = (open(folder)?, BOOKKEEPING_PREFIX.into());
        Ok(Self { dir, is_beside: false, folder: folder.to_owned(), prefix, mode: 0o666 })
    }

    pub(super) fn beside(root: &Path) -> Option<Self> {
        let (mut state, found) = (Self::left_by(root)?, root.metadata().ok()?);
        state.mode = found.mode() & 0o066 | 0o600;
        // In a folder like /tmp anybody could have written the files.
        let trusted = [0, found.uid(), geteuid().as_raw()];
        let is_trusted = state.owners_if_sticky().all(|owner| trusted.contains(&owner));
        (is_trusted && same_volume(root, &state.folder)).then_some(state)
    }

    /// The folder that a record of this name lies beside.
    pub(super) fn folder_of_record(name: &str) -> Option<&str> {
        let name = name.strip_prefix(BOOKKEEPING_PREFIX)?.strip_prefix("for-")?;
        name.strip_suffix(RECORD)?.strip_suffix('.')
    }

    /// The state beside `root`, whether or not that is still there.
    pub(super) fn left_by(root: &Path) -> Option<Self> {
        let (parent, name) = root.parent().zip(root.file_name())?;
        let name = match name.to_str() {
            Some(name) if name.len() <= LONGEST_NAME => name.to_owned(),
            _ => Digest::of([name.as_bytes()]),
        };
        let prefix = format!("{BOOKKEEPING_PREFIX}for-{name}.");
        Some(Self { is_beside: true, prefix, ..Self::inside(parent).ok()? })
    }

    fn owners_if_sticky(&self) -> impl Iterator<Item = u32> {
        let sticky = self.folder.metadata().is_ok_and(|found| found.mode() & libc::S_ISVTX != 0);
        let names = [LOCK, RECORD, MANIFEST, USAGE, WORK, ASIDE, SETUP].into_iter();
        let names = names.filter(move |_| sticky);
        names.filter_map(|name| Some(self.path(name).symlink_metadata().ok()?.uid()))
    }

    pub(super) fn is_writable(&self) -> bool {
        let me = geteuid();
        is_writable(&self.folder)
            && (me.is_root() || self.owners_if_sticky().all(|owner| owner == me.as_raw()))
    }

    /// Whether the record's folder has been emptied or replaced. If the lock file is a new file
    /// too, both were copied together, as into an image, and the record still holds.
    pub(super) fn is_stale(&self, record: &StagingRecord, root: &Path) -> bool {
        let is_replaced =
            || record.folder != identity(root) && record.lock == identity(&self.path(LOCK));
        !holds_data(root) || (self.is_beside && record.lock.is_some() && is_replaced())
    }

    pub(super) fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(self.name(name))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.dir.exists(self.name(name))
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        self.dir.read(self.name(name))
    }

    /// A record that is missing or damaged reads as an empty one, which is not trusted.
    pub(super) fn record(&self) -> Fallible<StagingRecord> {
        let text = self.read(RECORD).unwrap_or_default();
        let json: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
        if json["version"].as_u64() > Some(VERSION.into()) {
            return Err(too_new(format_args!("{} was written", self.path(RECORD).display())));
        }
        let mut record: StagingRecord = serde_json::from_value(json).unwrap_or_default();
        if record.version == 1 {
            let shard = self.read(V1_SHARD).ok().and_then(|text| String::from_utf8(text).ok());
            record.upgrade_v1(shard.filter(|shard| !shard.is_empty()));
        }
        Ok(record)
    }

    pub(super) fn list(&self, name: &str) -> Fallible<Reader> {
        Reader::open(&self.dir, &self.name(name))
    }

    pub(super) fn manifest(&self) -> Fallible<Reader> {
        self.list(MANIFEST)
    }

    pub(super) fn remove(&self, names: &[&str]) -> Fallible<()> {
        names.iter().try_for_each(|name| match self.dir.remove_file(self.name(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.writing(self.path(name)),
        })
    }

    pub(super) fn remove_folder(&self, name: &str) {
        // What is left of it is never trusted, so it only wastes room.
        let _ = self.dir.remove_dir_all(self.name(name));
    }

    /// Opens a file that containers of several users must all be able to lock.
    pub(super) fn open_shared(&self, name: &str) -> io::Result<File> {
        let name = self.name(name);
        let file =
            self.dir.open_with(&name, OpenOptions::new().read(true).write(true).create(true));
        let file = file.inspect(|file| set_mode(file, 0o666));
        Ok(file.or_else(|error| self.dir.open(name).map_err(|_| error))?.into_std())
    }

    fn create(&self, name: &str) -> Fallible<File> {
        self.remove(&[name])?;
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(self.mode);
        Ok(self.dir.open_with(self.name(name), &options).writing(self.path(name))?.into_std())
    }

    pub(super) fn create_list(&self, name: &str) -> Fallible<Writer> {
        Writer::new(self.create(name)?)
    }

    /// Replaces the list `name` in one step, with what `fill` writes.
    pub fn write_list<T>(
        &self,
        name: &str,
        flush: bool,
        fill: impl FnOnce(&mut Writer) -> Fallible<T>,
    ) -> Fallible<T> {
        let mut draft = self.create_list(DRAFT)?;
        let filled = fill(&mut draft)?;
        self.commit(draft.finish()?, name, flush).map(|()| filled)
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize, flush: bool) -> Fallible<()> {
        let (mut draft, path) = (self.create(DRAFT)?, self.path(name));
        draft.write_all(&serde_json::to_vec_pretty(value).writing(&path)?).writing(&path)?;
        self.commit(draft, name, flush)
    }

    fn commit(&self, draft: File, name: &str, flush: bool) -> Fallible<()> {
        if flush {
            draft.sync_all().writing(self.path(name))?;
        }
        drop(draft);
        self.rename(DRAFT, name)
    }

    pub(super) fn rename(&self, from: &str, to: &str) -> Fallible<()> {
        self.dir.rename(self.name(from), &self.dir, self.name(to)).writing(self.path(to))
    }

    pub(super) fn flush(&self, name: &str) -> Fallible<()> {
        File::open(self.path(name)).and_then(|file| file.sync_all()).writing(self.path(name))
    }
}

pub fn is_writable(folder: &Path) -> bool {
    let access = AccessFlags::W_OK | AccessFlags::X_OK;
    faccessat(AT_FDCWD, folder, access, AtFlags::AT_EACCESS).is_ok()
}

/// Whether a file can be renamed from one folder to the other. Two mounts of one device refuse
/// that, and the kernel says so before it looks for the file.
pub fn same_volume(a: &Path, b: &Path) -> bool {
    const ABSENT: &str = ".trainit-absent";
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    device(a) == device(b)
        && renameat(AT_FDCWD, &a.join(ABSENT), AT_FDCWD, &b.join(ABSENT)) != Err(Errno::EXDEV)
}

pub fn holds_data(folder: &Path) -> bool {
    open(folder).is_ok_and(|dir| names_in(&dir).any(|name| !is_bookkeeping(name.as_ref())))
}

/// Tells a file or folder from one that later gets its name, and perhaps its inode.
pub fn identity(path: &Path) -> Option<String> {
    let found = path.metadata().ok()?;
    let born = found.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Some(format!("{} {}", found.ino(), born.unwrap_or_default().as_nanos()))
}
