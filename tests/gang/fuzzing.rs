//! Keeps the fuzz target in tests/fuzz working.

use std::process::Command;
use std::time::Duration;

use crate::support::{Process, repo};

#[test]
#[ignore = "heavy: builds the fuzzer"]
fn the_decoder_survives_fuzzing() {
    let fuzzer =
        Process::spawn(Command::new(repo("scripts/fuzz")).args(["-seed=1", "-runs=300000"]));
    fuzzer
        .deadline(Duration::from_secs(900))
        .wait()
        .assert_success()
        .assert_stderr_has("Done 300000 runs");
}
