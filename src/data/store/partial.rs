//! A file that is being downloaded in parts. A large one can be taken up by a later process.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::Arc;

use bytesize::ByteSize;
use cap_std::fs::{Dir, MetadataExt, OpenOptions, Permissions};
use crc_fast::Digest;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::task::spawn_blocking;
use tracing::info;

use super::journal::{self, Journal, Prefix};
use super::transfer::{Readable, Transfer};
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::WriteOptions;
use crate::data::transfer::buffers::read_range;

/// Long enough to hide a request's latency at the speed of one connection to S3.
pub const PART: u64 = 16 << 20;
/// A part is noted at each multiple of this, but never at the object's end. So a later process has
/// something left to read, and the store gets to confirm the version.
const NOTE_STEP: u64 = 1 << 20;
const CHECKS_AT_ONCE: usize = 4;

pub struct Partial {
    pub item: Arc<dyn Readable>,
    pub file: Arc<File>,
    /// For a file that will be flushed.
    pub options: Option<WriteOptions>,
    journal: Option<Journal>,
    /// What an earlier process wrote of each part.
    kept: Vec<Prefix>,
}

/// Whether a download of it is worth taking up again, and can be shown to be of the same bytes.
pub fn is_resumable(item: &dyn Readable) -> bool {
    let object = item.object();
    object.ranged
        && object.size.is_some_and(|size| size > PART)
        && (object.version.is_some() || item.checksum().is_some())
}

/// The room that the unfinished file of this name takes, and will not need again.
pub fn bytes_held(dir: &Dir, name: &str) -> u64 {
    dir.symlink_metadata(name).map_or(0, |found| found.blocks().saturating_mul(512))
}

/// What cannot be removed only wastes room.
pub fn remove(dir: &Dir, name: &str) {
    let _ = (dir.remove_file(format!("{name}{}", journal::ENDING)), dir.remove_file(name));
}

/// The first range of an object whose size is known.
pub fn first_range(item: Arc<dyn Readable>) -> Transfer {
    let size = item.object().size.unwrap_or(0);
    let end = if item.object().ranged { size.min(PART) } else { size };
    Transfer::new(item, 0..end)
}

impl Partial {
    /// An empty file that no other process will take up.
    pub fn private(item: Arc<dyn Readable>, file: File) -> Self {
        Self { item, file: Arc::new(file), options: None, journal: None, kept: Vec::new() }
    }

    /// `file` is empty, and has this name in `dir`.
    pub fn start(item: Arc<dyn Readable>, file: File, dir: &Dir, name: &str) -> Self {
        let is_noted = is_resumable(&*item) && !item.store().is_streamed(item.object());
        // The download can do without.
        let journal = is_noted.then(|| Journal::create(dir, name, &*item).ok()).flatten();
        Self { journal, ..Self::private(item, file) }
    }

    /// What is sound of the file that an earlier process left under this name, if anything is.
    pub async fn resume(item: Arc<dyn Readable>, dir: &Dir, name: &str) -> Fallible<Option<Self>> {
        let Some(size) = item.object().size.filter(|_| is_resumable(&*item)) else {
            return Ok(None);
        };
        let journal = Journal::open(dir, name, &*item, size.div_ceil(PART));
        let Some(((journal, notes), file)) = journal.zip(reopen(dir, name, size).ok()) else {
            return Ok(None);
        };
        let file = Arc::new(file);
        let checks = stream::iter(notes.into_iter().zip(0..)).map(|(note, part): (_, u64)| {
            let (file, digest) = (file.clone(), Prefix::default().digest(&*item));
            spawn_blocking(move || {
                confirmed(note, digest, &file, part * PART, size).unwrap_or_default()
            })
        });
        let kept: Vec<_> = checks.buffered(CHECKS_AT_ONCE).try_collect().await?;
        let bytes = kept.iter().map(|prefix| prefix.length).sum();
        if bytes == 0 {
            return Ok(None);
        }
        info!("{}: resuming with {} of {}", item.name(), ByteSize(bytes), ByteSize(size));
        item.progress().skip(bytes);
        Ok(Some(Self { item, file, options: None, journal: Some(journal), kept }))
    }

