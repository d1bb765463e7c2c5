//! What a rank needs in order to save outlives it: relays, helpers and services.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;

use super::{CLOCK, Stop, rank_between, rank_with_server};
use crate::all_end;
use crate::support::{Signal, cannot_run, need, path_with};

const CAPTURES: &str = r#"python3 -c 'import subprocess, sys
print(subprocess.run(sys.argv[1:], capture_output=True, text=True).stdout)'"#;

const CONDA: &str = "import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
print(subprocess.run(sys.argv[2:], capture_output=True, text=True).stdout)";

#[test]
fn whatever_carries_a_ranks_output_outlives_it() {
    let filter = "python3 -c 'import sys; sys.stdout.writelines(sys.stdin)'";
    let leaves = "import signal, sys; signal.signal(15, lambda *_: sys.exit()); open(\"up\", \"w\"); sys.stdout.writelines(sys.stdin)";
    let socket = r#"python3 -c 'import socket, subprocess
ours, theirs = socket.socketpair()
subprocess.Popen("rank", stdout=theirs); theirs.close()
print(ours.makefile().read())'"#;
    for script in [
        "rank 2>&1 | tee log",
        "rank | grep -v nothing | sed s/a/a/ | tee log",
        r#"rank | while read -r line; do echo "$(date </dev/null) $line"; done"#,
        &format!("rank | {filter}"),
        &format!("(until [ -e up ]; do sleep 0.02; done; exec rank) 2>&1 | python3 -c '{leaves}'"),
        "exec > >(tee log) 2>&1; rank",
        "exec > >(tee log) 2>&1; exec rank",
        "trap 'echo bye' EXIT; rank | tee log",
        "mkfifo fifo; cat fifo & rank >fifo",
        "while read -r line; do echo $line; done < <(rank)",
        &format!("{CAPTURES} sh -c 'rank; true' | tee log"),
        socket,
        &format!("mkdir own; cat >own/conda <<'END'\n{CONDA}\nEND\npython3 own/conda run rank"),
        "python3 -c 'import pty; pty.spawn([\"sh\", \"-c\", \"rank; true\"])'",
    ] {
        Stop::start(0, "", script).stop_and_hear_all(1);
    }
}

#[test]
fn the_reader_of_a_socket_is_found_however_its_ends_are_numbered() {
    let script = r#"python3 -c 'import socket, subprocess
listener, theirs, *between = [socket.socket(socket.AF_UNIX) for _ in range(5)]
listener.bind("log"); listener.listen(); theirs.connect("log")
ours = listener.accept()[0]
for unused in listener, *between: unused.close()
subprocess.Popen("rank", stdout=theirs); theirs.close()
print(ours.makefile().read())'"#;
    Stop::start(0, "", script).stop_and_hear_all(1);
}

#[test]
fn a_relay_that_never_ends_by_itself_is_signalled_after_the_ranks() {
    let script = "mkfifo fifo; exec 3<>fifo; cat <&3 & rank >fifo";
    Stop::start(0, "", script).stop_and_hear_all(1);
}

#[test]
fn relays_outlive_the_ranks_under_each_launcher() {
    let script = "rank 2>&1 | tee -a log";
    Stop::start(2, "--nproc-per-node 2", script).stop_and_hear_all(4);
    Stop::start(2, "--launcher node", "torchrun rank | grep line").stop_and_hear_all(4);
    let wrapped = format!("torchrun bash -c '{script}'");
    Stop::start(2, "--launcher node", &wrapped).stop_and_hear_all(4);
    let remote = format!("ssh 127.0.0.2 \"cd $PWD; PATH=$PATH; {script}\" | cat & rank | cat");
    Stop::start(2, "--launcher leader --remote-shell builtin", &remote).stop_and_hear_all(2);

    let mpi = need("openmpi");
    let options = "--launcher mpi --remote-shell builtin";
    let script = format!("PATH=bin:$PATH; {script}");
    Stop::start_with(2, options, &script, |node| _ = node.env("PATH", path_with(&mpi)))
        .stop_and_hear_all(2);
}

