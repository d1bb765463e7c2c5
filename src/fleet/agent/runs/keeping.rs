//! What becomes of a run's files. A working folder goes only if each file in it has a copy on the
//! operator's machine; otherwise it moves to the host's folder, where only `delete` removes it.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{OWN_NAMES, RunDir, remove_tree};
use crate::base::digest::Digest;
use crate::base::error::{Context, Result};
use crate::base::stored;
use crate::fleet::agent::STATE_VERSION;
use crate::fleet::protocol::RunState;

/// In a kept folder: the record, if it was not collected, and what the run wrote to `..`.
const KEPT_RECORD: &str = "trainit-record";
const KEPT_PARENT: &str = "trainit-parent";

/// Files of a working folder that the operator has too, as they were when they were copied.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Copied {
    stamps: BTreeSet<String>,
}

impl Copied {
    /// A file that cannot be looked at is not noted, and so is kept.
    pub fn add(&mut self, path: &Path) {
        self.stamps.extend(path.symlink_metadata().map(|file| stamp(path, &file)));
    }

    fn has(&self, path: &Path, file: &Metadata) -> bool {
        self.stamps.contains(&stamp(path, file))
    }
}

/// No program can set the change time, so any write shows.
fn stamp(path: &Path, file: &Metadata) -> String {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    let state = format!("{} {} {times:?}", file.ino(), file.size());
    Digest::of([path.as_os_str().as_bytes(), state.as_bytes()])
}

/// Whether the test holds for every file and link below `root`. It ends at the first that fails.
fn all_files(root: &Path, test: &mut impl FnMut(&Path, &Metadata) -> bool) -> io::Result<bool> {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let (path, file) = (entry.path(), entry.metadata()?);
            if file.is_dir() {
                folders.push(path);
            } else if (file.is_file() || file.is_symlink()) && !test(&path, &file) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn is_bytecode(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "pyc")
        && path.parent().is_some_and(|folder| folder.ends_with("__pycache__"))
}

/// Whether the name has the form `JOB-ID-HOST`.
pub fn is_kept_folder(name: &OsStr) -> bool {
    static FORM: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("-[0-9]{8}-[0-9]{6}-[0-9a-f]{4}-").expect("it is valid"));
    FORM.is_match(name.as_bytes())
}

impl RunDir {
    /// Notes the scripts and the links in a working folder that has just been filled.
    pub(super) fn note_copy(&self) -> Result<()> {
        let mut copied = Copied::default();
        all_files(&self.fresh_folder(), &mut |path, file| {
            copied.stamps.insert(stamp(path, file));
            true
        })
        .or_infrastructure("cannot list the copied scripts")?;
        stored::write(&self.copied_file(), STATE_VERSION, &copied)
    }

    /// The output and the record stay, for `logs` and `status`, until the next run.
    pub fn clean(&self, id: &str, collected: &Copied) -> Result<()> {
        self.spec_with_id(id)?;
        self.clear_working_folder(collected)?;
        if let Err(error) = fs::File::create(self.collected_file()) {
            warn!("this run will be collected again: {error}");
        }
        Ok(())
    }

    /// Removes the run. What nobody has collected is kept, and this returns where.
    pub fn remove(&self) -> Result<Option<PathBuf>> {
        let mut kept = None;
        if self.status_file().exists() && !self.collected_file().exists() {
            self.clear_working_folder(&Copied::default())?;
            if fs::read_dir(self.record()).is_ok_and(|mut entries| entries.next().is_some()) {
                move_to(&self.record(), &self.kept_folder()?.join(KEPT_RECORD))?;
            }
            // They also hold what trainit itself said.
            for output in self.output_files() {
                if output.metadata().is_ok_and(|file| file.len() > 0) {
                    let name = output.file_name().unwrap_or_default();
                    move_to(&output, &self.kept_folder()?.join(KEPT_RECORD).join(name))?;
                }
            }
            kept = self.kept();
        } else if self.status_file().exists() {
            self.keep_strays()?;
        }
        remove_tree(&self.path)
            .or_infrastructure(format_args!("cannot remove {}", self.path.display()))?;
        Ok(kept)
    }

    fn clear_working_folder(&self, collected: &Copied) -> Result<()> {
        let fresh = self.fresh_folder();
        if fresh.exists() && self.must_keep(collected)? {
            move_to(&fresh, &self.kept_folder()?)?;
        }
        remove_tree(&fresh).or_infrastructure(format_args!("cannot remove {}", fresh.display()))?;
        self.keep_strays()
    }

    /// In any doubt, yes.
    fn must_keep(&self, collected: &Copied) -> Result<bool> {
        // The processes of a run that left no word may still be writing.
        if self.spec()?.keep || !matches!(self.state(), RunState::Ended(_)) {
            return Ok(true);
        }
        let scripts = stored::read(&self.copied_file(), STATE_VERSION);
        let scripts: Copied = scripts.ok().flatten().unwrap_or_default();
        let has_copies = all_files(&self.fresh_folder(), &mut |path, file| {
            is_bytecode(path) || scripts.has(path, file) || collected.has(path, file)
        });
        Ok(!has_copies.unwrap_or(false))
    }

    /// A script that saves to `../out` writes among the run's own files.
    fn keep_strays(&self) -> Result<()> {
        let names = fs::read_dir(&self.path)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let names: Vec<OsString> =
            names.or_infrastructure(format_args!("cannot list {}", self.path.display()))?;
        for name in names.iter().filter(|name| !OWN_NAMES.iter().any(|own| name == own)) {
            move_to(&self.path.join(name), &self.kept_folder()?.join(KEPT_PARENT).join(name))?;
        }
        Ok(())
    }

    pub fn kept_name(&self) -> Result<String> {
        let (spec, folder) = (self.spec()?, self.host_folder());
        let host = folder.state.file_name().unwrap_or_default().display();
        Ok(format!("{}-{}-{host}", spec.job, spec.id))
    }

    fn kept_folder(&self) -> Result<PathBuf> {
        Ok(self.host_folder().dir.join(self.kept_name()?))
    }

    /// Where the run's files have moved, if they have.
    pub(super) fn kept(&self) -> Option<PathBuf> {
        self.kept_folder().ok().filter(|folder| folder.exists())
    }
}

fn move_to(from: &Path, to: &Path) -> Result<()> {
    (to.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::rename(from, to))
        .or_infrastructure(format_args!("cannot move {} to {}", from.display(), to.display()))
}
