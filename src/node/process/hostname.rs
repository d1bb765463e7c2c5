//! Gives processes another host name without the right to change the kernel's.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::OnceLock;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::environment::Environment;
use super::run_dir::RunDir;
use crate::base::error::{Context, Result};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hostname.so"));

pub fn rename(env: &mut Environment, name: &str, run_dir: &RunDir) -> Result<()> {
    static INSTALLED: OnceLock<Result<PathBuf>> = OnceLock::new();
    env.prepend("LD_PRELOAD", &INSTALLED.get_or_init(|| install(run_dir)).clone()?);
    env.set("TRAINIT_NODE_HOSTNAME", name);
    Ok(())
}

fn install(run_dir: &RunDir) -> Result<PathBuf> {
    let may_execute =
        statvfs(run_dir.path()).is_ok_and(|fs| !fs.flags().contains(FsFlags::ST_NOEXEC));
    // The loader splits LD_PRELOAD at these, and has no way to quote them.
    if may_execute && !run_dir.path().to_string_lossy().contains([' ', ':']) {
        return run_dir.write("hostname.so", LIBRARY);
    }
    let doing = "keeping the host-name library in memory";
    let mut file =
        File::from(memfd_create("hostname.so", MFdFlags::MFD_CLOEXEC).or_infrastructure(doing)?);
    file.write_all(LIBRARY).or_infrastructure(doing)?;
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    // It has to stay open for as long as processes are started.
    std::mem::forget(file);
    Ok(path.into())
}
