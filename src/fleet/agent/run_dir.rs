//! The folder that holds the latest run of one job on this host, and what its files tell.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::folder::{Folder, STATE_ROOT, STATE_VERSION};
use crate::base::error::{Error, Result};
use crate::base::stored;
use crate::fleet::protocol::{End, RECORD_DIR, RunSpec, RunState, RunStatus};
use crate::record;

pub const JOBS_DIR: &str = "jobs";
pub const JOB_FILE: &str = "job.yaml";
/// A run is running while its daemon holds this lock. Unlike a pid, it cannot outlive the daemon.
pub const LOCK_FILE: &str = "lock";
pub const STATUS_FILE: &str = "status.json";
pub const OUTPUT_FILES: [&str; 2] = ["stdout", "stderr"];
pub const SPEC_FILE: &str = "run.json";
pub const COPIED_FILE: &str = "copied.json";
pub const COLLECTED_FILE: &str = "collected";
pub const WORK_DIR: &str = "work";

/// What the daemon writes to `STATUS_FILE`.
#[derive(Serialize, Deserialize)]
pub struct DaemonStatus {
    #[serde(rename = "keeper")]
    pub pid: i32,
    pub end: Option<End>,
}

pub struct RunDir {
    pub path: PathBuf,
}

impl RunDir {
    pub fn of(folder: &Folder, job: &str) -> Self {
        Self { path: folder.state.join(JOBS_DIR).join(job) }
    }

    pub fn all(folder: &Folder) -> impl Iterator<Item = Self> + use<> {
        Self::all_in(folder.state.clone())
    }

    fn all_in(state: PathBuf) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(state.join(JOBS_DIR)).into_iter().flatten().flatten();
        let runs = entries.map(|entry| Self { path: entry.path() });
        runs.filter(|run| run.join(JOB_FILE).exists() || run.join(RECORD_DIR).exists())
    }

    /// The jobs that are running in the folder, also on other hosts that share it.
    pub fn running(folder: &Folder) -> impl Iterator<Item = Self> + use<> {
        let states = fs::read_dir(folder.dir.join(STATE_ROOT)).into_iter().flatten().flatten();
        states.flat_map(|state| Self::all_in(state.path())).filter(Self::is_running)
    }

    /// Whatever else is in a run's folder, the job wrote.
    pub fn is_own_name(name: &OsStr) -> bool {
        let files = [JOB_FILE, LOCK_FILE, STATUS_FILE, SPEC_FILE, COPIED_FILE, COLLECTED_FILE];
        files.iter().chain(&OUTPUT_FILES).chain(&[RECORD_DIR, WORK_DIR]).any(|own| name == *own)
    }

    /// The job's key.
    pub fn key(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The host's folder, which is `DIR` in `DIR/.trainit-fleet/HOST/jobs/JOB`.
    pub fn host_folder(&self) -> Folder {
        let up = |steps| self.path.ancestors().nth(steps).unwrap_or(&self.path).to_owned();
        Folder { dir: up(4), state: up(2) }
    }

    pub fn workdir(&self, spec: &RunSpec) -> PathBuf {
        if spec.fresh_folder { self.join(WORK_DIR) } else { self.host_folder().dir }
    }

    pub fn spec(&self) -> Result<RunSpec> {
        let missing = || Error::infrastructure(format!("{} holds no run", self.path.display()));
        stored::read(&self.join(SPEC_FILE), STATE_VERSION)?.ok_or_else(missing)
    }

    pub fn spec_with_id(&self, id: &str) -> Result<RunSpec> {
        Some(self.spec()?).filter(|spec| spec.id == id).ok_or_else(|| self.taken_over())
    }

    pub fn taken_over(&self) -> Error {
        let name = self.spec().map_or_else(|_| self.key(), |spec| spec.job);
        Error::infrastructure(format!("another run of `{name}` was started meanwhile"))
            .hint("to run two at once, give each its own `--name`")
    }

    pub fn is_running(&self) -> bool {
        File::open(self.join(LOCK_FILE))
            .is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// A reboot may leave the file empty, which counts as missing.
    pub fn daemon_status(&self) -> Option<DaemonStatus> {
        stored::read(&self.join(STATUS_FILE), STATE_VERSION).ok().flatten()
    }

    pub fn state(&self) -> RunState {
        if self.is_running() {
            return RunState::Running;
        }
        self.daemon_status().and_then(|s| s.end).map_or(RunState::Vanished, RunState::Ended)
    }

    /// `None` if no run was ever started.
    pub fn status(&self) -> Result<Option<RunStatus>> {
        if !self.join(STATUS_FILE).exists() {
            return Ok(None);
        }
        let (state, run) = (self.state(), self.spec()?);
        Ok(Some(RunStatus {
            state,
            collected: self.join(COLLECTED_FILE).exists(),
            workdir: self.workdir(&run).display().to_string(),
            kept: self.kept().map(|folder| folder.display().to_string()),
            nodes: self.nodes(),
            run,
        }))
    }

    pub fn status_of(&self, id: &str) -> Result<RunStatus> {
        self.status()?.filter(|status| status.run.id == id).ok_or_else(|| self.taken_over())
    }

    /// Empty until the first node has written its record.
    pub fn nodes(&self) -> Vec<record::Node> {
        record::nodes(&self.join(RECORD_DIR)).unwrap_or_default()
    }

    /// The name under which files that nobody collected are kept in the host's folder.
    pub fn kept_name(&self) -> Result<String> {
        let (spec, folder) = (self.spec()?, self.host_folder());
        let host = folder.state.file_name().unwrap_or_default().display();
        Ok(format!("{}-{}-{host}", spec.job, spec.id))
    }

    pub fn kept_folder(&self) -> Result<PathBuf> {
        Ok(self.host_folder().dir.join(self.kept_name()?))
    }

    /// Where the run's files have moved, if they have.
    pub fn kept(&self) -> Option<PathBuf> {
        self.kept_folder().ok().filter(|folder| folder.exists())
    }
}

/// Whether the name has the form of a `kept_name`.
pub fn is_kept_folder(name: &OsStr) -> bool {
    static FORM: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("-[0-9]{8}-[0-9]{6}-[0-9a-f]{4}-").expect("it is valid"));
    FORM.is_match(name.as_encoded_bytes())
}
