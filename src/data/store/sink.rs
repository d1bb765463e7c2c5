//! The writing side of a store. A file is first sent where no reader sees it, then published.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use tokio::task::spawn_blocking;

use super::object::{Object, file_version};
use super::reading::{Body, Store};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::folders::Time;
use crate::data::transfer::buffers::CHUNK;

/// Where a checkpoint's drafts and probes lie, apart from those of all other uploads.
pub const DRAFTS: &str = ".trainit-checkpoints/drafts";

/// Is told of each step of a file that is being sent, in bytes.
pub type OnSent<'a> = &'a (dyn Fn(u64) + Sync);
pub type Drafted<'a> = Fallible<Box<dyn Draft + 'a>>;

/// Each call makes one attempt and sets its own deadlines; the caller retries. Names are relative
/// to the sink's URL, and an empty name is the URL itself. Many nodes write to one URL at once.
#[async_trait]
pub trait Sink: Send + Sync {
    /// Fails unless files can be written in `folder`. Leaves nothing behind, if it may delete.
    async fn try_writing(&self, folder: &Path) -> Fallible<()>;

    /// The file that lies at each name, if any. Fails where the store will not say.
    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>>;

    /// Whether `stored`, which has the size of `file`, is known to have its bytes too.
    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool>;

    /// A store that takes parts retries each part itself. What `sent` is not told counts at the end.
    /// Whatever a killed sender leaves is found at the name `draft`, if one is given.
    async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
        sent: OnSent<'_>,
    ) -> Drafted<'_>;

    /// Removes what a sender of `name` has left at `draft`.
    async fn remove_draft(&self, draft: &Path, name: &Path) -> Fallible<()>;

    /// What lies right in `folder`, which may be missing.
    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>>;

    async fn reader(&self) -> Fallible<Reader>;

    /// Whether a file can have this name there.
    fn takes(&self, name: &Path) -> bool;

    /// Whether the store itself keeps `publish_if_free` from replacing a file.
    async fn guards_names(&self) -> Fallible<bool> {
        Ok(true)
    }

    /// Keeps the file at `name` under `to`, as it is about to be replaced. It may stay at `name` too.
    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()>;

    /// Removes one file, if it is there.
    async fn remove(&self, name: &Path) -> Fallible<()>;

    /// Removes, in this order, those that are empty folders, as far as it can.
    async fn remove_empty_folders(&self, _folders: &[&Path]) {}

    /// Gives folders their times, if the store keeps those and has the folders.
    async fn date_folders(&self, _folders: &[(PathBuf, Time)]) {}

    fn pace(&self) -> Pace {
        Pace::USUAL
    }
}

/// A file that was sent, and that no reader sees yet.
#[async_trait]
pub trait Draft: Send {
    /// Puts it at its name, whole, in place of what was there. May be called again after a failure.
    /// A draft that reads its file only now must `confirm` it before the bytes leave.
    async fn publish(&mut self) -> Fallible<()>;

    /// Like `publish`, but returns false if a file or a folder is in the way. It knows its own
    /// file after a lost answer.
    async fn publish_if_free(&mut self) -> Fallible<bool>;

    /// Clears it away, as well as it can within a moment.
    async fn discard(self: Box<Self>);
}

pub struct Child {
    pub name: OsString,
    pub is_folder: bool,
}

/// Reads files by their names, with no listing. A read of a missing file, or of one with another
/// size, fails with `Changed`.
pub struct Reader {
    pub store: Box<dyn Store>,
    pub base: Arc<str>,
    pub has_ranges: bool,
}

impl Reader {
    /// Where a store has no ranges, each read is a JVM.
    pub fn connections(&self, allowed: usize) -> usize {
        self.store.connections(if self.has_ranges { allowed } else { allowed.min(4) })
    }

    /// Lets a store without ranges read small files in batches. They must be read largest first.
    pub async fn expect(&self, mut objects: Vec<Object>) -> Fallible<()> {
        objects.retain(|object| !self.has_ranges && object.size != Some(0));
        self.store.expect(&Vec::from_iter(&objects)).await
    }

    /// A store keeps notes on each file that is being read, until it is asked these two things.
    pub async fn forget(&self, object: &Object) {
        self.store.time(object);
        let _ = self.store.confirm(object).await;
    }

