use std::path::Path;

use crate::support::{Process, free_port, run, trainit};

fn page(record: &Path) -> String {
    let ended = run(trainit().arg("report").arg(record));
    std::fs::read_to_string(ended.assert_success().stdout.trim()).unwrap()
}

#[test]
fn a_good_run_shows_its_straggler_and_its_plots() {
    let (dir, port) = (tempfile::tempdir().unwrap(), free_port().to_string());
    let job = "hosts: [127.0.0.1, 127.0.0.2]\nrecord: record\nsample-interval: 50ms\nmetrics: {loss: 'loss (\\S+)'}\n\
               command: [sh, -c, 'for loss in 9 4 1; do echo loss $loss; sleep 0.1; done']";
    std::fs::write(dir.path().join("job.yaml"), job).unwrap();
    let start = |rank| {
        Process::spawn(trainit().current_dir(&dir).args([
            "-f",
            "job.yaml",
            "--gang-port",
            &port,
            "--node-rank",
            rank,
        ]))
    };
    let leader = start("0");
    leader.wait_for("waiting for `127.0.0.2`");
    start("1").wait().assert_success().assert_stderr_has("time spent: waiting for peers");
    leader.wait().assert_success();

    let page = page(&dir.path().join("record"));
    for text in [
        ">succeeded<",
        "waited for <b>worker 1</b>",
        "<figcaption>loss<",
        "<title>rank 1<",
        "<figcaption>cpu.cores<",
    ] {
        assert!(page.contains(text), "no {text:?} in {page}");
    }
    assert!(!page.contains("Root cause") && !page.contains("NaN"));
}

#[test]
fn a_failed_run_shows_its_cause_and_log_text_stays_text() {
    let dir = tempfile::tempdir().unwrap();
    let hostile =
        r#"</pre><script src="http://127.0.0.1:1/x.js"></script><img src=x onerror='go()'>"#;
    let script = r#"[ $RANK = 0 ] && exec sleep 600; echo "$0" >&2; exit 3"#;
    let mut job = trainit();
    run(job
        .args(["local", "-n", "2", "--record"])
        .arg(dir.path())
        .args(["--", "sh", "-c", script, hostile]))
    .assert_code(3);

    let page = page(dir.path());
    assert!(
        page.contains("failed, exit code 3")
            && page.contains("rank 1 on 127.0.0.1 (worker 1) exited with code 3")
    );
    // In the cause, in both ranks' command lines, and in the log.
    assert_eq!(page.matches("&#60;script src=").count(), 4, "{page}");
    assert!(!page.contains("<script") && !page.contains("<img"));
}

#[test]
fn a_run_directory_can_be_drawn_even_after_a_kill() {
    let dir = tempfile::tempdir().unwrap();
    let job =
        Process::spawn(trainit().arg("--run-dir").arg(dir.path()).args(["--", "sleep", "600"]));
    let node = dir.path().join("worker-0");
    crate::support::wait_until("it trains", || {
        std::fs::read_to_string(node.join("node.json")).is_ok_and(|text| text.contains("training"))
    });
    drop(job);
    std::fs::write(node.join("samples.jsonl"), "{\"time\":1,\"val").unwrap();
    let ended = run(trainit().arg("report").arg(dir.path()).args(["-o", "-"]));
    ended
        .assert_success()
        .assert_stdout_has("<!doctype html>")
        .assert_stdout_has("no end recorded");
}

#[test]
fn a_folder_with_no_record_is_refused_with_the_remedy() {
    let dir = tempfile::tempdir().unwrap();
    for folder in [dir.path(), &dir.path().join("missing")] {
        run(trainit().arg("report").arg(folder)).assert_code(65).assert_stderr_has("--record");
    }
}

#[test]
fn an_earlier_larger_run_in_the_same_folder_does_not_decide_the_verdict() {
    let dir = tempfile::tempdir().unwrap();
    let rehearse = |nodes: &str, script: &str| {
        run(trainit()
            .args(["local", "-n", nodes, "--record"])
            .arg(dir.path())
            .args(["--", "sh", "-c", script]))
    };
    rehearse("3", "exit 7").assert_code(7);
    // A progress bar, longer than the part of a log that the page shows.
    rehearse("2", r"seq 9000 | tr '\n' '\r'; echo").assert_success();
    let page = page(dir.path());
    assert!(
        page.contains(">succeeded<") && page.contains("8999") && !page.contains("worker 2"),
        "{page}"
    );
}
