//! The records that mark a git checkout as trainit's.

use std::path::Path;

use super::books::Books;
use super::manifest::Reader;
use crate::data::fault::{Fallible, OnDisk};

/// Both lie in `.git`, so they go wherever it goes. The first version had them beside `.git`.
pub const RECORD: &str = "git-record";
pub const MANIFEST: &str = "git-manifest";

/// Whether the folder holds a checkout that trainit made.
pub fn is_ours(folder: &Path) -> bool {
    books(folder).is_ok_and(|books| books.has(RECORD))
}

pub fn tracked_files(folder: &Path) -> Fallible<Reader> {
    books(folder)?.list(MANIFEST)
}

pub fn books(folder: &Path) -> Fallible<Books> {
    Books::inside(&folder.join(".git")).reading(folder.join(".git"))
}

/// Moves the first version's files into `.git`. Where that fails, the checkout is not trainit's
/// to change.
pub fn take_over(folder: &Path) {
    let Ok(old) = Books::inside(folder) else { return };
    for name in [MANIFEST, RECORD].into_iter().filter(|name| old.has(name)) {
        if !folder.join(".git").exists() {
            let _ = old.remove(name);
        } else if let Ok(new) = books(folder) {
            let _ = std::fs::rename(old.path(name), new.path(name));
        }
    }
}
