//! The ranks' output.

use std::collections::HashMap;
use std::io::Read;
use std::process::Stdio;

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::{Signal, run, trainit, wait_until};
use crate::{IDLE, Job};

#[test]
fn lines_written_at_once_and_in_pieces_stay_whole_and_in_order() {
    // `dd` writes blocks that end in mid-line.
    let script =
        "seq -f \"$RANK %g $(printf %090d 0)\" 20000 | dd obs=1000 status=none; echo err $RANK >&2";
    let ended = run(trainit().args([
        "local",
        "-n",
        "2",
        "--nproc-per-node",
        "2",
        "--",
        "sh",
        "-c",
        script,
    ]));
    let mut seen = HashMap::<&str, u32>::new();
    for line in ended.assert_success().stdout.lines() {
        let [prefix, rank, number, padding] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let count = seen.entry(rank).or_default();
        *count += 1;
        assert!(prefix.ends_with(&format!(":{rank}]")) && padding.len() == 90, "{line}");
        assert_eq!(number, count.to_string());
    }
    assert_eq!(seen.into_values().collect::<Vec<_>>(), [20000; 4]);
    ended.assert_stderr_has(":3] err 3\n");
}

#[test]
fn prefixes_can_be_switched_off_and_ranks_filtered_while_files_get_everything() {
    let options = "--nproc-per-node 3 --log-prefix off --log-ranks 1 --log-dir logs";
    let job = Job::new(1, options, "echo out $RANK; echo err $RANK >&2");
    let ended = job.start(0).wait();
    assert_eq!(ended.assert_success().assert_lacks("err 0").stdout, "out 1\n");
    let file = |name| std::fs::read_to_string(job.dir.path().join("logs").join(name)).unwrap();
    assert_eq!(
        (file("rank-0.stdout.log"), file("rank-2.stderr.log")),
        ("out 0\n".into(), "err 2\n".into())
    );
}

#[test]
fn json_logs_are_json_throughout() {
    let job = Job::new(
        1,
        "--nproc-per-node 2 --log-format json",
        r#"[ $RANK = 0 ] && exit; printf 'a "b"\377\n'; exit 2"#,
    );
    let ended = job.start(0).wait();
    let parse = |text: &str| -> Vec<serde_json::Value> {
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let line = &parse(&ended.stdout)[0];
    assert_eq!(
        (&line["rank"], &line["stream"], &line["message"]),
        (&1.into(), &"stdout".into(), &"a \"b\"\u{fffd}".into())
    );
    assert_eq!(parse(&ended.stderr).last().unwrap()["level"], "error");
}

#[test]
fn progress_bars_and_unfinished_lines_appear_while_the_rank_runs() {
    let job =
        Job::new(1, "--nproc-per-node 2", r"printf '\r10%%\r20%%' >&2; printf loading; sleep 600");
    let node = job.start(0);
    node.wait_for(":0] 20%");
    node.wait_for(":1] loading");
}

#[test]
fn an_endless_line_flows_in_bounded_memory() {
    let job = Job::new(
        1,
        "--nproc-per-node 2",
        "head -c 200000000 /dev/zero; touch done$RANK; sleep 600",
    );
    let mut node = job
        .node(0)
        .args(["--", "sh", "-c", &job.script])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("all is written", || {
        ["done0", "done1"].iter().all(|name| job.dir.path().join(name).exists())
    });
    let supervisor =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", node.id())).unwrap();
    let status = std::fs::read_to_string(format!("/proc/{}/status", supervisor.trim())).unwrap();
    kill(Pid::from_raw(node.id() as i32), Signal::SIGTERM).unwrap();
    node.wait().unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak.trim().trim_end_matches(" kB").parse::<u32>().unwrap() < 60_000, "{peak}");
}

#[test]
fn a_reader_who_stops_reading_delays_neither_a_stop_nor_the_checkpoint() {
    let script = format!(
        "trap 'seq 500000; touch saved$RANK; exit 0' TERM; yes & yes >&2 & touch up$RANK; {IDLE}"
    );
    let job = Job::new(1, "--nproc-per-node 2", &script.replace("echo up $RANK;", ""));
    let mut node = job
        .node(0)
        .args(["--", "sh", "-c", &job.script])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let exist = |names: [&str; 2]| names.iter().all(|name| job.dir.path().join(name).exists());
    wait_until("the ranks run", || exist(["up0", "up1"]));
    std::thread::sleep(std::time::Duration::from_millis(500));
    kill(Pid::from_raw(node.id() as i32), Signal::SIGTERM).unwrap();
    wait_until("it has ended", || node.try_wait().unwrap().is_some());
    assert_eq!(node.wait().unwrap().code(), Some(143));
    assert!(exist(["saved0", "saved1"]));
}

