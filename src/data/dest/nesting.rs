//! Destinations inside each other share the state of the outermost.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::state::{StateFiles, is_writable, same_volume};
use crate::data::id::Id;
use crate::data::names::{is_bookkeeping, is_plain};

/// How far a destination is searched for inner ones. It may hold millions of files.
const MOST_SEARCHED: usize = 10_000;

/// The outermost destination that `dest` is staged with, and where `dest` lies in it. That is one
/// of the `others`, or one whose record or manifest names `dest`. All paths are canonical.
pub fn root_of(dest: &Path, others: &[PathBuf]) -> (PathBuf, PathBuf) {
    let mut root = dest;
    for outer in dest.ancestors().skip(1) {
        let below = |inner: &Path| inner.strip_prefix(outer).unwrap_or(inner).to_owned();
        let is_listed = || {
            let Ok(state) = StateFiles::of(outer) else { return false };
            let sources = state.record().unwrap_or_default().sources;
            let has_files = || state.manifest()?.has_files_in(&[below(dest)], None);
            sources.values().any(|it| it.under == below(dest) || it.under == below(root))
                || (!sources.is_empty() && is_writable(outer) && has_files().unwrap_or(false))
        };
        let is_named = others.iter().any(|other| other == outer) && is_writable(outer);
        // The record is JSON, so it can only hold a name that is UTF-8.
        if (is_named || is_listed()) && below(dest).to_str().is_some() && same_volume(dest, outer) {
            root = outer;
        }
    }
    (root.to_owned(), dest.strip_prefix(root).unwrap_or(dest).to_owned())
}

/// The destinations inside `dest` that have state files of their own, the outermost first. The current
/// folder and those above it also hold the data of unrelated jobs, and are not searched.
pub fn inner_destinations(dest: &Path) -> Vec<PathBuf> {
    let Ok(root) = dest.canonicalize() else { return Vec::new() };
    if std::env::current_dir().is_ok_and(|current| current.starts_with(&root)) {
        return Vec::new();
    }
    // Breadth first, which `walkdir` cannot do. Of 8 inner destinations with 3000 files each, this
    // finds all, and a depth-first search of the same length finds 3.
    let (mut found, mut folders) = (Vec::new(), VecDeque::from([PathBuf::new()]));
    let mut left = MOST_SEARCHED;
    while let Some(folder) = folders.pop_front().filter(|_| left > 0) {
        for entry in root.join(&folder).read_dir().into_iter().flatten().flatten().take(left) {
            left -= 1;
            let name = entry.file_name();
            if let Some(inner) = name.to_str().and_then(StateFiles::folder_of_record) {
                found.push(folder.join(inner));
            } else if entry.file_type().is_ok_and(|it| it.is_dir())
                && !is_bookkeeping(name.as_ref())
            {
                folders.push_back(folder.join(name));
            }
        }
    }
    found.retain(|under| {
        let folder = root.join(under);
        let is_folder = folder.symlink_metadata().is_ok_and(|found| found.is_dir());
        is_plain(under) && under.to_str().is_some() && is_folder && same_volume(&folder, &root)
    });
    found
}

/// The id, in an outer destination, of a source or object that is staged to `under`.
pub fn nested(id: Id, under: &Path) -> Id {
    under.iter().rev().fold(id, |id, name| Id::of([&id.0.to_le_bytes(), name.as_bytes()]))
}
