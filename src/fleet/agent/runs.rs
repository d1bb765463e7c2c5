//! The latest run of one job on this host: its files, from the copy of the scripts to the clean-up.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::Pid;
use tracing::{info, warn};

use super::keeper::{self, MARKER, READY, Status};
use super::ledger::Ledger;
use super::session::Session;
use super::{Folder, STATE_VERSION};
use crate::error::{Context, Error, Result};
use crate::fleet::files::{self, Globs};
use crate::fleet::protocol::{EndedBy, Env, Reply, RunSpec, RunState, RunStatus};
use crate::{record, stored};

const JOB_FILE: &str = "job.yaml";
/// The two folders in the tar of a finished run.
pub const RECORD_DIR: &str = "record";
pub const FILES_DIR: &str = "files";
const KEPT_RECORD: &str = "trainit-record";
const JOBS_DIR: &str = "jobs";

pub struct RunDir {
    path: PathBuf,
}

impl RunDir {
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub(super) fn of(folder: &Folder, job: &str) -> Self {
        Self { path: folder.state.join(JOBS_DIR).join(job) }
    }

    pub(super) fn all(folder: &Folder) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(folder.state.join(JOBS_DIR)).into_iter().flatten().flatten();
        entries.map(|entry| Self { path: entry.path() })
    }

    /// The name of a job that is running in the folder.
    pub(super) fn running(folder: &Folder) -> Option<String> {
        Self::all(folder).find(Self::is_running).map(|run| run.job())
    }

    pub fn job(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn job_file(&self) -> PathBuf {
        self.path.join(JOB_FILE)
    }

    pub fn record(&self) -> PathBuf {
        self.path.join(RECORD_DIR)
    }

    pub fn lock_file(&self) -> PathBuf {
        self.path.join("lock")
    }

    pub fn status_file(&self) -> PathBuf {
        self.path.join("status.json")
    }

    pub fn output_files(&self) -> [PathBuf; 2] {
        ["stdout", "stderr"].map(|name| self.path.join(name))
    }

    fn spec_file(&self) -> PathBuf {
        self.path.join("run.json")
    }

    fn collected_file(&self) -> PathBuf {
        self.path.join("collected")
    }

    fn fresh_folder(&self) -> PathBuf {
        self.path.join("work")
    }

    /// The host's folder, which is `DIR` in `DIR/.trainit-fleet/HOST/jobs/JOB`.
    fn host_folder(&self) -> Folder {
        let up = |steps| self.path.ancestors().nth(steps).unwrap_or(&self.path).to_owned();
        Folder { dir: up(4), state: up(2) }
    }

    fn workdir(&self, spec: &RunSpec) -> PathBuf {
        if spec.fresh_folder { self.fresh_folder() } else { self.host_folder().dir }
    }

    /// Two hosts of one run may be the same machine.
    pub fn marker(&self, id: &str) -> String {
        format!("{id} {}", self.path.display())
    }

    pub fn spec(&self) -> Result<RunSpec> {
        let missing = || Error::infrastructure(format!("{} holds no run", self.path.display()));
        stored::read(&self.spec_file(), STATE_VERSION)?.ok_or_else(missing)
    }

    pub fn spec_with_id(&self, id: &str) -> Result<RunSpec> {
        Some(self.spec()?).filter(|spec| spec.id == id).ok_or_else(|| self.taken_over())
    }

    fn taken_over(&self) -> Error {
        Error::infrastructure(format!("another run of `{}` was started meanwhile", self.job()))
            .hint("to run two at once, give each its own `--name` and ports")
    }

    pub fn is_running(&self) -> bool {
        File::open(self.lock_file())
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// A reboot may leave the file empty, which tells as little as none.
    fn keeper_status(&self) -> Option<Status> {
        stored::read(&self.status_file(), STATE_VERSION).ok().flatten()
    }

    /// `None` if no run was ever started.
    pub fn status(&self) -> Result<Option<RunStatus>> {
        if !self.status_file().exists() {
            return Ok(None);
        }
        let state = match self.is_running() {
            true => RunState::Running,
            false => {
                self.keeper_status().and_then(|s| s.end).map_or(RunState::Vanished, RunState::Ended)
            }
        };
        let (run, collected) = (self.spec()?, self.collected_file().exists());
        Ok(Some(RunStatus { run, state, collected, nodes: self.nodes() }))
    }

    pub fn status_of(&self, id: &str) -> Result<RunStatus> {
        self.status()?.filter(|status| status.run.id == id).ok_or_else(|| self.taken_over())
    }

    /// None, until the first has written its record.
    pub fn nodes(&self) -> Vec<record::Node> {
        record::nodes(&self.record()).unwrap_or_default()
    }

    pub fn stage(&self, spec: &RunSpec, job_file: &str, session: &Session) -> Result<()> {
        if self.is_running() {
            return Err(self.taken_over());
        }
        if let Some(kept) = self.rescue()? {
            warn!("the earlier run was never collected: {kept}");
        }
        let doing = format!("cannot prepare {}", self.path.display());
        remove_tree(&self.path)
            .and_then(|()| fs::create_dir_all(self.record()))
            .and_then(|()| fs::write(self.job_file(), job_file))
            .or_infrastructure(&doing)?;
        stored::write(&self.spec_file(), STATE_VERSION, spec)?;
        if spec.fresh_folder {
            let filled =
                session.receive_archive(&self.fresh_folder()).and_then(|()| self.link_data());
            // Half a copy is of no use, and may be what fills the disk.
            filled.inspect_err(|_| drop(remove_tree(&self.path)))?;
        }
        Ok(())
    }

    /// So that a relative path to the data means the same in a fresh folder.
    fn link_data(&self) -> Result<()> {
        let folder = self.host_folder();
        for dest in Ledger::load(&folder)?.destinations() {
            let names = dest.components().filter(|part| *part != Component::CurDir);
            let dest: PathBuf = names.collect();
            if dest.components().all(|part| matches!(part, Component::Normal(_))) {
                link_into(&folder.dir, &self.fresh_folder(), &dest)
                    .or_infrastructure(format_args!("cannot link to {}", dest.display()))?;
            }
        }
        Ok(())
    }

    pub fn start(&self, id: &str, env: Env) -> Result<()> {
        let spec = self.spec_with_id(id)?;
        let launch = || {
            let mut keeper = Command::new(std::env::current_exe()?);
            keeper.args(["__fleet".as_ref(), "keep".as_ref(), self.path.as_os_str()]);
            keeper.current_dir(self.workdir(&spec)).env("PWD", self.workdir(&spec));
            keeper.envs(env).env(MARKER, self.marker(id));
            // It shares no stream with the session, which sshd would otherwise keep open for it.
            let (said, pipe) = io::pipe()?;
            keeper.stdin(Stdio::null()).stdout(pipe.try_clone()?).stderr(pipe);
            // SAFETY: setsid is async-signal-safe and touches no memory.
            unsafe { keeper.pre_exec(|| nix::unistd::setsid().map(drop).map_err(Into::into)) };
            let mut child = keeper.spawn()?;
            drop(keeper);
            std::thread::spawn(move || child.wait());
            BufReader::new(said).lines().next().transpose()
        };
        match launch().or_infrastructure("cannot start the job")?.as_deref() {
            Some(READY) => Ok(()),
            Some(said) => Err(Error::infrastructure(said.trim_start_matches("trainit: error: "))),
            None => Err(Error::infrastructure("cannot start the job: its keeper was killed")),
        }
    }

    pub fn ask_to_stop(&self, reason: EndedBy, kill: bool) {
        if let Some(status) = self.keeper_status().filter(|_| self.is_running()) {
            // It may have just ended.
            let _ = nix::sys::signal::kill(
                Pid::from_raw(status.keeper),
                keeper::signal_for(reason, kill),
            );
        }
    }

    /// The keeper bounds the wait: it kills what outlasts the grace period.
    pub fn stop(&self, kill: bool, session: &Session) -> Result<()> {
        self.ask_to_stop(EndedBy::Operator, kill);
        session.wait_until(|| !self.is_running())?;
        if let Some(RunStatus { state: RunState::Vanished, run, .. }) = self.status()? {
            match keeper::sweep(&self.marker(&run.id)) {
                0 => {}
                count => info!("killed {count} processes left from run {}", run.id),
            }
        }
        Ok(())
    }

    pub fn collect(&self, id: &str, session: &Session) -> Result<()> {
        let spec = self.spec_with_id(id)?;
        let (workdir, chosen) = (self.workdir(&spec), Globs::new(&spec.collect)?);
        let doing = "cannot collect the run's files";
        let mut paths = Vec::new();
        for path in files::walk(&self.record(), |_| false).or_infrastructure(doing)? {
            paths.push((self.record().join(&path), Path::new(RECORD_DIR).join(path)));
        }
        // Another operator may have collected the run and cleaned up already.
        if workdir.exists() {
            for path in chosen.files_in(&workdir).or_infrastructure(doing)? {
                paths.push((workdir.join(&path), Path::new(FILES_DIR).join(path)));
            }
        }
        session.reply(&Reply::Archive);
        let sent = session.sender.archive(|tar| {
            // Links are followed, so the operator gets nothing but plain files.
            paths.retain(|(path, _)| path.is_file());
            paths.iter().try_for_each(|(path, name)| files::add(tar, path, name))
        });
        sent.or_infrastructure(doing)
    }

    /// The output and the record stay, for `logs` and `status`, until the next run.
    pub fn clean(&self, id: &str, keep: bool) -> Result<Vec<String>> {
        let spec = self.spec_with_id(id)?;
        let kept = if keep || spec.keep { self.set_aside()? } else { None };
        let fresh = self.fresh_folder();
        remove_tree(&fresh).or_infrastructure(format_args!("cannot remove {}", fresh.display()))?;
        if let Err(error) = File::create(self.collected_file()) {
            warn!("this run will be collected again: {error}");
        }
        Ok(kept.into_iter().collect())
    }

    /// Saves what nobody has collected, before the run's files are removed.
    pub fn rescue(&self) -> Result<Option<String>> {
        let kept = self.set_aside()?;
        if !self.status_file().exists()
            || self.collected_file().exists()
            || is_empty(&self.record())
        {
            return Ok(kept);
        }
        let folder = self.kept_folder()?;
        fs::create_dir_all(&folder)
            .and_then(|()| fs::rename(self.record(), folder.join(KEPT_RECORD)))
            .or_infrastructure(format_args!("cannot move the record to {}", folder.display()))?;
        Ok(Some(format!("kept {}", folder.display())))
    }

    /// Moves the working folder, if there is one, to where nothing removes it, and says so.
    fn set_aside(&self) -> Result<Option<String>> {
        if !self.status_file().exists() || !self.fresh_folder().exists() {
            return Ok(None);
        }
        let kept = self.kept_folder()?;
        fs::rename(self.fresh_folder(), &kept).or_infrastructure(format_args!(
            "cannot move the working folder to {}",
            kept.display()
        ))?;
        Ok(Some(format!("kept {}", kept.display())))
    }

    fn kept_folder(&self) -> Result<PathBuf> {
        let (spec, folder) = (self.spec()?, self.host_folder());
        let host = folder.state.file_name().unwrap_or_default().display();
        Ok(folder.dir.join(format!("{}-{}-{host}", spec.job, spec.id)))
    }
}

fn is_empty(dir: &Path) -> bool {
    fs::read_dir(dir).into_iter().flatten().next().is_none()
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

/// Also where the tree has read-only folders. It never follows a link.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    fn make_writable(dir: &Path) -> io::Result<()> {
        fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
        fs::read_dir(dir)?.try_for_each(|entry| match entry? {
            entry if entry.file_type()?.is_dir() => make_writable(&entry.path()),
            _ => Ok(()),
        })
    }
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            make_writable(path).and_then(|()| fs::remove_dir_all(path))
        }
        removed => removed,
    }
}
