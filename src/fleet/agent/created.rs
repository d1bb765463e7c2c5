//! The files and folders that steps have created, so that `delete` removes none of the user's.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::folder::StateFile;
use super::run_dir::is_kept_folder;
use crate::base::error::{Context, Result};
use crate::fleet::files;

/// It may be long, so it has a file of its own, which an `init` with nothing to do never reads.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Created {
    paths: BTreeMap<PathBuf, Stamp>,
}

impl StateFile for Created {
    const NAME: &str = "made.json";
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stamp {
    Folder,
    /// Its size and time, to tell whether somebody has changed it since.
    File(u64, i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let entry = path.symlink_metadata().ok()?;
        Some(match entry.is_dir() {
            true => Self::Folder,
            false => Self::File(entry.size(), entry.mtime(), entry.mtime_nsec()),
        })
    }
}

impl Created {
    /// Notes the folders that creating `path` is about to create.
    pub fn expect_folder(&mut self, path: &Path) {
        let missing = path.ancestors().take_while(|up| up.file_name().is_some() && !up.exists());
        self.paths.extend(missing.map(|up| (up.to_owned(), Stamp::Folder)));
    }

    pub fn add(&mut self, path: &Path) {
        // JSON holds only UTF-8 names, so `delete` leaves any other file alone.
        if let Some(stamp) = Stamp::of(path).filter(|_| path.to_str().is_some()) {
            self.paths.insert(path.to_owned(), stamp);
        }
    }

    /// Does the work, and notes what appeared under `root` meanwhile, whether it succeeded or not.
    pub fn watch<T>(&mut self, root: &Path, work: impl FnOnce() -> T) -> Result<T> {
        let is_unreadable =
            |path: &Path| access(&root.join(path), AccessFlags::R_OK) == Err(Errno::EACCES);
        // Another job's files may be moved here while the step runs.
        let skip =
            |path: &Path| path.file_name().is_some_and(is_kept_folder) || is_unreadable(path);
        let list = || files::walk(root, skip).or_infrastructure("cannot list the folder");
        let before: HashSet<_> = list()?.into_iter().collect();
        // A file that the user has changed is theirs from then on.
        self.paths.retain(|path, stamp| Stamp::of(path) == Some(*stamp));
        // A file of the user's that the work moves or links is still theirs.
        let identity = |path: &Path| {
            path.symlink_metadata().ok().map(|file| (file.ino(), file.created().ok()))
        };
        let others =
            before.iter().map(|path| root.join(path)).filter(|path| !self.paths.contains_key(path));
        let theirs: HashSet<_> = others.filter_map(|path| identity(&path)).collect();
        let result = work();
        let ours: Vec<_> = std::mem::take(&mut self.paths).into_keys().collect();
        ours.iter().for_each(|path| self.add(path));
        for new in list()?.into_iter().filter(|path| !before.contains(path)) {
            let new = root.join(new);
            if identity(&new).is_some_and(|file| !theirs.contains(&file)) {
                self.add(&new);
            }
        }
        Ok(result)
    }

    /// Forgets each `.git` that has changed since a step made it, so that none is half removed.
    pub fn spare_repositories_in_use(&mut self) {
        let git_dir =
            |path: &Path| path.ancestors().find(|up| up.ends_with(".git")).map(Path::to_owned);
        let is_untouched = |dir: &PathBuf| {
            !dir.is_dir()
                || files::walk(dir, |_| false)
                    .is_ok_and(|names| names.iter().all(|name| self.is_unchanged(&dir.join(name))))
        };
        let mut in_use: BTreeSet<_> = self.paths.keys().filter_map(|path| git_dir(path)).collect();
        in_use.retain(|dir| !is_untouched(dir));
        self.paths.retain(|path, _| git_dir(path).is_none_or(|dir| !in_use.contains(&dir)));
    }

    pub fn is_unchanged_file(&self, path: &Path) -> bool {
        self.is_unchanged(path) && self.paths[path] != Stamp::Folder
    }

    fn is_unchanged(&self, path: &Path) -> bool {
        self.paths.get(path).is_some_and(|stamp| Stamp::of(path) == Some(*stamp))
    }

    /// Says whether the file was ours and unchanged, and so is gone now.
    pub fn remove_file(&self, path: &Path) -> Result<bool> {
        if !self.is_unchanged_file(path) {
            return Ok(false);
        }
        match fs::remove_file(path) {
            // Another host that shares the folder was quicker.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            removed => removed
                .map(|()| true)
                .or_infrastructure(format_args!("cannot remove {}", path.display())),
        }
    }

    pub fn remove_files(&self) -> Result<usize> {
        self.paths.keys().map(|path| self.remove_file(path).map(usize::from)).sum()
    }

    pub fn remove_empty_folders(&self) {
        for (path, _) in self.paths.iter().rev().filter(|(_, stamp)| **stamp == Stamp::Folder) {
            // One that holds somebody else's files stays.
            let _ = fs::remove_dir(path);
        }
    }
}
