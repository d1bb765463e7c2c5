//! Slow, hung and full volumes under the logs, the record and the files that platforms read.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::support::{Process, Signal, need, path_with, run, trainit, wait_until};
use crate::{IDLE, Job, all_end};

/// A FUSE mount in a namespace of its own, so that nothing else on this machine can wait for it.
struct Volume {
    server: Process,
    dir: tempfile::TempDir,
}

impl Volume {
    fn new() -> Self {
        let (prefix, dir) = (need("bindfs"), tempfile::tempdir().unwrap());
        for name in ["disk/mounted", "mount"] {
            fs::create_dir_all(dir.path().join(name)).unwrap();
        }
        let mut server = Command::new("unshare");
        server.args(["--mount", "bindfs", "-f", "disk", "mount"]).env("PATH", path_with(&prefix));
        let volume = Self { server: Process::spawn(server.current_dir(&dir)), dir };
        wait_until("it is mounted", || volume.path().join("mounted").exists());
        volume
    }

    fn path(&self) -> PathBuf {
        format!("/proc/{}/root{}/mount", self.server.pid(), self.dir.path().display()).into()
    }

    /// What has reached the disk behind it.
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join("disk").join(name)).unwrap_or_default()
    }

    fn hang(&self) {
        self.server.signal(Signal::SIGSTOP);
        let stat = format!("/proc/{}/stat", self.server.pid());
        wait_until("it hangs", || fs::read_to_string(&stat).unwrap().contains(") T "));
    }

    fn recover(&self) {
        self.server.signal(Signal::SIGCONT);
    }
}

/// Opening it blocks until somebody else does.
fn fifo(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    mkfifo(path, Mode::S_IRWXU).unwrap();
}

fn dropped_bytes(stderr: &str) -> usize {
    let line = stderr.lines().find(|line| line.contains("bytes of output that")).expect(stderr);
    line.split(' ').find_map(|word| word.parse().ok()).unwrap()
}

const AFTER_GO: &str = "echo up $RANK; until [ -e go ]; do sleep 0.05; done";
/// Prints more than any queue holds, and then saves.
const SAVES: &str =
    "trap 'yes $(printf %0999d 0) | head -c 20000000; echo loss 1; touch saved$RANK; exit 0' TERM";

fn everything_on(volume: &Volume) -> String {
    let at = volume.path().display().to_string();
    format!(
        "--log-dir {at}/logs --record {at}/record --run-dir {at}/run --results {at}/results.csv \
         --termination-log {at}/cause --metrics loss=loss.(\\d) --stall-timeout 10m --log-ranks 9"
    )
}

#[test]
fn a_volume_that_hangs_early_or_late_costs_neither_the_stop_nor_the_checkpoint() {
    for (hangs_at_once, launcher) in [(true, "process"), (false, "process"), (false, "leader")] {
        let volume = Volume::new();
        let options =
            format!("{} --launcher {launcher} --remote-shell builtin", everything_on(&volume));
        let script = format!("RANK=$NODE; {SAVES} >/dev/null; touch up$NODE; {IDLE}");
        let job = Job::new(2, &options, &script);
        let exists = |name: &str| job.dir.path().join(name).exists();
        let last = if launcher == "leader" { 0 } else { 1 };
        if hangs_at_once {
            volume.hang();
        }
        let nodes = job.start_all();
        wait_until("the ranks run", || exists("up0") && exists(&format!("up{last}")));
        volume.hang();
        nodes[1].signal(Signal::SIGTERM);
        let ended = all_end(&nodes, 143, "error: the job was stopped by SIGTERM");
        assert!(exists("saved0") && exists(&format!("saved{last}")));
        assert!(dropped_bytes(&ended[0].stderr) > 20_000_000, "{}", ended[0]);
        for loss in ["dropped 1 of 1 metric values", "cannot add a row", "/cause: its volume"] {
            ended[0].assert_stderr_has(loss);
        }
    }
}

#[test]
fn a_worker_whose_home_is_slow_still_answers_and_then_serves_the_shell_that_waited() {
    let (volume, mpi) = (Volume::new(), need("openmpi"));
    let job = Job::new(2, "--launcher mpi --remote-shell builtin", "echo up $RANK");
    volume.hang();
    let nodes = [(0, job.dir.path().to_owned()), (1, volume.path())].map(|(rank, home)| {
        job.start_with(rank, |node| node.env("PATH", path_with(&mpi)).env("HOME", home))
    });
    wait_until("mpirun asks", || !nodes[0].descendants_named("trainit-rsh").is_empty());
    // Only an event loop that runs can say this.
    nodes[0].signal(Signal::SIGUSR1);
    nodes[1].wait_for("SIGUSR1 was not passed on");
    std::thread::sleep(std::time::Duration::from_millis(500));
    volume.recover();
    all_end(&nodes, 0, "")[1].assert_stdout_has("up 1");
}

