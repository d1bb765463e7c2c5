//! One outcome, with one cause, on every node.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use crate::support::{Finished, Process, Signal, run, trainit, wait_until};
use crate::{IDLE, Job, all_end};

#[test]
fn nodes_meet_in_any_order_and_may_differ_in_size() {
    let job = Job::new(2, "", "echo rank $RANK of $WORLD_SIZE");
    let worker = job.start_with(1, |node| node.args(["--nproc-per-node", "2"]));
    worker.wait_for("waiting for the leader `127.0.0.1` (nothing listens on port");
    let ended = all_end(&[job.start(0), worker], 0, "starting 3 ranks");
    ended[0].assert_stdout_has("rank 0 of 3");
    ended[1].assert_stdout_has("rank 1 of 3").assert_stdout_has("rank 2 of 3");
}

#[test]
fn the_first_failure_is_reported_everywhere_and_its_victims_are_not_blamed() {
    let script = format!(
        "trap 'exit 9' TERM; if [ $RANK = 3 ]; then echo 'ValueError: bad batch' >&2; exit 3; fi; {IDLE}"
    );
    let job = Job::new(3, "--nproc-per-node 2", &script);
    let report = "error: rank 3 on 127.0.0.2 exited with code 3\nits last lines on stderr:\n  | ValueError: bad batch\n";
    for node in all_end(&job.start_all(), 3, report) {
        node.assert_lacks("code 9");
    }
}

#[test]
fn a_node_that_has_finished_still_shares_a_later_failure() {
    let job = Job::new(2, "", "[ $RANK = 0 ] || { sleep 0.5; kill -SEGV $$; }");
    all_end(&job.start_all(), 139, "rank 1 on 127.0.0.2 was killed by SIGSEGV");
}

#[test]
fn the_traceback_that_torch_records_is_preferred() {
    let record =
        r#"{"message":{"message":"x","extraInfo":{"py_callstack":"Traceback\nKeyError: 7\n"}}}"#;
    let script = format!("printf %s '{record}' >$TORCHELASTIC_ERROR_FILE; echo noise >&2; exit 1");
    let job = Job::new(2, "", &script);
    all_end(&job.start_all(), 1, "  | Traceback\n  | KeyError: 7\n");
}

#[test]
fn the_termination_log_starts_with_the_cause_and_keeps_the_programs_text() {
    let script = "echo own words >log; seq 100000 >&2; exit 6";
    let job = Job::new(1, "--nproc-per-node 1 --log-prefix on --termination-log log", script);
    job.start(0).wait().assert_code(6);
    let log = std::fs::read_to_string(job.dir.path().join("log")).unwrap();
    assert!(log.lines().next().unwrap().ends_with("exited with code 6"), "{log}");
    assert!(log.ends_with("100000\nown words\n") && log.len() <= 4096, "{log}");
}

#[test]
fn a_missing_node_is_named_while_waiting_and_at_the_deadline() {
    let job = Job::new(3, "--join-timeout 8s", "echo started");
    let missing = "error: 2 of 3 nodes joined within 8s; missing `127.0.0.3` (has not connected)";
    for node in all_end(&[job.start(0), job.start(1)], 75, missing) {
        node.assert_stderr_has("waiting for `127.0.0.3`").assert_lacks("] started");
    }
}

#[test]
fn a_leader_that_never_comes_is_named() {
    let job = Job::new(2, "--join-timeout 1s", "true");
    all_end(
        &[job.start(1)],
        75,
        "could not join the leader `127.0.0.1` within 1s (nothing listens",
    );
}

#[test]
fn a_failure_before_the_join_reaches_a_node_that_comes_later() {
    for (early, late) in [(0, 1), (1, 0)] {
        let job = Job::new(2, "", "echo started");
        let failing = job.start_with(early, |node| node.args(["--data", "no-such-source.tar"]));
        failing.wait_for("stopping:");
        for node in all_end(&[failing, job.start(late)], 65, "no-such-source.tar") {
            node.assert_lacks("] started");
        }
    }
}

#[test]
fn a_command_that_one_node_lacks_fails_all() {
    let job = Job::new(2, "", IDLE);
    let worker = Process::spawn(job.node(1).args(["--", "no-such-program"]));
    all_end(&[job.start(0), worker], 127, "on 127.0.0.2: cannot run `no-such-program`");
}

