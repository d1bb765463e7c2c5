//! Keeps the fuzz targets in tests/fuzz working.

use std::process::Command;
use std::time::Duration;

use super::{Process, repo};

/// Builds the target, and gives it this many inputs.
#[track_caller]
pub fn fuzz(name: &str, runs: u32) {
    let mut fuzzer = Command::new(repo("scripts/fuzz"));
    fuzzer.args([name, "-seed=1", &format!("-runs={runs}")]);
    let finished = Process::spawn(&mut fuzzer).deadline(Duration::from_secs(900)).wait();
    finished.assert_success().assert_stderr_has(&format!("Done {runs} runs"));
}
