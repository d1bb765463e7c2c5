//! What the test binaries share. Each includes it with `#[path = "../support/mod.rs"] mod support;`.
#![allow(dead_code, unused_imports, unused_macros)] // No binary uses all of it.

mod fuzz;
mod hdfs;
mod minio;
mod need;
mod ports;
mod process;
mod random;
pub mod released;
mod rig;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use fuzz::fuzz;
pub use hdfs::Hdfs;
pub use minio::{Minio, minio_server};
pub use need::{cannot_run, need};
pub use nix::sys::signal::Signal;
pub use ports::{free_port, free_ports};
pub use process::{Finished, Process, run};
pub use random::Random;
pub use rig::{Node, NodeSpec, Rig, TRAINIT, docker, image};

/// How long any one wait may take. It only bounds a hang, so it allows for a very busy machine.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// The static binary under test.
pub fn binary() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_trainit"))
}

/// A path in the repository.
pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The binary in a bare environment, so that it never detects the platform the tests run on.
pub fn trainit() -> Command {
    let mut command = Command::new(binary());
    command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true");
    for name in ["PATH", "HOME", "TMPDIR"] {
        command.envs(std::env::var_os(name).map(|value| (name, value)));
    }
    command
}

/// `PATH` with a prerequisite's programs first.
pub fn path_with(prefix: &Path) -> OsString {
    let mut path = prefix.join("bin").into_os_string();
    path.push(":");
    path.push(std::env::var_os("PATH").unwrap_or_default());
    path
}

/// Another process writes it: a descriptor of ours could leak into a parallel test's fork, and a
/// file that is open for writing cannot be started.
#[track_caller]
pub fn write_program(path: &Path, content: impl AsRef<[u8]>, mode: u32) {
    let draft = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&draft, content).unwrap();
    run(Command::new("install").arg(format!("-Dm{mode:o}")).arg(draft.path()).arg(path))
        .assert_success();
}

/// A name that no other running test has.
pub fn unique(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{stem}-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Waits for something that sends no event, such as a file or a listener.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 4).clamp(POLL, 10 * POLL));
    }
}

const POLL: Duration = Duration::from_millis(20);
