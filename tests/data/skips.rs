//! How a test that cannot run is reported, shown on two others of this binary.

use std::process::Command;

use crate::support::{repo, run};

const NEEDS_ARCHIVERS: &str = "state_files::a_destination_holds_only_data";
const NEEDS_NOTHING: &str = "saved_files::a_broken_aws_profile_is_named_with_its_line";

/// Runs both on a machine where nothing can be installed.
fn both(program: &[std::path::PathBuf]) -> Command {
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).args(["--exact", NEEDS_ARCHIVERS, NEEDS_NOTHING]);
    command.env("TRAINIT_LAB", "/dev/null/lab").env_remove("CI").env_remove("LAB_SKIP_NOTES");
    command.env_remove("RUST_TEST_NOCAPTURE");
    command
}

fn as_make_does() -> Command {
    both(&[repo("scripts/test-runner"), std::env::current_exe().unwrap()])
}

#[test]
fn make_counts_it_as_skipped_and_succeeds() {
    for threads in ["1", "2"] {
        run(as_make_does().args(["--test-threads", threads]))
            .assert_success()
            .assert_stdout_has(&format!("test {NEEDS_ARCHIVERS} ... skipped"))
            .assert_stdout_has("skipped, because `archivers` is needed")
            .assert_stdout_has("test result: ok. 1 passed; 0 failed; 1 skipped;")
            .assert_lacks("FAILED");
    }
}

#[test]
fn it_fails_in_ci_and_under_plain_cargo() {
    for command in
        [as_make_does().env("CI", "true"), &mut both(&[std::env::current_exe().unwrap()])]
    {
        run(command)
            .assert_code(101)
            .assert_stdout_has("cannot run here: `archivers` is needed")
            .assert_stdout_has("1 passed; 1 failed;");
    }
}

#[test]
fn a_skip_hides_no_failure() {
    run(as_make_does().env("TMPDIR", "/dev/null/tmp"))
        .assert_code(101)
        .assert_stdout_has(&format!("---- {NEEDS_NOTHING} stdout ----"))
        .assert_stdout_has("test result: FAILED. 0 passed; 1 failed; 1 skipped;");
}
