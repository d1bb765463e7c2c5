//! Notes, beside a large file, how much of each of its parts has been written.
//!
//! A note has the checksum of those bytes and is believed only if the file still matches it. So
//! nothing is ever flushed: a power cut or a failed write costs the parts that it touched.
//!
//! Version 1 is `MAGIC`, 16 bytes that name the object's version, and then for each part a length
//! and a checksum, both of 8 bytes in little-endian order. Any other content counts as no notes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use cap_std::fs::Dir;
use crc_fast::CrcAlgorithm::{Crc32Iscsi, Crc64Nvme};
use crc_fast::Digest;

use super::transfer::Readable;
use crate::data::id::Id;

/// Follows the file's own name.
pub const ENDING: &str = ".ranges";
const MAGIC: &[u8; 16] = b"trainit ranges 1";
const HEADER: u64 = 32;
const NOTE: u64 = 16;

/// The first bytes of a part.
#[derive(Debug, Clone, Copy, Default)]
pub struct Prefix {
    pub length: u64,
    pub checksum: u64,
}

impl Prefix {
    /// Goes on from these bytes, with the object's own kind of checksum or else a faster one.
    pub fn digest(self, item: &dyn Readable) -> Digest {
        // The state of either is the complement of its value.
        match item.checksum() {
            Some(_) => Digest::new_with_init_state(Crc64Nvme, !self.checksum),
            None => Digest::new_with_init_state(Crc32Iscsi, u64::from(!self.checksum as u32)),
        }
    }
}

pub struct Journal {
    file: File,
    /// Mixed into each checksum, as a crash may leave an old note behind a new header.
    salt: u64,
}

impl Journal {
    pub fn create(dir: &Dir, name: &str, item: &dyn Readable) -> io::Result<Self> {
        let (mut file, key) = (dir.create(format!("{name}{ENDING}"))?.into_std(), key(item));
        file.write_all(&[*MAGIC, key.to_le_bytes()].concat())?;
        Ok(Self { file, salt: key as u64 })
    }

    /// With the notes of at most so many `parts`. `None` unless they are about this very version.
    pub fn open(
        dir: &Dir,
        name: &str,
        item: &dyn Readable,
        parts: u64,
    ) -> Option<(Self, Vec<Prefix>)> {
        let mut options = cap_std::fs::OpenOptions::new();
        let file = dir.open_with(format!("{name}{ENDING}"), options.read(true).write(true)).ok()?;
        let (file, key, mut bytes) = (file.into_std(), key(item), Vec::new());
        (&file).take(HEADER + parts * NOTE).read_to_end(&mut bytes).ok()?;
        let notes = bytes.strip_prefix(MAGIC)?.strip_prefix(&key.to_le_bytes())?;
        let salt = key as u64;
        let prefix = |note: &[u8; NOTE as usize]| {
            let note = u128::from_le_bytes(*note);
            Prefix { length: note as u64, checksum: (note >> 64) as u64 ^ salt }
        };
        Some((Self { file, salt }, notes.as_chunks().0.iter().map(prefix).collect()))
    }

    pub fn note(&self, part: u64, prefix: Prefix) {
        let note = u128::from(prefix.checksum ^ self.salt) << 64 | u128::from(prefix.length);
        // Without the note, these bytes are only fetched again.
        let _ = self.file.write_all_at(&note.to_le_bytes(), HEADER + part * NOTE);
    }

    /// Gives the file up, so that the next clearing removes it.
    pub fn void(&self) {
        // If this fails, the notes are still checked before they are believed.
        let _ = self.file.set_len(0);
    }
}

/// Whether the file of this name has notes that were not voided.
pub fn exists(dir: &Dir, name: &str) -> bool {
    dir.symlink_metadata(format!("{name}{ENDING}")).is_ok_and(|found| found.len() > HEADER)
}

fn key(item: &dyn Readable) -> u128 {
    let object = item.object();
    let [size, checksum] = [object.size, item.checksum()].map(|it| it.unwrap_or(0).to_le_bytes());
    Id::of([object.version.as_deref().unwrap_or_default().as_bytes(), &size, &checksum]).0
}