    pub fn object(&self, name: PathBuf, size: Option<u64>) -> Object {
        let ranged = self.has_ranges && size.is_some();
        Object { name, base: self.base.clone(), size, ranged, ..Object::default() }
    }
}

#[derive(Clone, Copy)]
pub struct Pace {
    /// Files under way at a time.
    pub at_once: usize,
    /// How many of a save's last files are published strictly in turn.
    pub one_by_one: usize,
    /// Whether one bound on memory holds for all files, so that each connection may carry one.
    pub shares_memory: bool,
}

impl Pace {
    pub const USUAL: Self = Self { at_once: 16, one_by_one: 32, shares_memory: false };
}

/// A local file, as it was when its upload began.
pub struct Outgoing {
    /// For messages: the bytes are in `file`.
    pub path: PathBuf,
    /// Shared, so read it at offsets.
    pub file: File,
    pub size: u64,
    pub time: Time,
    pub mode: u32,
    /// The same only for this very file, unchanged.
    pub stamp: String,
    /// It is a checkpoint's, and goes while the script runs.
    pub is_held: bool,
}

impl Outgoing {
    pub fn open(path: &Path) -> Fallible<Arc<Self>> {
        // Opening a pipe would wait for its writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        Self::of(file.reading(path)?, path)
    }

    pub fn of(file: File, path: &Path) -> Fallible<Arc<Self>> {
        Self::new(file, path, false)
    }

    /// For a file that may be renamed or unlinked while it is sent, which changes its ctime.
    pub fn held(file: File, path: &Path) -> Fallible<Arc<Self>> {
        Self::new(file, path, true)
    }

    fn new(file: File, path: &Path, is_held: bool) -> Fallible<Arc<Self>> {
        let found = file.metadata().reading(path)?;
        let mut stamp = stamp(&found).ok_or_else(|| Error::data("it is not a file"))?;
        if is_held {
            // By this a sender knows its own object from another machine's.
            stamp += &format!(" {:x}", rand::random::<u64>());
        }
        Ok(Arc::new(Self {
            path: path.to_owned(),
            file,
            size: found.len(),
            time: Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 },
            mode: found.mode() & 0o777,
            stamp,
            is_held,
        }))
    }

    pub fn reader(&self, offset: u64) -> impl Read {
        ReaderAt { file: &self.file, offset }
    }

    /// Fails with `Changed` if the file has become shorter.
    pub fn read(&self, offset: u64, length: usize) -> Fallible<Vec<u8>> {
        let mut bytes = vec![0; length];
        match self.file.read_exact_at(&mut bytes, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Fault::Changed),
            read => read.reading(&self.path).map(|()| bytes),
        }
    }

    /// Reads off this thread, one piece at a time.
    pub fn pieces(self: &Arc<Self>, range: Range<u64>) -> Body {
        let file = self.clone();
        let piece = move |start: u64| {
            let (file, length) = (file.clone(), (range.end - start).min(CHUNK as u64) as usize);
            async move { spawn_blocking(move || file.read(start, length)).await?.map(Into::into) }
        };
        futures::stream::iter(range.step_by(CHUNK)).then(piece).boxed()
    }

    /// Fails with `Changed` if the file was written to since it was opened.
    pub fn confirm(&self) -> Fallible<()> {
        let found = self.file.metadata().reading(&self.path)?;
        let time = Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 };
        let is_same = match self.is_held {
            true => (found.len(), time) == (self.size, self.time),
            false => stamp(&found).as_ref() == Some(&self.stamp),
        };
        if is_same { Ok(()) } else { Err(Fault::Changed) }
    }
}

fn stamp(found: &Metadata) -> Option<String> {
    file_version(found).map(|version| format!("{:x} {version}", found.ino()))
}

/// A position of its own in a file that threads share.
pub struct ReaderAt<'a> {
    pub file: &'a File,
    pub offset: u64,
}

impl Read for ReaderAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}

impl Seek for ReaderAt<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(distance) => self.file.metadata()?.len().checked_add_signed(distance),
            SeekFrom::Current(distance) => self.offset.checked_add_signed(distance),
        };
        self.offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.offset)
    }
}
