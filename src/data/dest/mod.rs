//! A destination and its bookkeeping, which `books` keeps beside it where that can be done.
//!
//! - The `manifest` lists every path that trainit may have put there, and from which object.
//! - The `record` names the sources and who keeps them, and says whether the manifest is true.
//! - The `work` folder holds what is being downloaded.
//!
//! Destinations that one job nests in each other are staged as one, so that they can clash.

mod aside;
mod books;
pub mod checkout;
mod claims;
mod clashes;
mod lock;
pub mod manifest;
mod nesting;
mod overlaps;
mod plan;
mod publish;
mod record;
mod removal;
mod sources;
mod survey;
mod takeover;
mod work;

use std::path::{Path, PathBuf};
use std::time::Duration;

use cap_std::fs::Dir;
use indexmap::IndexMap;

pub use self::aside::Aside;
pub use self::books::Books;
use self::books::{LOCK, MANIFEST, SETUP};
use self::claims::Claims;
pub use self::claims::in_use;
use self::manifest::Entry;
pub use self::nesting::{inner_destinations, nested, root_of};
use self::record::Record;
pub use self::record::flush_later;
pub use self::removal::remove;
pub use self::sources::{Asked, Part};
pub use self::work::{Manner, Work};
use super::fault::{Fallible, OnDisk};
use super::folders::{Folders, open};
use super::id::Id;
use super::source::Item;
use crate::os::host::boot_id;

/// What a destination should hold, in order: an overlay replaces what comes before it.
pub type Wanted = IndexMap<Id, Item>;

/// A destination that this process alone may change.
pub struct Dest {
    /// As the user spelt it.
    pub path: PathBuf,
    pub dir: Dir,
    /// Whether data must be on the disk before it is recorded.
    pub flush: bool,
    books: Books,
    record: Record,
    claims: Claims,
    _lock: lock::Lock,
}

impl Dest {
    pub fn lock(
        path: &Path,
        flush: bool,
        patience: Duration,
        check: impl Fn() -> Fallible<()>,
    ) -> Fallible<Self> {
        let dir = open(path).writing(path)?;
        let waiting = lock::Waiting { path, patience, check: &check };
        let (books, lock) = waiting.lock()?;
        // Another host cannot tell whether this one has rebooted since.
        let flush = flush || boot_id().is_none() || !is_local(&dir);
        let claims = Claims::open(&books);
        let (path, record) = (path.to_owned(), Record::default());
        let mut dest = Self { path, dir, flush, books, record, claims, _lock: lock };
        dest.open_books(&waiting)?;
        Ok(dest)
    }
}

/// Whether anybody has begun to stage data there.
pub fn is_destination(path: &Path) -> bool {
    books_of(path).is_some_and(|(books, _)| books.has(LOCK) || books.has(MANIFEST))
}

/// Whether a staged file in `path` is gone, or is not as it was staged. No source is asked.
pub fn has_changed(path: &Path) -> bool {
    let look = || -> Option<bool> {
        let (root, under) = root_of(&path.canonicalize().ok()?, &[]);
        let mut all = [Books::of(&root), Books::inside(&root)].into_iter().flatten();
        let mut manifest = all.find(|books| books.has(MANIFEST))?.list(MANIFEST).ok()?;
        let dir = open(&root).ok()?;
        let mut folders = Folders::new(&dir);
        while let Some((_, entry, path)) = manifest.next_entry().ok()? {
            if matches!(entry, Entry::File { .. } | Entry::Link(_))
                && path.starts_with(&under)
                && !Entry::at(&mut folders, &path).ok()?.is_some_and(|it| entry.describes(it))
            {
                return Some(true);
            }
        }
        None
    };
    look().unwrap_or(false)
}

/// A place outside the destination `path` for the notes of the setup steps that run in it.
/// They go when the destination does.
pub fn setup_notes(path: &Path) -> Option<PathBuf> {
    let (books, under) = books_of(path).filter(|(books, _)| books.is_beside && books.has(LOCK))?;
    Some(books.path(SETUP).join(nested(Id::default(), &under).to_string()))
}

/// The books that speak of this very folder, and where it lies in theirs.
fn books_of(path: &Path) -> Option<(Books, PathBuf)> {
    let (root, under) = root_of(&path.canonicalize().ok()?, &[]);
    let books = Books::of(&root).ok()?;
    let outlived = books.record().is_ok_and(|record| books.has_outlived(&record, &root));
    (!outlived).then_some((books, under))
}

/// Whether the file system is of a kind that only one host mounts at a time.
fn is_local(dir: &Dir) -> bool {
    const EXT: u32 = 0xEF53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683E;
    const ZFS: u32 = 0x2FC1_2FC1;
    const F2FS: u32 = 0xF2F5_2010;
    const TMPFS: u32 = 0x0102_1994;
    const OVERLAY: u32 = 0x794C_7630;
    let kind = nix::sys::statfs::fstatfs(dir).map(|about| about.filesystem_type().0 as u32);
    matches!(kind, Ok(EXT | XFS | BTRFS | ZFS | F2FS | TMPFS | OVERLAY))
}
