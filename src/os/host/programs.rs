//! Finds programs as a shell would.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::facts::Facts;

/// What a shell searches when `PATH` is unset.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl Facts {
    /// The first program of that name on trainit's own `PATH`.
    pub fn program(&self, name: &str) -> Option<PathBuf> {
        programs_on(self.var("PATH").unwrap_or(DEFAULT_PATH).as_ref(), name).next()
    }
}

/// Every program of that name in a list of folders, in order.
pub fn programs_on(path: &OsStr, name: &str) -> impl Iterator<Item = PathBuf> {
    std::env::split_paths(path).map(move |dir| dir.join(name)).filter(|file| is_executable(file))
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
