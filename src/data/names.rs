//! Names below a folder: how they travel, and which names and link targets stay inside.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};

pub const BOOKKEEPING_PREFIX: &str = ".trainit-";

/// A path below a folder, percent-encoded, as it need not be UTF-8.
pub type Name = String;

pub fn name_of(path: &Path) -> Name {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

pub fn path_of(name: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(name).collect()).into()
}

/// The present second, without the colons that HDFS and SMB refuse in a name.
pub fn now_as_name() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "")
}

/// A source that was once a destination brings records that must not replace ours.
pub fn is_bookkeeping(path: &Path) -> bool {
    path.iter().any(|name| name.as_encoded_bytes().starts_with(BOOKKEEPING_PREFIX.as_bytes()))
}

/// Whether the folder is named as the Hugging Face hub's client names a repository in its cache.
pub fn is_hub_cache_folder(path: &Path) -> bool {
    let parts = path.file_name().and_then(|name| name.to_str()?.split_once("--"));
    matches!(parts, Some(("models" | "datasets" | "spaces" | "kernels", _)))
}

pub fn is_plain(path: &Path) -> bool {
    path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
}

/// Where a link at `path` points, relative to the root, or `None` if that may be outside.
///
/// Going down is always safe, since every other link stays inside too. Going up is predictable
/// only from a real folder: the link's own parents, or one for which `is_folder` holds.
pub fn link_target(
    path: &Path,
    target: &Path,
    is_folder: impl Fn(&Path) -> bool,
) -> Option<PathBuf> {
    let mut reached = path.parent()?.to_owned();
    for part in target.components() {
        match part {
            Component::Normal(name) => reached.push(name),
            Component::CurDir => {}
            Component::ParentDir => {
                let real = (path.starts_with(&reached) && path != reached) || is_folder(&reached);
                if !real || !reached.pop() {
                    return None;
                }
            }
            Component::RootDir | Component::Prefix(_) => return None,
        }
    }
    Some(reached)
}