    pub fn is_resumed(&self) -> bool {
        !self.kept.is_empty()
    }

    pub fn kept(&self, part: u64) -> Prefix {
        self.kept.get(part as usize).copied().unwrap_or_default()
    }

    /// What is missing of one part of a `ranged` object.
    pub fn rest_of(&self, part: u64) -> Transfer {
        let (start, size) = (part * PART, self.item.object().size.unwrap_or(0));
        Transfer::new(self.item.clone(), start + self.kept(part).length..size.min(start + PART))
    }

    pub fn first_missing(&self) -> Transfer {
        self.rest_of(self.kept.iter().take_while(|prefix| prefix.length == PART).count() as u64)
    }

    /// No later process is to take it up.
    pub fn give_up(&self) {
        self.journal.iter().for_each(Journal::void);
    }
}

/// The file has its final mode already, which may forbid writing.
fn reopen(dir: &Dir, name: &str, size: u64) -> io::Result<File> {
    let found = dir.symlink_metadata(name)?;
    if !found.is_file() || found.len() > size {
        return Err(ErrorKind::InvalidData.into());
    }
    let open = || dir.open_with(name, OpenOptions::new().read(true).write(true));
    let file = open().or_else(|_| {
        dir.set_permissions(name, Permissions::from_std(PermissionsExt::from_mode(0o600)))?;
        let file = open();
        dir.set_permissions(name, found.permissions()).and(file)
    });
    Ok(file?.into_std())
}

fn confirmed(
    note: Prefix,
    mut digest: Digest,
    file: &File,
    start: u64,
    size: u64,
) -> Option<Prefix> {
    if note.length > PART || !note.length.is_multiple_of(NOTE_STEP) || start + note.length >= size {
        return None;
    }
    read_range(file, start..start + note.length, |piece| digest.update(piece)).ok()?;
    (digest.finalize() == note.checksum).then_some(note)
}

/// Writes one part in order. The first part of an object that has no ranges is all of it.
pub struct PartWriter<'a> {
    partial: &'a Partial,
    part: u64,
    pub offset: u64,
    /// `None` where nobody will ask for the checksum.
    digest: Option<Digest>,
}

impl<'a> PartWriter<'a> {
    pub fn new(partial: &'a Partial, part: u64) -> Self {
        let (kept, is_summed) =
            (partial.kept(part), partial.journal.is_some() || partial.item.checksum().is_some());
        let digest = is_summed.then(|| kept.digest(&*partial.item));
        Self { partial, part, offset: part * PART + kept.length, digest }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Fallible<()> {
        let Partial { item, file, journal, .. } = self.partial;
        // This runtime serves only transfers, so a slow disk cannot stall the supervisor.
        let written = file.write_all_at(bytes, self.offset);
        // A full disk needs the room back.
        written.inspect_err(|_| self.partial.give_up()).writing(&item.object().name)?;
        let (from, end) = (self.offset, self.offset + bytes.len() as u64);
        self.offset = end;
        item.progress().add(bytes.len() as u64);
        let Some(digest) = &mut self.digest else { return Ok(()) };
        let last = item.object().size.unwrap_or(0).saturating_sub(1).min((self.part + 1) * PART);
        let step = end.min(last) / NOTE_STEP * NOTE_STEP;
        let (before, after) = bytes.split_at(step.saturating_sub(from) as usize);
        digest.update(before);
        if let Some(journal) = journal.as_ref().filter(|_| !before.is_empty()) {
            let length = step - self.part * PART;
            journal.note(self.part, Prefix { length, checksum: digest.finalize() });
        }
        digest.update(after);
        Ok(())
    }

    pub fn finish(self) -> Prefix {
        let (Partial { file, options, .. }, start) = (self.partial, self.part * PART);
        options.inspect(|options| options.wrote(file, start..self.offset));
        Prefix { length: self.offset - start, checksum: self.digest.map_or(0, |it| it.finalize()) }
    }
}
