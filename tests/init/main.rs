//! trainit as an init, tested as a real process. tests/containers has it as PID 1.

#[path = "../support/mod.rs"]
mod support;

mod limits;
mod users;

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::killpg;
use support::{Process, Signal, run, trainit, wait_until, write_program};

fn shell(options: &[&str], script: &str) -> Command {
    let mut command = trainit();
    command.args(options).args(["--", "sh", "-c", script]);
    command
}

/// The process whose id follows `label` in the output.
fn proc_entry(job: &Process, label: &str) -> String {
    format!("/proc/{}", job.wait_for(label).rsplit(' ').next().unwrap())
}

#[test]
fn every_exit_code_is_kept_and_nothing_is_said() {
    for code in 0..=255 {
        let ended = run(&mut shell(&[], &format!("exit {code}")));
        assert_eq!((ended.code, ended.stdout.as_str()), (code, ""));
        // A shell's code for SIGBUS earns a hint where /dev/shm is small, as in a container.
        let is_hint = code == 128 + libc::SIGBUS && ended.stderr.contains("/dev/shm holds only");
        assert!(ended.stderr.is_empty() || is_hint, "{ended}");
    }
}

#[test]
fn death_by_a_signal_is_128_plus_its_number() {
    for (signal, name) in [(9, "SIGKILL"), (11, "SIGSEGV"), (40, "signal 40")] {
        run(&mut shell(&[], &format!("kill -{signal} $$")))
            .assert_code(128 + signal)
            .assert_stderr_has(name);
    }
}

#[test]
fn a_command_that_cannot_run_gets_a_shells_code_and_the_reason() {
    let dir = tempfile::tempdir().unwrap();
    for (content, mode, code, reason) in [
        (&b"#!/bin/sh\n"[..], 0o644, 126, "chmod +x"),
        (b"#!/bin/sh\r\necho\r\n", 0o755, 127, "carriage return"),
        (b"#!/no/such/python\n", 0o755, 127, "interpreter is missing"),
        (b"\x7fELF\0\0\0", 0o755, 126, "format error"),
        (b"echo no first line >&2; exit 4\n", 0o755, 4, "no first line"),
    ] {
        let script = dir.path().join("train.sh");
        write_program(&script, content, mode);
        run(trainit().arg(&script)).assert_code(code).assert_stderr_has(reason);
    }
    run(trainit().arg("no-such-program")).assert_code(127).assert_stderr_has("command not found");
    run(trainit().current_dir(&dir).arg("train.sh"))
        .assert_code(127)
        .assert_stderr_has("./train.sh");
}

#[test]
fn with_no_platform_it_sets_nothing_and_changes_no_byte() {
    let ended = run(trainit().env_clear().env("A", "1\n2").arg("/usr/bin/env"));
    assert_eq!(ended.stdout, "A=1\n2\n");
    let odd = OsStr::from_bytes(b"a b'$\xff");
    let ended = run(shell(&[], r#"printf '%s|' "$@" | od -An -tx1"#).args([
        "sh".as_ref(),
        odd,
        "".as_ref(),
    ]));
    assert_eq!(ended.stdout.trim(), "61 20 62 27 24 ff 7c 7c");
}

#[test]
fn the_command_starts_with_no_signal_blocked_or_ignored() {
    let ended = run(trainit().args(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]));
    let bare = run(Command::new("grep").args(["^SigIgn", "/proc/self/status"]));
    let mask = |text: &str, name| {
        let hex = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        u64::from_str_radix(hex.trim(), 16).unwrap() & 0x7fff_ffff
    };
    assert_eq!(mask(&ended.stdout, "SigBlk:"), 0);
    assert_eq!(mask(&ended.stdout, "SigIgn:") & !mask(&bare.stdout, "SigIgn:"), 0);
}

#[test]
fn the_command_keeps_stdin() {
    let mut job = Process::spawn_with_stdin(trainit().arg("cat"), Stdio::piped());
    job.stdin.take().unwrap().write_all(b"no newline").unwrap();
    assert_eq!(job.wait().assert_success().stdout, "no newline");
}

#[test]
fn orphans_are_reaped_while_the_command_runs() {
    let job = Process::spawn(&mut shell(&[], "(sleep 0.1 & echo orphan $!); exec sleep 600"));
    let orphan = proc_entry(&job, "orphan");
    wait_until("the orphan is reaped", || !Path::new(&orphan).exists());
    assert!(job.is_running());
}