#[test]
fn a_stop_to_one_node_or_to_all_reaches_each_rank_once() {
    let script = "n=-1; trap 'echo got it; n=5' TERM; echo up
                  until [ $n = 0 ]; do sleep 0.1; [ -e signalled ] && n=$((n-1)); done; echo saved";
    for stopped in [&[0][..], &[1], &[1, 0]] {
        let job = Job::new(2, "--nproc-per-node 2", script);
        let nodes = job.start_all();
        nodes.iter().for_each(|node| drop(node.wait_for_count("] up", 2)));
        stopped.iter().for_each(|&node| nodes[node].signal(Signal::SIGTERM));
        std::fs::write(job.dir.path().join("signalled"), "").unwrap();
        for node in all_end(&nodes, 143, "error: the job was stopped by SIGTERM") {
            let count = |text| node.stdout.matches(text).count();
            assert_eq!((count("got it"), count("saved")), (2, 2), "{node}");
        }
    }
}

#[test]
fn a_node_that_is_slow_to_stop_is_named_on_every_node() {
    let script = "[ $RANK = 1 ] && trap '' TERM; echo up; until [ -e saved ]; do sleep 0.05; done";
    let job = Job::new(3, "", script);
    let nodes = job.start_all();
    nodes.iter().for_each(|node| drop(node.wait_for("] up")));
    nodes[0].signal(Signal::SIGTERM);
    for node in &nodes {
        wait_until("it alone is named", || {
            node.stderr().contains("waiting for processes to end on `127.0.0.2`\n")
        });
    }
    std::fs::write(job.dir.path().join("saved"), "").unwrap();
    all_end(&nodes, 143, "stopped by SIGTERM");
}

#[test]
fn a_stop_while_waiting_starts_nothing() {
    for rank in [0, 1] {
        let job = Job::new(2, "", "echo started");
        let node = job.start(rank);
        node.wait_for("waiting for");
        node.signal(Signal::SIGTERM);
        node.wait().assert_code(143).assert_lacks("] started");
    }
}

#[test]
fn a_second_interrupt_ends_the_grace_period() {
    let job = Job::new(1, "--nproc-per-node 2", &format!("trap 'echo no' INT; {IDLE}"));
    let node = job.start(0);
    node.wait_for_count("] up", 2);
    // `timeout` sends two at once, and means one.
    node.signal(Signal::SIGINT);
    std::thread::sleep(Duration::from_millis(20));
    node.signal(Signal::SIGINT);
    node.wait_for_count("] no", 2);
    std::thread::sleep(Duration::from_millis(1200));
    assert!(node.is_running());
    node.signal(Signal::SIGINT);
    node.wait().assert_code(130);
}

#[test]
fn a_warning_reaches_every_handler_once_and_spares_wrapper_scripts() {
    let script = format!("sh -c 'trap \"echo warned\" USR1 USR2; {IDLE}'; echo wrapper ended");
    let job = Job::new(2, "", &script);
    let nodes = job.start_all();
    nodes.iter().for_each(|node| drop(node.wait_for("] up")));
    let rounds = [(&nodes[1..], Signal::SIGUSR2), (&nodes[..], Signal::SIGUSR1)];
    for (round, (signalled, signal)) in rounds.into_iter().enumerate() {
        signalled.iter().for_each(|node| node.signal(signal));
        nodes.iter().for_each(|node| drop(node.wait_for_count("warned", round + 1)));
        std::thread::sleep(Duration::from_millis(1200));
    }
    nodes[0].signal(Signal::SIGTERM);
    for node in all_end(&nodes, 143, "SIGTERM") {
        assert_eq!(node.stdout.matches("warned").count(), 2, "{node}");
    }
}

#[test]
fn a_killed_node_ends_the_others() {
    for (victim, cause) in [(0, "lost the leader 127.0.0.1"), (1, "lost node 127.0.0.2")] {
        let job = Job::new(3, "", IDLE);
        let mut nodes = job.start_all();
        nodes.iter().for_each(|node| drop(node.wait_for("] up")));
        nodes.remove(victim).signal(Signal::SIGKILL);
        all_end(&nodes, 75, &format!("error: {cause}: its connection closed"));
    }
}

