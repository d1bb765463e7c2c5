//! Stops by SIGINT and SIGHUP.

use super::{Stop, rank_between, rank_with_server};
use crate::support::Signal;

/// Interrupts the job, and returns what it printed.
#[track_caller]
fn interrupt(nodes: usize, script: &str) -> String {
    let (stop, ranks) = (Stop::start(nodes, "", script), nodes.max(1));
    stop.signal_when_armed(ranks, Signal::SIGINT).wait_for("told", ranks);
    stop.all_save(ranks).iter().map(|node| node.stdout.as_str()).collect()
}

#[test]
fn relays_outlive_an_interrupt() {
    let filter = "python3 -c 'import sys; sys.stdout.writelines(sys.stdin)'";
    for script in
        ["rank 2>&1 | cat", &format!("rank | {filter}"), &format!("exec > >({filter}); exec rank")]
    {
        for nodes in [0, 2] {
            assert!(interrupt(nodes, script).contains("last line"), "{script}");
        }
    }
}

#[test]
fn a_ranks_server_outlives_an_interrupt() {
    assert!(interrupt(0, &format!("exec {}", rank_with_server())).contains("server is up"));
}

#[test]
fn an_interrupted_rank_saves_even_if_its_reader_leaves() {
    let reader = "sh -c 'trap exit INT TERM; touch up; while :; do sleep 0.02; done'";
    interrupt(0, &format!("(until [ -e up ]; do sleep 0.02; done; exec rank) | {reader}"));
}

#[test]
fn an_interrupted_wrapper_runs_its_trap_and_not_its_next_line() {
    for script in ["rank; echo next line", "bash -c 'rank 2>&1 | cat; echo next line'; sleep 600"] {
        assert!(!interrupt(2, script).contains("next line"), "{script}");
    }
    let traps = r#"trap "sleep 0.2 && echo uploaded; exit" INT; rank; true"#;
    for script in [format!("exec bash -c '{traps}'"), format!("echo '{traps}' >$$; exec bash $$")] {
        assert!(interrupt(2, &script).contains("uploaded"), "{script}");
    }
}

#[test]
fn a_rank_whose_wrapper_dies_of_a_hangup_gets_no_second_signal() {
    let hears_hangups = "import signal
signal.signal(signal.SIGHUP, lambda *args: signal.getsignal(signal.SIGTERM)(*args))";
    // This one's SIGTERM shows that the leftovers have had their turn.
    let deaf = "NODE=deaf nohup rank >/dev/null 2>&1 &";
    let stop = Stop::start(0, "", &format!("{deaf} {}; true", rank_between(hears_hangups, "")));
    stop.signal_when_armed(2, Signal::SIGHUP).wait_for("told", 2).all_save(2);
}
