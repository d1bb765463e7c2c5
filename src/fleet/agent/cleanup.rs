//! What becomes of a run's files. A working folder goes only if each file in it has a copy on the
//! operator's machine; otherwise it moves to the host's folder, where only `delete` removes it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::warn;
use walkdir::{DirEntry, WalkDir};

use super::folder::STATE_VERSION;
use super::run_dir::{COLLECTED_FILE, COPIED_FILE, OUTPUT_FILES, RunDir, STATUS_FILE, WORK_DIR};
use crate::base::digest::Digest;
use crate::base::error::{Context, Result};
use crate::base::stored;
use crate::fleet::protocol::{RECORD_DIR, RunState};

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
        self.stamps.extend(stamp(path));
    }

    fn has(&self, path: &Path) -> bool {
        stamp(path).is_some_and(|stamp| self.stamps.contains(&stamp))
    }
}

/// No program can set the change time, so any write shows.
fn stamp(path: &Path) -> Option<String> {
    let file = path.symlink_metadata().ok()?;
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    let state = format!("{} {} {times:?}", file.ino(), file.size());
    Some(Digest::of([path.as_os_str().as_bytes(), state.as_bytes()]))
}

/// Every file and link in the run's working folder.
fn working_files(run: &RunDir) -> impl Iterator<Item = Result<DirEntry, walkdir::Error>> {
    let has_content = |it: &DirEntry| it.file_type().is_file() || it.file_type().is_symlink();
    let entries = WalkDir::new(run.join(WORK_DIR)).into_iter();
    entries.filter(move |entry| entry.as_ref().map_or(true, has_content))
}

fn is_bytecode(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "pyc")
        && path.parent().is_some_and(|folder| folder.ends_with("__pycache__"))
}

/// Notes the scripts and the links in a working folder that has just been filled.
pub fn note_scripts(run: &RunDir) -> Result<()> {
    let mut copied = Copied::default();
    for file in working_files(run) {
        copied.add(file.or_infrastructure("cannot list the copied scripts")?.path());
    }
    stored::write(&run.join(COPIED_FILE), STATE_VERSION, &copied)
}

/// The output and the record stay, for `logs` and `status`, until the next run.
pub fn clean(run: &RunDir, id: &str, collected: &Copied) -> Result<()> {
    run.spec_with_id(id)?;
    clear_working_folder(run, collected)?;
    if let Err(error) = fs::File::create(run.join(COLLECTED_FILE)) {
        warn!("this run will be collected again: {error}");
    }
    Ok(())
}

/// Removes the run. What nobody has collected is kept, and this returns where.
pub fn remove(run: &RunDir) -> Result<Option<PathBuf>> {
    let mut kept = None;
    if run.join(STATUS_FILE).exists() && !run.join(COLLECTED_FILE).exists() {
        clear_working_folder(run, &Copied::default())?;
        if fs::read_dir(run.join(RECORD_DIR)).is_ok_and(|mut entries| entries.next().is_some()) {
            move_to(&run.join(RECORD_DIR), &run.kept_folder()?.join(KEPT_RECORD))?;
        }
        // Unlike the logs in the record, these also hold trainit's own messages.
        for name in OUTPUT_FILES {
            if run.join(name).metadata().is_ok_and(|file| file.len() > 0) {
                move_to(&run.join(name), &run.kept_folder()?.join(KEPT_RECORD).join(name))?;
            }
        }
        kept = run.kept();
    } else if run.join(STATUS_FILE).exists() {
        keep_strays(run)?;
    }
    remove_tree(&run.path).map(|()| kept)
}

fn clear_working_folder(run: &RunDir, collected: &Copied) -> Result<()> {
    let fresh = run.join(WORK_DIR);
    if fresh.exists() && must_keep(run, collected)? {
        move_to(&fresh, &run.kept_folder()?)?;
    }
    remove_tree(&fresh)?;
    keep_strays(run)
}

/// Whether the working folder may hold a file that exists nowhere else.
fn must_keep(run: &RunDir, collected: &Copied) -> Result<bool> {
    // The processes of a run that recorded no end may still be writing.
    if run.spec()?.keep || !matches!(run.state(), RunState::Ended(_)) {
        return Ok(true);
    }
    let scripts = stored::read(&run.join(COPIED_FILE), STATE_VERSION);
    let scripts: Copied = scripts.ok().flatten().unwrap_or_default();
    let has_copy = |path: &Path| is_bytecode(path) || scripts.has(path) || collected.has(path);
    Ok(!working_files(run).all(|file| file.is_ok_and(|file| has_copy(file.path()))))
}

/// A script that saves to `../out` writes among the run's own files.
fn keep_strays(run: &RunDir) -> Result<()> {
    let names = fs::read_dir(&run.path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let names: Vec<OsString> =
        names.or_infrastructure(format_args!("cannot list {}", run.path.display()))?;
    for name in names.iter().filter(|name| !RunDir::is_own_name(name)) {
        move_to(&run.path.join(name), &run.kept_folder()?.join(KEPT_PARENT).join(name))?;
    }
    Ok(())
}

fn move_to(from: &Path, to: &Path) -> Result<()> {
    (to.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::rename(from, to))
        .or_infrastructure(format_args!("cannot move {} to {}", from.display(), to.display()))
}

/// Removes a tree even if it has read-only folders. It never follows a link.
pub fn remove_tree(path: &Path) -> Result<()> {
    fn make_writable(dir: &Path) -> io::Result<()> {
        fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
        fs::read_dir(dir)?.try_for_each(|entry| match entry? {
            entry if entry.file_type()?.is_dir() => make_writable(&entry.path()),
            _ => Ok(()),
        })
    }
    let removed = match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            make_writable(path).and_then(|()| fs::remove_dir_all(path))
        }
        removed => removed,
    };
    removed.or_infrastructure(format_args!("cannot remove {}", path.display()))
}
