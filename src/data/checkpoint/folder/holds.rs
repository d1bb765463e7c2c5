//! Keeps whole files readable until they are uploaded, without ever making the script wait.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::bookkeeping::Bookkeeping;
use super::probe;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::folders::{Moment, Time, moment_of, set_mode};
use crate::data::generation::FileId;
use crate::data::id::Id;
use crate::data::names::Name;
use crate::data::store::sink::Outgoing;

/// Further files are opened only when their turn comes.
pub const MOST_HELD: usize = 2048;
/// Such a file, like `latest`, is often overwritten in place. A copy of it costs nothing.
pub const SMALL: u64 = 256 << 10;

/// A file as it was found whole: by its path, and if possible by a descriptor too.
#[derive(Clone)]
pub struct Whole {
    pub path: PathBuf,
    pub size: u64,
    pub time: Moment,
    pub held: Option<Arc<File>>,
    pub is_copy: bool,
}

#[derive(Default)]
pub struct Holds {
    /// Until the verdict gives them their ids.
    pub proposed: HashMap<Name, Whole>,
    pub by_id: HashMap<FileId, Whole>,
}

impl Holds {
    pub fn has_room(&self) -> bool {
        self.proposed.len() + self.by_id.len() < MOST_HELD
    }

    pub fn keep_only(&mut self, needed: &[FileId]) {
        let needed: HashSet<_> = needed.iter().collect();
        self.by_id.retain(|id, _| needed.contains(id));
    }
}

impl Whole {
    fn is(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|found| {
            let time = Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 };
            found.is_file() && (found.len(), moment_of(time)) == (self.size, self.time)
        })
    }

    /// Fails with `Changed` if it is no longer what it was.
    pub fn open(&self, book: &Bookkeeping) -> Fallible<Arc<File>> {
        let file = match self.held.clone() {
            Some(held) => held,
            None => open_apart(&self.path, book)?.into(),
        };
        if self.is_copy || self.is(&file) { Ok(file) } else { Err(Fault::Changed) }
    }

    pub fn hold(self, book: &Bookkeeping) -> Fallible<Self> {
        Ok(Self { held: Some(self.open(book)?), ..self })
    }

    /// The kernel shares the blocks where the file system can.
    pub fn copy(self, book: &Bookkeeping) -> Fallible<Self> {
        if self.is_copy {
            return Ok(self);
        }
        let original = self.open(book)?;
        let copy = copy_of(&original, self.size, book)?;
        Time::from_moment(self.time).stamp(&copy);
        let held = self.is(&original).then(|| copy.into()).ok_or(Fault::Changed)?;
        Ok(Self { held: Some(held), is_copy: true, ..self })
    }

    pub fn outgoing(&self, book: &Bookkeeping) -> Fallible<Arc<Outgoing>> {
        let file = self.open(book)?;
        let outgoing = Outgoing::held(file.try_clone().reading(&self.path)?, &self.path)?;
        if self.is_copy || self.is(&file) { Ok(outgoing) } else { Err(Fault::Changed) }
    }
}

/// A log never holds still, so a copy of it goes if the disk has room for one.
pub fn as_it_stands(path: &Path, book: &Bookkeeping) -> Fallible<Arc<Outgoing>> {
    let log = open_apart(path, book)?;
    let size = log.metadata().reading(path)?.len();
    Outgoing::held(copy_of(&log, size, book).unwrap_or(log), path)
}

fn copy_of(original: &File, size: u64, book: &Bookkeeping) -> Fallible<File> {
    let folder = book.make("")?;
    let mut copy = tempfile::tempfile_in(&folder).writing(&folder)?;
    // All other readers of the original give their own offsets.
    io::Seek::rewind(&mut &*original).reading(&folder)?;
    io::copy(&mut original.take(size), &mut copy).writing(&folder)?;
    set_mode(&copy, original.metadata().reading(&folder)?.mode() & 0o777);
    Ok(copy)
}

/// NFS cannot remove a folder while a file is open through it, so that would fail the script's
/// rotation. A file that was opened through a link elsewhere is not in the way.
fn open_apart(path: &Path, book: &Bookkeeping) -> Fallible<File> {
    let link = book.path(&format!("link-{}", Id::random()));
    let opened = match !book.is_local && fs::hard_link(path, &link).is_ok() {
        true => (probe::open(&link), fs::remove_file(&link)).0,
        false => probe::open(path),
    };
    match opened {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Fault::Changed),
        opened => opened.reading(path),
    }
}
