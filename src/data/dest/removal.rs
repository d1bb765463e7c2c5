//! Removes what a manifest lists, and nothing else.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use cap_std::fs::MetadataExt;

use super::manifest::{Entry, Reader};
use super::survey::{Fate, Survey};
use super::{
    DRAFT, Dest, GIT_MANIFEST, GIT_RECORD, LOCK, MANIFEST, SHARD, is_destination, remove_if_present,
};
use crate::data::fault::{Attempt, OnDisk};
use crate::data::folders::{Folders, set_mode};
use crate::data::{Removal, git};

const PATIENCE: Duration = Duration::from_secs(60);

pub fn remove(path: &Path) -> Attempt<Removal> {
    if !is_destination(path) {
        return Ok(Removal::Done);
    }
    let dest = Dest::try_lock(path, PATIENCE)?;
    let is_checkout = dest.dir.exists(GIT_RECORD) && dest.dir.exists(".git");
    if is_checkout && let Some(reason) = git::reason_to_keep(&dest) {
        return Ok(Removal::Kept { reason });
    }
    dest.withdraw_record()?;
    let everything = Survey::default();
    dest.remove_listed(MANIFEST, &everything, || Ok(()))?;
    dest.remove_listed(GIT_MANIFEST, &everything, || Ok(()))?;
    if is_checkout {
        dest.dir.remove_dir_all(".git").writing(path.join(".git"))?;
    }
    dest.remove_work_folders(None);
    for name in [MANIFEST, GIT_MANIFEST, GIT_RECORD, SHARD, DRAFT, LOCK] {
        remove_if_present(&dest.dir, name).writing(path.join(name))?;
    }
    drop(dest);
    // It stays if the user has files in it, or if it is a mount point.
    let _ = std::fs::remove_dir(path);
    Ok(Removal::Done)
}

impl Dest {
    /// Removes the files of the objects that are dropped, and the folders which that leaves empty.
    /// Makes all listed folders writable on the way.
    pub(super) fn remove_listed(
        &self,
        manifest: &str,
        survey: &Survey,
        check: impl Fn() -> Attempt<()>,
    ) -> Attempt<()> {
        let mut folders = Folders::new(&self.dir);
        let mut entries = Reader::open(&self.dir, manifest)?;
        while let Some((_, entry, path)) = entries.next_entry()? {
            if matches!(entry, Entry::Folder(Some((mode, _))) if mode & 0o700 != 0o700)
                && let Ok(folder) = folders.find(&path)
                && let Ok(found) = folder.dir_metadata()
            {
                set_mode(folder, found.mode() | 0o700);
            }
        }

        let mut emptied = BTreeSet::new();
        let mut entries = Reader::open(&self.dir, manifest)?;
        while let Some((object, entry, path)) = entries.next_entry()? {
            check()?;
            if survey.fate(object) != Fate::Drop
                || survey.owner(&path).is_some_and(|fate| fate != Fate::Drop)
            {
                continue;
            }
            let is_folder = matches!(entry, Entry::Folder(_));
            for folder in path.ancestors().skip(usize::from(!is_folder)) {
                if emptied.contains(folder) {
                    break;
                }
                emptied.insert(folder.to_owned());
            }
            if is_folder {
                continue;
            }
            match folders.find_parent(&path).and_then(|(folder, name)| folder.remove_file(name)) {
                Ok(()) => {}
                // It is gone, or the user has put something of another kind in its place.
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::ENOENT | libc::ENOTDIR | libc::EISDIR | libc::ELOOP)
                    ) => {}
                Err(error) => return Err(error).writing(self.path.join(path)),
            }
        }
        for path in emptied.iter().rev().filter(|path| !survey.folder_stays(path)) {
            // One that still holds anything stays.
            let _ = folders.find_parent(path).and_then(|(folder, name)| folder.remove_dir(name));
        }
        Ok(())
    }
}