#[test]
fn a_stop_ends_the_wait_for_a_slow_reader_and_the_record_is_still_written() {
    let job = Job::new(1, "--nproc-per-node 2 --record record", "seq 10000; touch done$RANK");
    let path = |name| job.dir.path().join(name);
    let mut node = job
        .node(0)
        .args(["--", "sh", "-c", &job.script])
        .stdout(Stdio::piped())
        .stderr(std::fs::File::create(path("stderr")).unwrap())
        .spawn()
        .unwrap();
    wait_until("the ranks are done", || path("done0").exists() && path("done1").exists());
    // Often enough for a job that is not stopped to wait until all is read.
    let mut stdout = node.stdout.take().unwrap();
    let mut read_a_little = || {
        std::thread::sleep(std::time::Duration::from_secs(2));
        stdout.read(&mut [0; 16 << 10]).unwrap()
    };
    read_a_little();
    assert!(node.try_wait().unwrap().is_none(), "it waits for its reader");
    kill(Pid::from_raw(node.id() as i32), Signal::SIGTERM).unwrap();
    wait_until("it has ended", || read_a_little() == 0 || node.try_wait().unwrap().is_some());
    assert_eq!(node.wait().unwrap().code(), Some(0));
    let stderr = std::fs::read_to_string(path("stderr")).unwrap();
    assert!(stderr.contains("output that nobody read"), "{stderr}");
    let record = std::fs::read(path("record/worker-0/node.json")).unwrap();
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&record).unwrap()["exit_code"], 0);
}

#[test]
fn a_slow_reader_still_gets_everything_after_a_failure() {
    let job = "[ $RANK = 1 ] && exec sleep 600; seq 15000; exit 3";
    let slowly = "while dd bs=8k count=1 status=none | tee /dev/stderr | wc -c | grep -qv '^0'; do sleep 0.1; done";
    let pipeline = format!("\"$0\" --nproc-per-node 2 -- sh -c '{job}' 2>&1 | {slowly}");
    let mut shell = std::process::Command::new("sh");
    shell
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .args(["-c", &pipeline])
        .arg(crate::support::binary());
    run(&mut shell).assert_stderr_has("] 15000\n").assert_stderr_has("error: rank 0");
}

#[test]
fn the_report_has_the_last_words_that_a_blocked_log_has_not_taken() {
    // The flood fills the queue, so the first line is the last that stderr's pump can take.
    let script = "yes & sleep 1; echo Traceback >&2; sleep 0.3; echo 'KeyError: 7' >&2; exit 6";
    let job = Job::new(1, "--log-prefix on --termination-log log", script);
    let log = job.dir.path().join("log");
    std::fs::write(&log, "").unwrap();
    let (unread, output) = std::io::pipe().unwrap();
    let mut node = job.node(0);
    node.args(["--", "sh", "-c", script]).stdout(output.try_clone().unwrap()).stderr(output);
    let mut node = node.spawn().unwrap();
    let report = || std::fs::read_to_string(&log).unwrap();
    wait_until("the cause is written", || report().contains("code 6"));
    drop(unread);
    wait_until("it has ended", || node.try_wait().unwrap().is_some());
    assert_eq!(node.wait().unwrap().code(), Some(6));
    assert!(report().ends_with("code 6\nTraceback\nKeyError: 7\n"), "{}", report());
}

#[test]
fn a_line_that_a_programs_own_buffer_splits_is_not_torn() {
    let job = Job::new(
        1,
        "--nproc-per-node 2",
        "printf %04096d 0 | dd obs=4096 status=none; sleep 2.5; echo end",
    );
    assert_eq!(job.start(0).wait().stdout.matches("0end\n").count(), 2);
}

#[test]
fn stderr_flows_while_stdout_is_flooded() {
    let script =
        r#"exec "$0" --log-prefix=on -- sh -c 'yes & sleep 0.2; echo alive >&2; wait' >/dev/null"#;
    let mut shell = std::process::Command::new("sh");
    let node =
        crate::support::Process::spawn(shell.args(["-c", script, env!("CARGO_BIN_EXE_trainit")]));
    node.wait_for("] alive");
    node.signal(Signal::SIGTERM);
    node.wait().assert_code(143);
}

#[test]
fn unfinished_last_lines_stay_apart_without_prefixes() {
    let ended =
        run(trainit().args(["--nproc-per-node=2", "--log-prefix=off", "printf", "acc=0.5"]));
    assert_eq!(ended.assert_success().stdout, "acc=0.5\nacc=0.5\n");
}
