//! Records and a results file that trainit 0.1.0 wrote, as `released/make.sh` made them.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{repo, run, trainit};

fn unpack() -> TempDir {
    let (dir, fixture) = (TempDir::new().unwrap(), repo("tests/inspect/released/records.tar.gz"));
    run(Command::new("tar").arg("-xzof").arg(fixture).current_dir(&dir)).assert_success();
    dir
}

#[test]
fn its_record_opens_with_metrics_samples_and_logs() {
    let dir = unpack();
    run(trainit().current_dir(&dir).args(["report", "succeeded", "-o", "-"]))
        .assert_success()
        .assert_stdout_has(">succeeded<")
        .assert_stdout_has("<figcaption>loss<")
        .assert_stdout_has("<figcaption>cpu.cores<")
        .assert_stdout_has("loss 0.25");
}

#[test]
fn its_record_of_each_kind_of_failure_opens() {
    let dir = unpack();
    for (name, cause) in [
        ("failed", "exited with code 3"),
        ("killed", "was killed by SIGKILL"),
        ("stalled", "the job stalled"),
        ("stopped", "SIGTERM"),
        ("no-command", "absent"),
        ("no-data", "absent"),
        ("not-joined", "joined"),
        ("step-failed", "exited with code 4"),
    ] {
        let page = run(trainit().current_dir(&dir).args(["report", name, "-o", "-"]));
        page.assert_success().assert_stdout_has(cause).assert_lacks(">succeeded<");
    }
}

#[test]
fn its_results_file_gains_a_row_in_the_same_columns() {
    let dir = unpack();
    let read = || fs::read_to_string(dir.path().join("results.csv")).unwrap();
    let before = read();
    let flags = ["--results=results.csv", "--labels=case=new", "--metrics=loss=loss ([0-9.]+)"];
    run(trainit().current_dir(&dir).args(flags).args(["--", "echo", "loss 2"])).assert_success();
    let after = read();
    let row = after.strip_prefix(&before).unwrap_or_else(|| panic!("{before}became\n{after}"));
    assert!(row.starts_with("1,") && row.ends_with(",1,0,,,new,2,2\n"), "{row}");
}