#[test]
fn nodes_go_on_and_restart_while_a_volume_hangs_and_it_then_gets_every_line() {
    let volume = Volume::new();
    let options = format!("{} --max-restarts 1", everything_on(&volume));
    // Each attempt needs both nodes, so each shows that their event loops run.
    let script = format!(
        "{AFTER_GO}; seq 50000; echo loss $TRAINIT_ATTEMPT; touch done$RANK$TRAINIT_ATTEMPT
         until [ -e done0$TRAINIT_ATTEMPT -a -e done1$TRAINIT_ATTEMPT ]; do sleep 0.05; done
         [ $TRAINIT_ATTEMPT = 1 ] && until [ -e end ]; do sleep 0.05; done"
    );
    let job = Job::new(2, &options, &script);
    let nodes = job.start_all();
    let log = |rank| volume.read(&format!("logs/rank-{rank}.stdout.log"));
    wait_until("the files are open", || log(0) == "up 0\n" && log(1) == "up 1\n");
    volume.hang();
    File::create(job.dir.path().join("go")).unwrap();
    wait_until("the second attempt is done", || {
        ["done01", "done11"].iter().all(|name| job.dir.path().join(name).exists())
    });
    volume.recover();
    File::create(job.dir.path().join("end")).unwrap();
    all_end(&nodes, 0, "restart 1 of 1")[1].assert_lacks("dropped");
    let numbers: String = (1..=50000).map(|number| format!("{number}\n")).collect();
    assert!(log(1) == format!("up 1\n{numbers}loss 0\nup 1\n{numbers}loss 1\n"));
    assert_eq!(volume.read("record/worker-1/metrics.jsonl").lines().count(), 2);
}

#[test]
fn a_record_that_starts_late_keeps_its_logs_apart_from_the_earlier_runs() {
    let volume = Volume::new();
    let start =
        |word| Process::spawn(trainit().arg("--record").arg(volume.path()).args(["echo", word]));
    start("first").wait().assert_success();
    volume.hang();
    let second = start("second");
    second.wait_for("second");
    volume.recover();
    second.wait().assert_success().assert_stderr_has("going on without waiting");
    let logs = ["worker-0.1", "worker-0"]
        .map(|node| volume.read(&format!("{node}/logs/rank-0.stdout.log")));
    assert_eq!(logs, ["first\n", "second\n"]);
}

#[test]
fn a_hung_record_leaves_the_results_alone_and_counts_the_values_it_missed() {
    let volume = Volume::new();
    let options = format!(
        "--run-dir {} --results results.csv --metrics step=^(\\d+)$",
        volume.path().display()
    );
    let job = Job::new(1, &options, &format!("seq 700; {IDLE}"));
    volume.hang();
    let node = job.start(0);
    node.wait_for("up");
    node.signal(Signal::SIGTERM);
    node.wait().assert_code(143).assert_stderr_has("dropped 700 of 700 metric values");
    let results = fs::read_to_string(job.dir.path().join("results.csv")).unwrap();
    assert!(results.ends_with(",700,700\n"), "{results}");
}

#[test]
fn values_that_overflow_the_queue_are_counted_in_the_log_and_the_report() {
    let volume = Volume::new();
    let options = format!("--run-dir {} --metrics step=^(\\d+)$", volume.path().display());
    let job = Job::new(
        1,
        &options,
        "seq 100007; sleep 0.1; echo over; until [ -e go ]; do sleep 0.05; done",
    );
    volume.hang();
    let node = job.start_with(0, |node| node.arg("--log-prefix=on"));
    node.wait_for("] over");
    volume.recover();
    File::create(job.dir.path().join("go")).unwrap();
    node.wait().assert_success().assert_stderr_has("dropped 7 of 100007 metric values");
    run(trainit().arg("report").arg(volume.path()).args(["-o", "-"]))
        .assert_stdout_has("Metric values dropped</dt><dd>7<");
}

#[test]
fn a_normal_end_waits_for_a_log_file_that_pauses() {
    // Rank 0 prints more than the queue holds, and has to wait. Rank 1 ends before its file opens.
    let script = "head -c $((RANK ? 100000 : 30000000)) /dev/zero; touch done$RANK";
    let job = Job::new(1, "--nproc-per-node 2 --log-dir . --log-ranks 9", script);
    let logs = [0, 1].map(|rank| job.dir.path().join(format!("rank-{rank}.stdout.log")));
    logs.iter().for_each(|log| fifo(log));
    let node = job.start(0);
    wait_until("rank 1 is done", || job.dir.path().join("done1").exists());
    let length = |log: &Path| run(Command::new("wc").arg("-c").arg(log)).stdout;
    assert!(length(&logs[0]).starts_with("30000000 "));
    node.wait_for("time spent");
    assert!(length(&logs[1]).starts_with("100000 "));
    node.wait().assert_success().assert_lacks("dropped");
}

