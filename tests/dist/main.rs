//! Every way to install trainit, tried outside the checkout, and the files that come with it.

#[path = "../support/mod.rs"]
mod support;

mod builds;
mod generated;
mod packages;
mod schema;

use std::fs;
use std::path::Path;
use std::process::Command;

use support::{run, trainit};
use tempfile::TempDir;

/// Runs a two-node job with whichever `trainit` a shell finds when `bin` is first on its path.
fn assert_runs_a_job(bin: &Path) {
    let elsewhere = TempDir::new().unwrap();
    let job =
        r#"command -v trainit && trainit local -n 2 -- sh -c 'echo "rank $RANK of $WORLD_SIZE"'"#;
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", job]).current_dir(&elsewhere).env_clear();
    run(shell.env("PATH", format!("{}:/usr/bin:/bin", bin.display())))
        .assert_success()
        .assert_stdout_has(bin.join("trainit").to_str().unwrap())
        .assert_stdout_has("rank 0 of 2")
        .assert_stdout_has("rank 1 of 2");
}

/// A folder that `trainit __generate` has filled.
fn share() -> TempDir {
    let share = TempDir::new().unwrap();
    run(trainit().arg("__generate").arg(share.path())).assert_success();
    share
}

fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}
