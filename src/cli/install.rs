//! `trainit install`

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, ErrorKind, Result};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that gets the file `trainit`; it is made if missing
    dir: PathBuf,
}

pub fn run(Args { dir }: &Args) -> Result<u8> {
    let target = dir.join("trainit");
    copy_self(dir, &target)
        .or_error(ErrorKind::Settings, format!("cannot install {}", target.display()))
        .map_err(|error| error.hint("mount a writable volume there, such as an emptyDir"))?;
    super::print(format_args!("{}\n", target.display()))
}

/// By rename, so that nobody runs half a file and a copy that is running can be replaced.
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