#[test]
fn a_stop_gives_up_a_blocked_log_file_and_counts_every_byte_it_lacks() {
    let script = format!("{SAVES}; touch up$RANK; while :; do sleep 0.05; done 2>/dev/null");
    let job = Job::new(1, "--nproc-per-node 2 --log-dir . --log-ranks 9", &script);
    let path = |name: &str| job.dir.path().join(name);
    fifo(&path("rank-0.stdout.log"));
    std::os::unix::fs::symlink("/dev/null", path("rank-1.stdout.log")).unwrap();
    let held = File::options().read(true).write(true).open(path("rank-0.stdout.log")).unwrap();
    let node = job.start(0);
    wait_until("the ranks run", || path("up0").exists() && path("up1").exists());
    node.signal(Signal::SIGTERM);
    let ended = node.wait();
    ended.assert_code(143).assert_stderr_has("rank-0.stdout.log did not take");
    assert!(path("saved0").exists());
    let (mut reader, mut kept) = (File::open(path("rank-0.stdout.log")).unwrap(), Vec::new());
    drop(held);
    reader.read_to_end(&mut kept).unwrap();
    assert_eq!(kept.len() + dropped_bytes(&ended.stderr), 20_000_007);
}

#[test]
fn a_file_that_recovers_shows_where_its_gap_is() {
    let script = "trap 'head -c 20000000 /dev/zero; touch saved' TERM; touch up; until [ -e go ]; do sleep 0.05; done";
    let job = Job::new(1, "--log-dir . --log-ranks 9", script);
    let path = |name: &str| job.dir.path().join(name);
    fifo(&path("rank-0.stdout.log"));
    let node = job.start(0);
    wait_until("the rank runs", || path("up").exists());
    node.signal(Signal::SIGTERM);
    wait_until("it has saved", || path("saved").exists());
    let mut reader = Command::new("tr");
    let log = File::open(path("rank-0.stdout.log")).unwrap();
    let reader = Process::spawn_with_stdin(reader.args(["-d", r"\0"]), log);
    let output = format!("/proc/{}/io", reader.pid());
    wait_until("the backlog is read", || {
        let counts = fs::read_to_string(&output).unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >= 8 << 20
    });
    File::create(path("go")).unwrap();
    let dropped = dropped_bytes(&node.wait().assert_success().stderr);
    assert_eq!(
        reader.wait().stdout,
        format!("\ntrainit: dropped {dropped} bytes of output here\n")
    );
}

#[test]
fn a_full_volume_fails_no_job_and_what_it_refused_is_counted() {
    let job = Job::new(1, "--log-dir .", "echo 123456789");
    std::os::unix::fs::symlink("/dev/full", job.dir.path().join("rank-0.stdout.log")).unwrap();
    let ended = job.start(0).wait();
    ended.assert_success().assert_stdout_has("123456789").assert_stderr_has("No space left");
    assert_eq!(dropped_bytes(&ended.stderr), 10);
}

#[test]
fn a_log_folder_that_refuses_is_an_error_before_the_launch() {
    let job = Job::new(1, "--log-dir /dev/null/logs", "echo started");
    job.start(0).wait().assert_code(2).assert_stderr_has("--log-dir").assert_lacks("started");
}

#[test]
fn a_hung_termination_log_or_failure_file_hides_no_cause_and_holds_up_no_exit() {
    let dir = tempfile::tempdir().unwrap();
    let config = dir.path().join("input/config");
    fs::create_dir_all(&config).unwrap();
    fs::write(config.join("resourceconfig.json"), r#"{"current_host": "a", "hosts": ["a"]}"#)
        .unwrap();
    ["output/failure", "cause"].iter().for_each(|name| fifo(&dir.path().join(name)));
    for (script, code, cause) in [("exit 3", 3, "code 3"), ("kill -9 $PPID", 137, "supervisor")] {
        let mut job = trainit();
        job.current_dir(&dir).env("SAGEMAKER_BASE_DIR", dir.path());
        let ended = run(job.args(["--termination-log=cause", "sh", "-c", script]));
        ended.assert_code(code).assert_stderr_has(cause);
        assert_eq!(
            ended.stderr.contains("cannot write the platform's report"),
            code == 3,
            "{ended}"
        );
    }
}

#[test]
fn a_node_whose_command_is_slow_to_start_stays_in_the_job_and_hears_a_stop() {
    for is_stopped in [false, true] {
        let volume = Volume::new();
        let script = "[ $RANK = 1 ] || { sleep 4; touch outlasted; }";
        let job = Job::new(2, "--peer-timeout 2s --grace 1s", script);
        volume.hang();
        let path = format!("{}:/usr/bin:/bin", volume.path().display());
        let nodes = [job.start(0), job.start_with(1, |node| node.env("PATH", path))];
        wait_until("the peer timeout has passed", || job.dir.path().join("outlasted").exists());
        if is_stopped {
            nodes[1].signal(Signal::SIGTERM);
            all_end(&nodes, 143, "stopped by SIGTERM");
        } else {
            volume.recover();
            all_end(&nodes, 0, "time spent");
        }
    }
}
