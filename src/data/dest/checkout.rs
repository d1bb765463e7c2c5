//! The records that mark a git checkout as trainit's.

use std::path::Path;

use super::manifest::Reader;
use super::state::StateFiles;
use crate::data::fault::{Fallible, OnDisk};

/// Both lie in `.git`, so they go wherever it goes. Version 1 had them beside `.git`.
pub const RECORD: &str = "git-record";
pub const MANIFEST: &str = "git-manifest";

/// Whether the folder holds a checkout that trainit made.
pub fn is_ours(folder: &Path) -> bool {
    state(folder).is_ok_and(|state| state.has(RECORD))
}

pub fn tracked_files(folder: &Path) -> Fallible<Reader> {
    state(folder)?.list(MANIFEST)
}

pub fn state(folder: &Path) -> Fallible<StateFiles> {
    StateFiles::inside(&folder.join(".git")).reading(folder.join(".git"))
}

/// Moves version 1's files into `.git`. If that fails, the checkout does not count as trainit's.
pub fn migrate(folder: &Path) {
    let Ok(old) = StateFiles::inside(folder) else { return };
    for name in [MANIFEST, RECORD].into_iter().filter(|name| old.has(name)) {
        if !folder.join(".git").exists() {
            let _ = old.remove(&[name]);
        } else if let Ok(new) = state(folder) {
            let _ = std::fs::rename(old.path(name), new.path(name));
        }
    }
}
