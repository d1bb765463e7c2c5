//! Each rank gets the signal once, whatever stands above it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;

use super::{CLOCK, Stop};
use crate::support::Signal;

#[test]
fn ranks_that_are_passed_the_signal_get_no_second_however_long_they_save() {
    let forwards = "NODE=shell bash -c 'trap \"kill \\$!\" TERM; rank & wait; wait'";
    let script = format!("{CLOCK} {forwards} & rank passes-on");
    let stop = Stop::start(1, "--launcher node --nproc-per-node 2", &script);
    stop.signal_when_armed(5, Signal::SIGTERM).wait_for("told", 5).touch("stay.plain").touch("go");
    // Nor do they get one when their parent ends before them.
    stop.wait_for("saved", 2).remove("stay.plain").all_save(5);
}

#[test]
fn ranks_get_the_signal_when_their_parent_ends_without_passing_it_on() {
    let stop = Stop::start(2, "--launcher node --nproc-per-node 2", "rank keeps-it");
    stop.touch("go").signal_when_armed(4, Signal::SIGTERM).all_save(4);
}

#[test]
fn a_script_whose_trap_only_waits_does_not_hold_its_rank_back() {
    for shell in ["bash", "sh"] {
        // The clock's child shows that this was sooner than the 10 s.
        let stop = Stop::start(0, "", &format!("{CLOCK} {shell} -c 'trap wait TERM; rank & wait'"));
        stop.signal_when_armed(3, Signal::SIGTERM).wait_for("told.plain-0", 1);
        stop.wait_for("told.plain-clock", 0).all_save(3);
    }
}

#[test]
fn a_trap_cannot_signal_a_rank_again() {
    for script in [
        "trap 'kill $!; touch trapped; wait' TERM; (cd .; exec rank) & wait",
        "trap 'trap \"\" TERM; kill 0; touch trapped' EXIT; rank | cat",
    ] {
        let stop = Stop::start(0, "", script);
        stop.signal_when_armed(1, Signal::SIGTERM).wait_for("told", 1).wait_for("trapped", 1);
        stop.all_save(1);
    }
}

#[test]
fn a_script_that_stops_its_jobs_in_order_keeps_the_others_up() {
    let trap = "trap 'kill $!; wait $!; kill -0 $server && echo server is up; exit' TERM";
    let script = format!("{CLOCK} ({trap}; sleep 600 & server=$!; rank & wait); true");
    assert!(Stop::start(0, "", &script).stop(3).contains("server is up"));
}

#[test]
fn a_signal_that_is_passed_on_after_trainits_is_dropped() {
    let stop = Stop::start(0, "", "rank passes-on-late");
    stop.signal_when_armed(2, Signal::SIGTERM).wait_for("told", 2).touch("stay.plain").touch("go");
    stop.wait_for("passed-on", 1).remove("stay.plain").all_save(2);
}

/// As some container runtimes do.
fn forbid_tracing(node: &mut Command) {
    let step = |code: u32, skip, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_ptrace as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure only makes system calls, on a filter that it owns.
    unsafe {
        node.pre_exec(move || {
            let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
            nix::sys::prctl::set_no_new_privs()?;
            let set =
                libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program);
            Ok(Errno::result(set).map(drop)?)
        });
    }
}

#[test]
fn lightnings_ranks_get_no_second_signal_where_tracing_is_forbidden() {
    let script = format!("{CLOCK} AS_LIGHTNING=1 rank passes-on");
    let stop = Stop::start_with(1, "--launcher node --nproc-per-node 2", &script, forbid_tracing);
    stop.signal_when_armed(4, Signal::SIGTERM).wait_for("told", 4).touch("stay.plain").touch("go");
    stop.wait_for("saved", 2).remove("stay.plain").all_save(4);
}

#[test]
fn a_hidden_launcher_is_passed_over() {
    for script in [
        "torchrun rank; true",
        "accelerate launch rank 2>&1 | tee log",
        "trap 'echo bye' TERM; deepspeed rank; true",
        "trap 'kill $!' TERM; torchrun rank & wait; wait",
        "timeout 1h torchrun rank",
    ] {
        Stop::start(0, "", script).stop_and_hear_all(2);
        Stop::start(1, "--launcher node", script).stop_and_hear_all(2);
        Stop::start_with(0, "", script, forbid_tracing).stop_and_hear_all(2);
    }
}

#[test]
fn a_launcher_that_sees_a_rank_fail_cannot_signal_the_others_again() {
    let ranks = "[ $LOCAL_RANK = 0 ] && exec rank slow; CODE=143 exec rank";
    let stop = Stop::start(1, "--launcher node", &format!("torchrun sh -c '{ranks}'"));
    stop.touch("stay.slow").signal_when_armed(2, Signal::SIGTERM).wait_for("told", 2).touch("go");
    stop.wait_for("cleaned-up", 1).remove("stay.slow").all_save(2);
}

#[test]
fn a_launcher_with_no_rank_here_gets_the_signal() {
    let stop = Stop::start(0, "", "mkdir -p far; cp bin/rank far/mpirun; exec far/mpirun");
    stop.stop_and_hear_all(1);
}

#[test]
fn a_wrapper_script_runs_its_trap_and_not_its_next_line() {
    let printed = Stop::start(0, "", "rank | cat; echo next line").stop(1);
    assert!(!printed.contains("next line"), "{printed}");
    let printed = Stop::start(0, "", "trap 'echo trapped; exit' TERM; rank | cat; true").stop(1);
    assert!(printed.ends_with("last line of plain-0-0\ntrapped\n"), "{printed}");
}

/// Runs its arguments, and keeps the signal to itself.
const DRIVER: &str = r#"python3 -c 'import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: open("driver-told", "w"))
subprocess.run(sys.argv[1:])'"#;

#[test]
fn a_rank_that_starts_during_the_stop_gets_the_signal() {
    let inner = "bash -c 'trap : EXIT; touch waiting
        until [ -e driver-told ]; do sleep 0.02; done; rank; true'";
    let polls = "while kill -0 $!; do sleep 0.1; done";
    let scripts = [
        format!("exec {DRIVER} {inner}"),
        format!("trap 'touch driver-told' TERM; {inner} & {polls}"),
    ];
    let stops = scripts.map(|script| Stop::start(0, "", &script));
    for stop in &stops {
        stop.wait_for("waiting", 1).nodes[0].signal(Signal::SIGTERM);
    }
    for stop in &stops {
        stop.wait_for("told", 1).all_save(1);
    }
}

#[test]
fn a_signal_that_a_trap_sends_through_a_program_counts() {
    let send = r#"jobs -p | xargs sh -c "kill \$0""#;
    let script = format!("trap '{send}; wait' TERM; rank & wait");
    // The clock keeps the rank saving until trainit would have sent its own.
    Stop::start(0, "", &format!("{CLOCK} ({script}); true")).stop(3);
}

#[test]
fn a_short_grace_period_leaves_a_held_rank_time_to_save() {
    Stop::start(1, "--grace 9", &format!("exec {DRIVER} rank")).stop_and_hear_all(1);
}

#[test]
fn a_scripts_other_jobs_end_once_its_rank_has_saved() {
    let script = "trap 'kill $!; wait; touch over' TERM; sleep 600 & rank & wait";
    let stop = Stop::start(0, "", &format!("{CLOCK} ({script}); true"));
    stop.touch("stay.keeps-it").touch("go").signal_when_armed(3, Signal::SIGTERM);
    // The clock's child shows that this was sooner than the 10 s.
    stop.wait_for("over", 1).wait_for("told.plain-clock", 0).remove("stay.keeps-it").all_save(3);
}
