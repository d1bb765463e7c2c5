//! The latest run of one job on this host: its files, from the copy of the scripts to the clean-up.

mod keeping;

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::Pid;
use tracing::{info, warn};

pub use self::keeping::{Copied, is_kept_folder};
use super::keeper::{self, MARKER, READY, Status};
use super::ledger::Ledger;
use super::owners::Owners;
use super::session::Session;
use super::{Folder, STATE_ROOT, STATE_VERSION};
use crate::base::error::{Context, Error, Result};
use crate::base::stored;
use crate::fleet::files::{self, Globs};
use crate::fleet::identity::Likeness;
use crate::fleet::protocol::{EndedBy, Env, Reply, RunSpec, RunState, RunStatus};
use crate::os::hidden_args;
use crate::record;

const JOB_FILE: &str = "job.yaml";
/// The two folders in the tar of a finished run.
pub const RECORD_DIR: &str = "record";
pub const FILES_DIR: &str = "files";
pub const JOBS_DIR: &str = "jobs";
const LOCK_FILE: &str = "lock";
const STATUS_FILE: &str = "status.json";
const STDOUT_FILE: &str = "stdout";
const STDERR_FILE: &str = "stderr";
const SPEC_FILE: &str = "run.json";
const COPIED_FILE: &str = "copied.json";
const COLLECTED_FILE: &str = "collected";
const WORK_DIR: &str = "work";
/// Whatever else is in a run's folder, the job wrote.
const OWN_NAMES: [&str; 10] = [
    JOB_FILE,
    RECORD_DIR,
    LOCK_FILE,
    STATUS_FILE,
    STDOUT_FILE,
    STDERR_FILE,
    SPEC_FILE,
    COPIED_FILE,
    COLLECTED_FILE,
    WORK_DIR,
];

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

    pub(super) fn all(folder: &Folder) -> impl Iterator<Item = Self> + use<> {
        Self::all_in(folder.state.clone())
    }

    fn all_in(state: PathBuf) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(state.join(JOBS_DIR)).into_iter().flatten().flatten();
        let runs = entries.map(|entry| Self { path: entry.path() });
        runs.filter(|run| run.job_file().exists() || run.record().exists())
    }

    /// The jobs that are running in the folder, also on other hosts that share it.
    pub(super) fn running(folder: &Folder) -> impl Iterator<Item = Self> + use<> {
        let states = fs::read_dir(folder.dir.join(STATE_ROOT)).into_iter().flatten().flatten();
        states.flat_map(|state| Self::all_in(state.path())).filter(Self::is_running)
    }

    /// The job's key.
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
        self.path.join(LOCK_FILE)
    }

    pub fn status_file(&self) -> PathBuf {
        self.path.join(STATUS_FILE)
    }

    pub fn output_files(&self) -> [PathBuf; 2] {
        [STDOUT_FILE, STDERR_FILE].map(|name| self.path.join(name))
    }

    fn spec_file(&self) -> PathBuf {
        self.path.join(SPEC_FILE)
    }

    fn copied_file(&self) -> PathBuf {
        self.path.join(COPIED_FILE)
    }

    fn collected_file(&self) -> PathBuf {
        self.path.join(COLLECTED_FILE)
    }

    fn fresh_folder(&self) -> PathBuf {
        self.path.join(WORK_DIR)
    }

    /// The host's folder, which is `DIR` in `DIR/.trainit-fleet/HOST/jobs/JOB`.
    pub(super) fn host_folder(&self) -> Folder {
        let up = |steps| self.path.ancestors().nth(steps).unwrap_or(&self.path).to_owned();
        Folder { dir: up(4), state: up(2) }
    }

    pub fn workdir(&self, spec: &RunSpec) -> PathBuf {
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
        let name = self.spec().map_or_else(|_| self.job(), |spec| spec.job);
        Error::infrastructure(format!("another run of `{name}` was started meanwhile"))
            .hint("to run two at once, give each its own `--name`")
    }

    pub fn is_running(&self) -> bool {
        File::open(self.lock_file())
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// A reboot may leave the file empty, which tells as little as none.
    fn keeper_status(&self) -> Option<Status> {
        stored::read(&self.status_file(), STATE_VERSION).ok().flatten()
    }

    fn state(&self) -> RunState {
        if self.is_running() {
            return RunState::Running;
        }
        self.keeper_status().and_then(|s| s.end).map_or(RunState::Vanished, RunState::Ended)
    }

    /// `None` if no run was ever started.
    pub fn status(&self) -> Result<Option<RunStatus>> {
        if !self.status_file().exists() {
            return Ok(None);
        }
        let (state, run) = (self.state(), self.spec()?);
        Ok(Some(RunStatus {
            state,
            collected: self.collected_file().exists(),
            workdir: self.workdir(&run).display().to_string(),
            kept: self.kept().map(|folder| folder.display().to_string()),
            nodes: self.nodes(),
            run,
        }))
    }

    pub fn is_like(&self, likeness: &Likeness) -> bool {
        let has_scripts = |(names, digest): &(Vec<PathBuf>, String)| {
            files::digest(&self.fresh_folder(), names).is_ok_and(|found| found == *digest)
        };
        fs::read_to_string(self.job_file()).is_ok_and(|text| text == likeness.job_file)
            && likeness.scripts.as_ref().is_none_or(has_scripts)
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
        if let Some(kept) = self.remove()? {
            warn!("the earlier run was never collected: kept {}", kept.display());
        }
        let doing = format!("cannot prepare {}", self.path.display());
        fs::create_dir_all(self.record())
            .and_then(|()| fs::write(self.job_file(), job_file))
            .or_infrastructure(&doing)?;
        stored::write(&self.spec_file(), STATE_VERSION, spec)?;
        if spec.fresh_folder {
            let filled = session
                .receive_archive(&self.fresh_folder())
                .and_then(|()| self.link_data())
                .and_then(|()| self.note_copy());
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

    pub fn start(&self, id: &str, args: &[String], env: Env) -> Result<()> {
        let spec = self.spec_with_id(id)?;
        let launch = || {
            let mut keeper = Command::new(std::env::current_exe()?);
            keeper.args(["__fleet".as_ref(), "keep".as_ref(), self.path.as_os_str()]);
            keeper.current_dir(self.workdir(&spec)).env("PWD", self.workdir(&spec));
            keeper.envs(env).env(MARKER, self.marker(id)).envs(hidden_args::variables(args));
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

    /// Returns the files that it sent from the working folder.
    pub fn collect(&self, id: &str, session: &Session) -> Result<Copied> {
        let spec = self.spec_with_id(id)?;
        let (workdir, chosen) = (self.workdir(&spec), Globs::new(&spec.collect)?);
        let doing = "cannot collect the run's files";
        let (mut paths, mut copied) = (Vec::new(), Copied::default());
        for path in files::walk(&self.record(), |_| false).or_infrastructure(doing)? {
            paths.push((self.record().join(&path), Path::new(RECORD_DIR).join(path)));
        }
        // Another operator may have collected the run and cleaned up already.
        if workdir.exists() {
            let changed_at =
                |path: &Path| path.metadata().ok().map(|it| (it.ctime(), it.ctime_nsec()));
            // In a folder that projects share, an older file may be another's result.
            let is_shared =
                !spec.fresh_folder && Owners::load(&self.host_folder())?.are_of_several_projects();
            let start = changed_at(&self.spec_file()).filter(|_| is_shared);
            let mut files = chosen.files_in(&workdir).or_infrastructure(doing)?;
            files.retain(|path| changed_at(&workdir.join(path)) >= start);
            for path in files {
                copied.add(&workdir.join(&path));
                paths.push((workdir.join(&path), Path::new(FILES_DIR).join(path)));
            }
        }
        session.reply(&Reply::Archive);
        let sent = session.sender.archive(|tar| {
            // Links are followed, so the operator gets nothing but plain files.
            paths.retain(|(path, _)| path.is_file());
            paths.iter().try_for_each(|(path, name)| files::add(tar, path, name))
        });
        sent.or_infrastructure(doing).map(|()| copied)
    }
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
