//! Paths as Hadoop reads them.

use std::path::Path;

use crate::data::id::Id;
use crate::data::names::BOOKKEEPING_PREFIX;

/// From the root, with no empty names, `.` or `..`. A NameNode takes no other.
pub fn normalised(path: &str) -> String {
    let mut kept = Vec::new();
    for name in names(path).filter(|&name| name != ".") {
        match name {
            ".." => drop(kept.pop()),
            name => kept.push(name),
        }
    }
    format!("/{}", kept.join("/"))
}

pub fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !name.is_empty())
}

/// The root is its own parent.
pub fn parent(path: &str) -> &str {
    &path[..path.rfind('/').unwrap_or(0).max(1).min(path.len())]
}

/// The path, then each folder above it.
pub fn upwards(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |&path| (path != "/").then(|| parent(path)))
}

pub fn with_slash(folder: &str) -> String {
    format!("{}/", folder.trim_end_matches('/'))
}

/// A new name in `folder` that no other node chooses, and that staging leaves out.
pub fn hidden_in(folder: &str) -> String {
    format!("{}{BOOKKEEPING_PREFIX}draft-{:x}", with_slash(folder), Id::random().0)
}

/// Where the draft of `target` goes: not in a folder of its own, which would show before its
/// first file does and pass for the newest checkpoint.
pub fn folder_for_draft<'a>(root: &'a str, target: &str) -> &'a str {
    if target == root { parent(root) } else { root }
}

/// Hadoop takes no colon, and its command could not list a name with a line break.
pub fn is_usable(name: &Path) -> bool {
    name.to_str().is_some_and(|name| !name.contains(|c: char| c == ':' || c.is_control()))
}
