//! Copies this binary to where other containers can run it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, ErrorKind, Result};

/// Returns the path of the copy.
pub fn to(dir: &Path) -> Result<PathBuf> {
    let target = dir.join("trainit");
    copy_self(dir, &target)
        .or_error(ErrorKind::Settings, format!("cannot install {}", target.display()))
        .map_err(|error| error.hint("mount a writable volume there, such as an emptyDir"))?;
    Ok(target)
}

/// Renames the copy into place, so that nobody runs half a file and a running one can be replaced.
fn copy_self(dir: &Path, target: &Path) -> io::Result<()> {
    // A root with no /proc leaves only the path that this was started by.
    let started_as = || File::open(std::env::args_os().next().unwrap_or_default());
    let mut binary = File::open("/proc/self/exe").or_else(|_| started_as())?;
    fs::create_dir_all(dir)?;
    let mut copy = tempfile::Builder::new().prefix(".trainit").tempfile_in(dir)?;
    io::copy(&mut binary, copy.as_file_mut())?;
    // The pod's other containers may run as any user.
    copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
    copy.persist(target).map(drop).map_err(|failure| failure.error)
}
