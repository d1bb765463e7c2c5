//! Untracked files whose places the next commit needs. git would stop at some, and overwrite the
//! ignored ones without a word.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::command::{Git, paths};
use crate::data::dest::{self, Dest, SetAside};
use crate::data::fault::{Fallible, OnDisk};

pub fn clear(git: &Git, dest: &Dest, under: &Path, commit: &str) -> Fallible<()> {
    let index = git.run(&["ls-files", "-z"])?;
    let tracked: HashSet<_> =
        paths(&index).flat_map(Path::ancestors).chain([Path::new("")]).collect();
    dest::remove_tracked(dest, |path| {
        path.strip_prefix(under).is_ok_and(|it| tracked.contains(it))
    })?;
    let mut aside = SetAside::new(dest);
    // Each is `MODE TYPE HASH<tab>PATH`, and a folder comes before what is in it.
    for line in git.run(&["ls-tree", "-z", "-r", "-t", commit])?.split(|&byte| byte == 0) {
        let mut fields = line.splitn(4, |byte| b" \t".contains(byte));
        let mut field = || fields.next().unwrap_or_default();
        let (_, kind, hash, name) = (field(), field(), field(), OsStr::from_bytes(field()));
        let (path, place) = (Path::new(name), git.folder.join(name));
        // What lies behind a tracked link is not in the checkout's way.
        let is_link = |folder: &Path| git.folder.join(folder).is_symlink();
        let found = match place.symlink_metadata() {
            Ok(found) if !tracked.contains(path) => found,
            _ => continue,
        };
        if (found.is_dir() && kind != b"blob") || path.ancestors().skip(1).any(is_link) {
            continue;
        }
        let hash_it = [OsStr::new("hash-object"), OsStr::new("--"), name];
        if found.is_file() && git.run(&hash_it)?.trim_ascii() == hash {
            std::fs::remove_file(&place).writing(&place)?;
        } else {
            aside.take(&under.join(path), "is in the way of the checkout")?;
        }
    }
    Ok(())
}
