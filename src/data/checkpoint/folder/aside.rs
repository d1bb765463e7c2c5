//! Moves files out of the script's sight without losing them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytesize::ByteSize;
use tracing::warn;

use super::bookkeeping::Bookkeeping;
use crate::base::plural::counted;
use crate::data::checkpoint::naming::folders_of;
use crate::data::fault::{Fallible, OnDisk, shown};
use crate::data::folders::{self, Folders, move_file};
use crate::data::names::{Name, path_of};

const TORN: &str = "torn";
/// How many sets of torn files stay. A job that keeps crashing must not fill the disk with them.
const TORN_KEPT: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Torn,
    /// It may be whole, and the only copy. trainit never removes it.
    Displaced,
}

pub fn set_aside(book: &Bookkeeping, names: &[&Name], reason: Reason) -> Fallible<()> {
    let Some(first) = names.first() else { return Ok(()) };
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(':', "");
    let kind = if reason == Reason::Torn { TORN } else { "kept" };
    let place = book.make(&format!("{kind}/{time}"))?;
    let (root, aside) =
        (folders::open(&book.root).reading(&book.root)?, folders::open(&place).writing(&place)?);
    let (mut from, mut to) = (Folders::new(&root), Folders::new(&aside));
    for path in names.iter().map(|name| path_of(name)) {
        // Inside the checkpoint folder, a search for `**/*.pt` would still find it.
        let target =
            if book.is_inside() { path.with_added_extension("aside") } else { path.clone() };
        let (to, new) = to.make_parent(&target).writing(&place)?;
        match from.find_parent(&path).and_then(|(from, old)| move_file(from, old, to, new)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            moved => moved.writing(book.root.join(&path))?,
        }
    }
    let example = shown(&path_of(folders_of(first).next().unwrap_or(first)));
    let what = match reason {
        Reason::Torn => "of no whole save",
        Reason::Displaced => "that the save to resume from does not have",
    };
    let files = counted(names.len(), "file");
    warn!("checkpoint: set aside {files} {what} ({example}) in {}", place.display());
    Ok(())
}

pub fn trim(book: &Bookkeeping) {
    torn_sets(book).iter().rev().skip(TORN_KEPT).for_each(|old| drop(fs::remove_dir_all(old)));
}

/// The oldest first.
fn torn_sets(book: &Bookkeeping) -> Vec<PathBuf> {
    let entries = fs::read_dir(book.path(TORN)).into_iter().flatten().flatten();
    let mut sets = Vec::from_iter(entries.map(|entry| entry.path()));
    sets.sort();
    sets
}

pub fn torn_bytes(book: &Bookkeeping) -> u64 {
    bytes_in(&book.path(TORN))
}

fn bytes_in(folder: &Path) -> u64 {
    let files =
        walkdir::WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_file());
    files.filter_map(|file| file.metadata().ok()).map(|found| found.len()).sum()
}

/// Removes torn files, the oldest first, until so many bytes are free.
pub fn make_room(book: &Bookkeeping, wanted: u64) {
    for set in torn_sets(book).iter().take_while(|_| book.free_bytes() < wanted) {
        let bytes = ByteSize(bytes_in(set));
        if fs::remove_dir_all(set).is_ok() {
            warn!("checkpoint: removed {} ({bytes} of torn files) to make room", set.display());
        }
    }
}

/// On a full disk, frees enough for the bookkeeping.
pub fn unblock(book: &Bookkeeping) {
    if book.is_full() {
        book.spend_reserve();
        make_room(book, 1 << 20);
    }
}