#[test]
fn a_frozen_node_is_given_up_after_the_peer_timeout() {
    for (frozen, other) in [(0, 1), (1, 0)] {
        let job = Job::new(2, "--peer-timeout 3s", IDLE);
        let nodes = job.start_all();
        nodes.iter().for_each(|node| drop(node.wait_for("] up")));
        nix::sys::signal::kill(nodes[frozen].descendants()[0], Signal::SIGSTOP).unwrap();
        nodes[other].wait().assert_code(75).assert_stderr_has("nothing heard for 3s");
    }
}

/// Runs a job on one host that has these roles, each with its shell script.
fn run_roles(scripts: &[(&str, &str)]) -> Finished {
    let dir = tempfile::tempdir().unwrap();
    let names: Vec<_> = scripts.iter().map(|(role, _)| *role).collect();
    let mut file = format!(
        "hosts: [{{address: 127.0.0.1, roles: [{}]}}]\ngang-port: {}\nroles:\n",
        names.join(", "),
        crate::support::free_port()
    );
    for (role, script) in scripts {
        file += &format!("  {role}: {{command: [sh, -c, '{script}']}}\n");
    }
    std::fs::write(dir.path().join("job.yaml"), file).unwrap();
    run(trainit().current_dir(&dir).args(["-f", "job.yaml"]))
}

#[test]
fn servers_are_stopped_successfully_when_the_trainers_finish() {
    let worker = "until [ -e serving ]; do sleep 0.05; done";
    run_roles(&[("ps", "touch serving; exec sleep 600"), ("worker", worker)])
        .assert_success()
        .assert_lacks("error");
}

#[test]
fn an_evaluator_may_finish_after_the_trainers() {
    let evaluator = "until [ -e trained ]; do sleep 0.05; done; sleep 1; echo evaluated";
    run_roles(&[("ps", "exec sleep 600"), ("worker", "touch trained"), ("evaluator", evaluator)])
        .assert_success()
        .assert_stdout_has("] evaluated");
}

#[test]
fn a_ready_node_waits_for_one_that_is_still_fetching() {
    let job = Job::new(2, "", "echo started");
    let pipe = job.dir.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let nodes = [job.start(0), job.start_with(1, |node| node.arg("--data=pipe"))];
    nodes[0].wait_for("still preparing: `127.0.0.2`");
    assert_eq!(nodes[0].stdout(), "");
    std::fs::write(pipe, "samples").unwrap();
    all_end(&nodes, 0, "")[0].assert_stdout_has("started");
}

#[test]
fn nodes_reach_each_other_past_a_proxy() {
    let job = Job::new(2, "", "true");
    let proxy = format!("http://127.0.0.1:{}", crate::support::free_port());
    let variables = ["http_proxy", "HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, &proxy));
    all_end(&[0, 1].map(|rank| job.start_with(rank, |node| node.envs(variables))), 0, "");
}

#[test]
fn a_failed_container_can_be_kept_for_debugging() {
    let job = Job::new(2, "--keep-alive 1h", "exit 4");
    let nodes = job.start_all();
    for node in &nodes {
        node.wait_for("staying up for 1h");
        node.signal(Signal::SIGTERM);
    }
    all_end(&nodes, 4, "exited with code 4");
}

#[test]
fn a_rehearsal_ends_as_the_job_does() {
    let rehearse = |script: &str| {
        Process::spawn(trainit().args(["local", "-n", "3", "--", "sh", "-c", script]))
    };
    rehearse("echo $RANK/$WORLD_SIZE").wait().assert_success().assert_stdout_has("2/3");
    rehearse(&format!("[ $RANK = 2 ] && exit 7; {IDLE}")).wait().assert_code(7);
    let job = rehearse(&format!("trap 'echo saved; exit 0' TERM; {IDLE}"));
    job.wait_for_count("] up", 3);
    job.signal(Signal::SIGTERM);
    assert_eq!(job.wait().assert_code(143).stdout.matches("saved").count(), 3);
}

#[test]
fn an_interrupt_also_ends_background_jobs_which_ignore_it() {
    let job = Job::new(1, "--nproc-per-node 2", "sh -c 'echo up; exec sleep 600' & wait");
    let node = job.start(0);
    node.wait_for_count("] up", 2);
    node.signal(Signal::SIGINT);
    node.wait().assert_code(130);
}

#[test]
fn a_node_that_cannot_even_set_itself_up_tells_the_others() {
    let job = Job::new(2, "", "true");
    let worker = job.start_with(1, |node| node.args(["--run-dir", "/proc/nowhere"]));
    all_end(&[job.start(0), worker], 2, "on 127.0.0.2: cannot write");
}

/// A store that passes the check before training, and then never answers. It tells of each request
/// that it leaves waiting.
fn failing_store() -> (String, mpsc::Receiver<TcpStream>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, (waiting, held)) =
        (format!("http://{}", listener.local_addr().unwrap()), mpsc::channel());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let mut request = [0; 8192];
            let length = connection.read(&mut request).unwrap_or(0);
            if String::from_utf8_lossy(&request[..length]).contains(".trainit-") {
                let answer = "HTTP/1.1 200 OK\r\nETag: \"1\"\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
                let _ = connection.write_all(answer.as_bytes());
                let _ = std::io::copy(&mut connection, &mut std::io::sink());
            } else if waiting.send(connection).is_err() {
                return;
            }
        }
    });
    (url, held)
}

