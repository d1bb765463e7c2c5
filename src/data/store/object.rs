//! The files and folders that a store lists, and their keys.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::data::folders::Time;

pub const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    File,
    Folder,
    Link(PathBuf),
}

#[derive(Debug, Clone, Default)]
pub struct Object {
    /// Its path below the listed folder, and so below the destination.
    pub name: PathBuf,
    /// The store's name for that folder, ending in a slash unless it is empty.
    pub base: Arc<str>,
    pub kind: Kind,
    pub size: Option<u64>,
    /// Changes when the content does.
    pub version: Option<String>,
    /// Whether any range of it can be read, with a check that it is still this version.
    pub ranged: bool,
    pub mode: Option<u32>,
    pub time: Option<Time>,
}

impl Object {
    pub(super) fn key(&self) -> String {
        format!("{}{}", self.base, self.name.display())
    }

    pub(super) fn folder(name: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            kind: Kind::Folder,
            version: Some(String::new()),
            ..Self::default()
        }
    }
}

pub enum Listing {
    One(Object),
    Folder(Vec<Object>),
}

/// The time of the last status change shows a rewrite that kept the size and put the date back.
pub fn file_version(found: &Metadata) -> Option<String> {
    let modified = format!("{:x}.{:x}", found.mtime(), found.mtime_nsec());
    let changed = format!("{:x}.{:x}", found.ctime(), found.ctime_nsec());
    found.is_file().then(|| format!("{:x} {modified} {changed}", found.len()))
}

/// `name` below `root`, or `root` itself if `name` is empty.
pub fn below(root: &str, name: &Path) -> Fallible<String> {
    let name =
        name.to_str().ok_or_else(|| Error::data("its name is not UTF-8").hint("rename it"))?;
    let slash = if name.is_empty() || root.is_empty() || root.ends_with('/') { "" } else { "/" };
    Ok(format!("{root}{slash}{name}"))
}

/// Splits a key into the folder, with its slash, and the last name.
pub fn split_key(key: &str) -> (&str, &str) {
    key.split_at(key.rfind('/').map_or(0, |slash| slash + 1))
}

/// For a pattern, the folder that precedes its first wildcard.
pub fn glob_base(path: &str) -> Option<&str> {
    Some(split_key(&path[..path.find(WILDCARDS)?]).0)
}