#[test]
fn relays_outlive_the_ranks_after_a_peers_failure() {
    let script = "[ $RANK = 0 ] || { until [ -e fail ]; do sleep 0.02; done; exit 3; }; rank | cat";
    let stop = Stop::start(2, "", script);
    stop.wait_for("armed", 1).touch("fail").wait_for("told", 1).all_save(1);
    all_end(&stop.nodes, 3, "rank 1")[0].assert_stdout_has("last line");
}

#[test]
fn relays_are_found_among_another_users_processes() {
    if !nix::unistd::geteuid().is_root() {
        cannot_run("only root can start another user's process");
    }
    let script = "chmod 777 .; exec setpriv --reuid=65534 --regid=65534 --clear-groups \
                  env PATH=bin:/usr/bin:/bin sh -c 'rank | cat'";
    // As in a container, root may not look into them.
    let confine = |node: &mut Command| {
        const CAP_SYS_PTRACE: libc::c_ulong = 19;
        // SAFETY: the closure only makes a system call.
        unsafe {
            node.pre_exec(|| {
                Ok(Errno::result(libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_PTRACE)).map(drop)?)
            });
        }
    };
    Stop::start_with(0, "", script, confine).stop_and_hear_all(1);
}

#[test]
fn a_rank_saves_even_if_its_reader_leaves() {
    let script = r#"exec python3 -c 'import os, signal, subprocess
signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
subprocess.run("rank", capture_output=True)'"#;
    let stop = Stop::start(0, "", script);
    stop.stop(1);
    stop.nodes[0].wait().assert_code(1);
}

#[test]
fn a_rank_that_reads_from_a_pipe_is_no_relay() {
    let endless = "(trap : TERM; while echo data; do sleep 0.02; done; exit)";
    // These sources outlast the signal, so a rank that was taken for their relay would never get it.
    let until_saved = endless.replace("echo data", "[ ! -e saved.* ] && echo data");
    let stop = Stop::start(0, "", &format!("{until_saved} | rank"));
    stop.stop_and_hear_all(1);
    let stop = Stop::start(0, "", "exec rank with-stubborn-source");
    stop.stop_and_hear_all(1);
}

#[test]
fn a_rank_keeps_its_helpers_however_long_it_saves() {
    let stop = Stop::start(0, "", &format!("{CLOCK} rank with-helpers"));
    stop.stop(3);
}

/// Says whether its signal came after the rank had saved.
const SERVICE: &str = "sh -c 'trap \"ls saved.* && echo service ended last; exit\" TERM
    touch armed.service; while :; do sleep 0.02; done'";

#[track_caller]
fn service_ends_last(script: &str) {
    let stop = Stop::start(0, "", script);
    stop.signal_when_armed(2, Signal::SIGTERM).wait_for("told", 1);
    stop.all_save(1)[0].assert_stdout_has("service ended last");
}

#[test]
fn a_daemon_outlives_the_ranks_unless_it_may_be_one() {
    service_ends_last(&format!("setsid -f {SERVICE}; exec rank"));
    Stop::start(0, "", "LOCAL_RANK=1 setsid -f rank; exec rank").stop_and_hear_all(2);
}

#[test]
fn a_mount_outlives_the_ranks() {
    if fs::File::open("/dev/fuse").is_err() {
        cannot_run("/dev/fuse cannot be opened");
    }
    service_ends_last(&format!("{SERVICE} 3</dev/fuse & rank; true"));
}

#[test]
fn a_rank_keeps_a_server_that_it_started_however_long_it_saves() {
    let stop = Stop::start(0, "", &format!("{CLOCK} {}", rank_with_server()));
    assert!(stop.stop(3).contains("server is up"));
}

#[test]
fn relays_outlive_a_rank_that_waits_for_its_signal_in_a_thread() {
    let in_a_thread = "import signal, threading
def take(stop, handler):
    while True: handler(signal.sigwait([stop]))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
signal.signal = lambda *args: threading.Thread(target=take, args=args, daemon=True).start()";
    let rank = rank_between(in_a_thread, "");
    for script in [format!("exec > >(tee log); exec {rank}"), format!("{rank} | tee log")] {
        Stop::start(0, "", &script).stop_and_hear_all(1);
        Stop::start(1, "--nproc-per-node 2", &script).stop_and_hear_all(2);
    }
}
