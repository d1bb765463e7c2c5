//! The one private directory that holds a node's keys, sockets and other runtime files.

use std::fs;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::error::{Context, Error, Result};
use crate::plan::Job;

/// With a read-only root, a container usually still has `/dev/shm`.
const USUAL_PARENTS: [&str; 4] = ["/tmp", "/dev/shm", "/run", "/var/tmp"];

/// Removed when dropped.
pub struct RunDir(TempDir);

impl RunDir {
    pub fn create(job: &Job) -> Result<Self> {
        if let Some(parent) = &job.run_dir {
            return fs::create_dir_all(parent).and_then(|()| Self::create_in(parent)).map_err(
                |error| {
                    Error::settings(format!(
                        "cannot write in the run directory {}: {error}",
                        parent.display()
                    ))
                    .hint("point --run-dir at a writable folder")
                },
            );
        }
        let mut parents = job.facts.var("TMPDIR").into_iter().chain(USUAL_PARENTS);
        parents.find_map(|parent| Self::create_in(parent.as_ref()).ok()).ok_or_else(|| {
            Error::settings(format!("none of {} is writable", USUAL_PARENTS.join(", ")))
                .hint("mount a small writable volume and name it with --run-dir")
        })
    }

    pub fn create_in(parent: &Path) -> std::io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("trainit-").permissions(fs::Permissions::from_mode(0o700));
        builder.tempdir_in(parent).map(Self)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Writes a file that only this user can read.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        let file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| std::io::Write::write_all(&mut file, content.as_ref()))
            .or_infrastructure(format_args!("writing {}", path.display()))?;
        Ok(path)
    }

    /// A folder in which this binary goes by `name`. A link works where files may not be executed.
    pub fn alias_self(&self, name: &str) -> Result<PathBuf> {
        let (bin, own) = (self.path().join("bin"), own_path()?);
        if !bin.join(name).is_symlink() {
            fs::create_dir_all(&bin)
                .and_then(|()| std::os::unix::fs::symlink(own, bin.join(name)))
                .or_infrastructure(format_args!("linking {name} in {}", bin.display()))?;
        }
        Ok(bin)
    }
}

pub fn own_path() -> Result<PathBuf> {
    std::env::current_exe().or_infrastructure("finding trainit's own binary through /proc")
}