fn upload_in_vain<'a>(node: &'a mut Command, store: &str) -> &'a mut Command {
    node.arg("--output=.=s3://bucket/out-%{node_rank}").env("AWS_ENDPOINT_URL", store);
    node.envs([("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b"), ("AWS_REGION", "r")])
}

#[test]
fn a_node_that_is_slow_to_upload_is_named_on_the_others() {
    let (store, _held) = failing_store();
    let job = Job::new(2, "", "echo model >model");
    let nodes = [job.start(0), job.start_with(1, |node| upload_in_vain(node, &store))];
    nodes[0].wait_for("waiting for processes or uploads to end on `127.0.0.2`");
}

#[test]
fn signals_still_count_during_the_upload() {
    for (options, signals, why) in [
        ("--grace 1s", &[Signal::SIGTERM][..], "did not finish within the grace period"),
        ("", &[Signal::SIGINT; 2], "the upload was interrupted"),
    ] {
        let (store, held) = failing_store();
        let job = Job::new(1, options, "echo model >model");
        let node = job.start_with(0, |node| upload_in_vain(node, &store));
        let _held = held.recv_timeout(Duration::from_secs(60)).unwrap();
        for &signal in signals {
            std::thread::sleep(Duration::from_secs(3));
            node.signal(signal);
        }
        node.wait().assert_code(75).assert_stderr_has(why);
    }
}

#[test]
#[ignore = "heavy: installs PyTorch"]
fn a_stop_spares_the_data_loaders_of_a_rank_that_is_saving() {
    let torch = crate::support::need("torch");
    let program = "
import signal, time, torch
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
for batch in torch.utils.data.DataLoader(range(10**6), num_workers=2):
    print('step', flush=True)
    time.sleep(0.1)
    if stops:
        time.sleep(1)
        break
print('saved')";
    let job = Process::spawn(trainit().arg(torch.join("bin/python")).args(["-c", program]));
    job.wait_for_count("step", 3);
    job.signal(Signal::SIGTERM);
    job.wait().assert_success().assert_stdout_has("saved");
}

#[test]
fn a_victim_that_exits_before_the_culprit_is_not_blamed() {
    let script = "if [ $RANK = 0 ]; then echo 'RuntimeError: Connection closed by peer' >&2; touch gone; exit 1; fi
                  until [ -e gone ]; do sleep 0.05; done; sleep 0.2; exit 3";
    let job = Job::new(2, "", script);
    all_end(&job.start_all(), 3, "error: rank 1 on 127.0.0.2");
}

#[test]
fn a_low_limit_on_locked_memory_is_named_when_rdma_fails() {
    let job =
        Job::new(1, "--nproc-per-node 2", "echo 'NCCL WARN Call to ibv_reg_mr failed' >&2; exit 1");
    let node = job.node(0);
    let mut limited = Command::new("sh");
    limited.env_clear().env("PATH", "/usr/bin:/bin").args([
        "-c",
        r#"ulimit -l 64; exec "$@""#,
        "sh",
    ]);
    limited.arg(node.get_program()).args(node.get_args()).args(["--", "sh", "-c", &job.script]);
    run(&mut limited).assert_code(1).assert_stderr_has("locked memory is limited to 64.0 KiB");
}
