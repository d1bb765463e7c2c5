//! Untracked files whose places the next commit needs. git would stop at some, and overwrite the
//! ignored ones without a word.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Git;
use crate::data::dest::Aside;
use crate::data::fault::{Fallible, OnDisk};

impl Git<'_> {
    pub(super) fn clear_the_way(&self, commit: &str) -> Fallible<()> {
        let index = self.run(&["ls-files", "-z"])?;
        let tracked = index.split(|&byte| byte == 0).map(|name| Path::new(OsStr::from_bytes(name)));
        let tracked: HashSet<_> = tracked.flat_map(Path::ancestors).collect();
        let inner =
            |path: &Path| path.strip_prefix(self.under).is_ok_and(|it| tracked.contains(it));
        self.dest.uncover(inner)?;
        let mut aside = Aside::new(self.dest);
        // Each is `MODE TYPE HASH<tab>PATH`, and a folder comes before what is in it.
        for line in self.run(&["ls-tree", "-z", "-r", "-t", commit])?.split(|&byte| byte == 0) {
            let mut fields = line.splitn(4, |byte| b" \t".contains(byte));
            let mut field = || fields.next().unwrap_or_default();
            let (_, kind, hash, name) = (field(), field(), field(), OsStr::from_bytes(field()));
            let (path, place) = (Path::new(name), self.folder.join(name));
            // What lies behind a tracked link is not in the checkout's way.
            let is_link = |folder: &Path| self.folder.join(folder).is_symlink();
            let found = match place.symlink_metadata() {
                Ok(found) if !tracked.contains(path) => found,
                _ => continue,
            };
            if (found.is_dir() && kind != b"blob") || path.ancestors().skip(1).any(is_link) {
                continue;
            }
            let hash_it = [OsStr::new("hash-object"), OsStr::new("--"), name];
            if found.is_file() && self.run(&hash_it)?.trim_ascii() == hash {
                std::fs::remove_file(&place).writing(&place)?;
            } else {
                aside.take(&self.under.join(path), "is in the way of the checkout")?;
            }
        }
        Ok(())
    }
}