#[test]
fn a_stop_reaches_the_whole_tree_and_descendants_may_clean_up() {
    let saver = |name| {
        format!(
            "sh -c 'trap \"sleep 0.5; echo {name} saved; exit\" TERM; echo up; sleep 600 & wait'"
        )
    };
    let script = format!("{} & setsid {} & wait", saver("child"), saver("daemon"));
    let job = Process::spawn(&mut shell(&[], &script));
    job.wait_for_count("up", 2);
    // Until it has become `sleep`, a shell's child would swallow the signal with its parent's trap.
    wait_until("both sleep", || job.descendants_named("sleep").len() == 2);
    job.signal(Signal::SIGTERM);
    job.wait().assert_code(143).assert_stdout_has("child saved").assert_stdout_has("daemon saved");
}

#[test]
fn a_lone_command_keeps_its_own_code_and_gets_a_group_signal_once() {
    let script = "n=-1; trap 'echo got it; n=3' TERM; echo up; while [ $n != 0 ]; do sleep 0.1; n=$((n-1)); done";
    let job = Process::spawn(&mut shell(&[], script));
    job.wait_for("up");
    killpg(job.pid(), Signal::SIGTERM).unwrap();
    assert_eq!(job.wait().assert_success().stdout, "up\ngot it\n");
}

#[test]
fn other_signals_are_forwarded_and_end_nothing() {
    let traps = ["HUP", "USR1", "USR2", "WINCH", "ALRM"]
        .map(|name| format!("trap 'echo got SIG{name}' {name};"));
    let script = format!("{} echo up; while :; do sleep 0.05; done", traps.concat());
    let job = Process::spawn(&mut shell(&["--grace", "1ms"], &script));
    job.wait_for("up");
    for signal in
        [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGWINCH, Signal::SIGALRM]
    {
        job.signal(signal);
        job.wait_for(&format!("got {signal}"));
    }
    assert!(job.is_running());
}

#[test]
fn a_command_that_ignores_the_stop_is_killed_after_the_grace_period() {
    let job = Process::spawn(&mut shell(&["--grace", "300ms"], "trap '' TERM; echo up; sleep 600"));
    job.wait_for("up");
    job.signal(Signal::SIGTERM);
    job.wait().assert_code(137).assert_stderr_has("grace period is over");
}

#[test]
fn leftovers_neither_outlive_the_job_nor_hold_it_up() {
    let script =
        "sleep 600 & echo polite $!; trap '' TERM; setsid sleep 600 & echo stubborn $!; exit 5";
    let job = Process::spawn(&mut shell(&["--grace", "300ms"], script));
    job.wait().assert_code(5);
    for label in ["polite", "stubborn"] {
        assert!(!Path::new(&proc_entry(&job, label)).exists(), "{label}");
    }
}

#[test]
fn a_stop_at_any_moment_of_start_up_is_honoured() {
    for delay in 0..40 {
        let job = Process::spawn(trainit().args(["sleep", "600"]));
        std::thread::sleep(std::time::Duration::from_micros(delay * 300));
        job.signal(Signal::SIGTERM);
        job.wait().assert_code(143);
    }
}

#[test]
fn killing_either_of_trainits_processes_ends_the_command() {
    for kill_supervisor in [false, true] {
        let job = Process::spawn(&mut shell(&[], "echo command $$; exec sleep 600"));
        let command = proc_entry(&job, "command");
        let victim = if kill_supervisor { job.descendants()[0] } else { job.pid() };
        nix::sys::signal::kill(victim, Signal::SIGKILL).unwrap();
        job.wait().assert_code(137);
        // A zombie has no command line.
        wait_until("it is dead", || {
            std::fs::read(format!("{command}/cmdline")).unwrap_or_default().is_empty()
        });
    }
}

#[test]
fn killing_trainits_process_group_ends_the_ranks_too() {
    let job =
        Process::spawn(&mut shell(&["--nproc-per-node", "2"], "echo rank$RANK $$; exec sleep 600"));
    let ranks = ["rank0", "rank1"].map(|label| proc_entry(&job, label));
    killpg(job.pid(), Signal::SIGKILL).unwrap();
    wait_until("they are dead", || {
        ranks
            .iter()
            .all(|rank| std::fs::read(format!("{rank}/cmdline")).unwrap_or_default().is_empty())
    });
}

#[test]
fn a_log_reader_handed_down_by_exec_is_left_alone() {
    let rank = "trap 'sleep 0.3; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done";
    let mut script = Command::new("bash");
    script.env_clear().env("PATH", "/usr/bin:/bin");
    script.args(["-c", r#"exec > >(cat) 2>&1; exec "$0" --nproc-per-node 2 -- sh -c "$1""#]);
    let job = Process::spawn(script.arg(support::binary()).arg(rank));
    job.wait_for_count("up", 2);
    job.signal(Signal::SIGTERM);
    job.wait()
        .assert_code(143)
        .assert_stdout_has(":1] saved")
        .assert_stdout_has("stopped by SIGTERM");
}
