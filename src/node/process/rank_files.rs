//! The files that ranks write for trainit, which stay in reach of a rank that drops root.
//!
//! That rank's new user is not known in advance. So the files are made first and anyone may write
//! to them, but their names are secret: the folders cannot be listed, and only the ranks'
//! environment has the paths. Nobody else can add, remove or replace a file.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::run_dir::RunDir;
use crate::base::crypto::random_hex;
use crate::base::error::{Context, Result};
use crate::job::plan::Job;

pub struct RankFiles {
    pub dir: RunDir,
    pub heartbeat: PathBuf,
    /// Has a secret of its own, as `touch` shows the heartbeat's path in the process list.
    pub errors: PathBuf,
}

impl RankFiles {
    pub fn create(job: &Job) -> Result<Self> {
        let dir = RunDir::create_for_ranks(job)?;
        let secret = |name| random_hex().map(|hex| dir.path().join(format!("{name}-{hex}")));
        let (heartbeat, errors) = (secret("heartbeat")?, secret("errors")?);
        provide(&heartbeat)
            .and_then(|()| fs::create_dir(&errors))
            .and_then(|()| fs::set_permissions(&errors, Permissions::from_mode(0o711)))
            .or_infrastructure(format_args!("writing in {}", dir.path().display()))?;
        Ok(Self { dir, heartbeat, errors })
    }

    pub fn since_heartbeat(&self) -> Option<Duration> {
        let touched = self.heartbeat.metadata().ok()?.modified().ok()?;
        Some(SystemTime::now().duration_since(touched).unwrap_or_default())
    }
}

/// Makes an empty file for whoever knows its path.
pub fn provide(path: &Path) -> io::Result<()> {
    File::create(path)?.set_permissions(Permissions::from_mode(0o666))
}
