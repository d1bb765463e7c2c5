//! A file without a name, for pieces that land in no file: those of archives, and those fetched for
//! another node. It gives way as the disk fills.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use crate::data::folders;

/// A disk with less room than this gets no spool.
const SPARE: u64 = 2 << 30;
/// There it would count against the container's memory.
const MOST_IN_TMPFS: u64 = 64 << 20;

static SPOOLED: AtomicU64 = AtomicU64::new(0);

/// Room that would be given back if anything else needed it.
pub fn spooled_bytes() -> u64 {
    SPOOLED.load(Relaxed)
}

pub struct Spool {
    /// Until the file is made.
    folder: Option<PathBuf>,
    file: Option<File>,
    /// Each piece's number, offset and length, the oldest first.
    pieces: VecDeque<(u32, u64, u32)>,
    bytes: u64,
    /// For all spools together. Each gets an eighth of it in any case.
    most: u64,
    allowed: u64,
}

impl Spool {
    pub fn new(folder: Option<PathBuf>, most: u64) -> Self {
        Self { folder, file: None, pieces: VecDeque::new(), bytes: 0, most, allowed: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn write(&mut self, piece: u32, offset: u64, bytes: &[u8]) -> bool {
        if let Some(folder) = self.folder.take() {
            let places = [folder, std::env::temp_dir()].into_iter().filter(|it| is_own_disk(it));
            self.file = places.map(tempfile::tempfile_in).find_map(Result::ok);
            self.measure_room();
        }
        let file = self.file.as_ref().filter(|_| self.allowed > 0);
        let is_written = file.is_some_and(|file| file.write_all_at(bytes, offset).is_ok());
        if is_written {
            self.pieces.push_back((piece, offset, bytes.len() as u32));
            self.bytes += bytes.len() as u64;
            SPOOLED.fetch_add(bytes.len() as u64, Relaxed);
        }
        is_written
    }

    pub fn file(&self) -> Option<File> {
        self.file.as_ref()?.try_clone().ok()
    }

    pub fn measure_room(&mut self) {
        self.allowed = self.file.as_ref().and_then(|file| fstatfs(file).ok()).map_or(0, |volume| {
            let free = volume.blocks_available().saturating_mul(volume.block_size() as u64);
            let share = free.saturating_add(self.bytes).saturating_sub(SPARE) / 4;
            let is_memory = volume.filesystem_type() == TMPFS_MAGIC;
            let of_others = spooled_bytes().saturating_sub(self.bytes);
            let most = self.most.saturating_sub(of_others).max(self.most / 8);
            share.min(if is_memory { MOST_IN_TMPFS } else { most })
        });
    }

    /// Returns the pieces that it has dropped.
    pub fn shrink(&mut self) -> Vec<u32> {
        let mut dropped = Vec::new();
        while self.bytes > self.allowed
            && let Some((piece, offset, length)) = self.pieces.pop_front()
        {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let blocks = i64::from(length.next_multiple_of(4096));
            // Where that fails, only closing the file gives room back.
            self.file.take_if(|file| fallocate(file, hole, offset as i64, blocks).is_err());
            if self.file.is_none() {
                self.allowed = 0;
            }
            self.bytes -= u64::from(length);
            SPOOLED.fetch_sub(length.into(), Relaxed);
            dropped.push(piece);
        }
        dropped
    }
}

/// A rootless container's own files are behind FUSE, as a bucket's would be.
fn is_own_disk(folder: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    folders::open(folder).is_ok_and(|it| folders::is_local(&it))
        || device(folder) == device("/".as_ref())
}

impl Drop for Spool {
    fn drop(&mut self) {
        SPOOLED.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_pieces_go_and_their_room_comes_back() {
        let folder = tempfile::tempdir().unwrap();
        let mut spool = Spool::new(Some(folder.path().into()), 3 << 20);
        for piece in 0..8 {
            assert!(spool.write(piece, u64::from(piece) << 20, &vec![1; 1 << 20]));
        }
        assert_eq!(spool.shrink(), [0, 1, 2, 3, 4]);
        assert!(spool.file().unwrap().metadata().unwrap().blocks() * 512 < 4 << 20);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
