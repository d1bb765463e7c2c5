//! The files of a run that cross the connection: the scripts before it, and the results after it.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

use tracing::warn;

use super::cleanup::{self, Copied, remove_tree};
use super::folder::{STATE_VERSION, StateFile};
use super::inventory::Inventory;
use super::owners::Owners;
use super::run_dir::{JOB_FILE, RunDir, SPEC_FILE, WORK_DIR};
use super::session::Session;
use crate::base::error::{Context, Result};
use crate::base::stored;
use crate::fleet::files::{self, Globs};
use crate::fleet::protocol::{FILES_DIR, RECORD_DIR, RunSpec};

/// Replaces the job's earlier run with one that is ready to start.
pub fn stage(run: &RunDir, spec: &RunSpec, job_file: &str, session: &Session) -> Result<()> {
    if run.is_running() {
        return Err(run.taken_over());
    }
    if let Some(kept) = cleanup::remove(run)? {
        warn!("the earlier run was never collected: kept {}", kept.display());
    }
    fs::create_dir_all(run.join(RECORD_DIR))
        .and_then(|()| fs::write(run.join(JOB_FILE), job_file))
        .or_infrastructure(format_args!("cannot prepare {}", run.path.display()))?;
    stored::write(&run.join(SPEC_FILE), STATE_VERSION, spec)?;
    if spec.fresh_folder {
        let filled = session
            .receive_archive(&run.join(WORK_DIR))
            .and_then(|()| link_data(run))
            .and_then(|()| cleanup::note_scripts(run));
        // Half a copy is of no use, and may be what fills the disk.
        filled.inspect_err(|_| drop(remove_tree(&run.path)))?;
    }
    Ok(())
}

/// Links the data into a fresh working folder, so that relative paths to it still work.
fn link_data(run: &RunDir) -> Result<()> {
    let folder = run.host_folder();
    for dest in Inventory::load(&folder)?.destinations() {
        let dest: PathBuf = dest.components().filter(|part| *part != Component::CurDir).collect();
        if dest.components().all(|part| matches!(part, Component::Normal(_))) {
            link_into(&folder.dir, &run.join(WORK_DIR), &dest)
                .or_infrastructure(format_args!("cannot link to {}", dest.display()))?;
        }
    }
    Ok(())
}

/// Links `to/path` to `from/path`. Where the scripts have that name, they win.
fn link_into(from: &Path, to: &Path, path: &Path) -> io::Result<()> {
    let (target, link) = (from.join(path), to.join(path));
    if link.symlink_metadata().is_err() {
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        return symlink(target, link);
    }
    if link.is_symlink() || !link.is_dir() || !target.is_dir() {
        return Ok(());
    }
    for entry in fs::read_dir(target)? {
        let name = entry?.file_name();
        if !name.as_encoded_bytes().starts_with(b".trainit") {
            link_into(from, to, &path.join(name))?;
        }
    }
    Ok(())
}

/// Whether the run was started from these files.
pub fn was_staged(run: &RunDir, job_file: &str, scripts: Option<(Vec<PathBuf>, String)>) -> bool {
    fs::read_to_string(run.join(JOB_FILE)).is_ok_and(|text| text == job_file)
        && scripts.is_none_or(|(names, digest)| {
            files::digest(&run.join(WORK_DIR), &names).is_ok_and(|found| found == digest)
        })
}

/// Sends the record and the files that `collect` names, and returns the latter.
pub fn collect(run: &RunDir, id: &str, session: &Session) -> Result<Copied> {
    let spec = run.spec_with_id(id)?;
    let (workdir, chosen) = (run.workdir(&spec), Globs::new(&spec.collect)?);
    let doing = "cannot collect the run's files";
    let (mut paths, mut copied) = (Vec::new(), Copied::default());
    for path in files::walk(&run.join(RECORD_DIR), |_| false).or_infrastructure(doing)? {
        paths.push((run.join(RECORD_DIR).join(&path), Path::new(RECORD_DIR).join(path)));
    }
    // Another operator may have collected the run and cleaned up already.
    if workdir.exists() {
        let changed_at = |path: &Path| path.metadata().ok().map(|it| (it.ctime(), it.ctime_nsec()));
        // In a folder that projects share, an older file may be another's result.
        let is_shared =
            !spec.fresh_folder && Owners::load(&run.host_folder())?.are_of_several_projects();
        let start = changed_at(&run.join(SPEC_FILE)).filter(|_| is_shared);
        let mut files = chosen.files_in(&workdir).or_infrastructure(doing)?;
        files.retain(|path| changed_at(&workdir.join(path)) >= start);
        for path in files {
            copied.add(&workdir.join(&path));
            paths.push((workdir.join(&path), Path::new(FILES_DIR).join(path)));
        }
    }
    let sent = session.sender.archive(|tar| {
        // Links are followed, so the operator gets nothing but plain files.
        paths.retain(|(path, _)| path.is_file());
        paths.iter().try_for_each(|(path, name)| files::add(tar, path, name))
    });
    sent.or_infrastructure(doing).map(|()| copied)
}
