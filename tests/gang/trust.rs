//! Who may join a job, and that nobody else disturbs it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::support::{DEADLINE, Process, Signal, need, wait_until};
use crate::{IDLE, Job, all_end};

const TOKEN: &str = "correct-horse-battery-staple";

fn connect(job: &Job) -> TcpStream {
    wait_until("the leader listens", || TcpStream::connect(("127.0.0.1", job.port)).is_ok());
    TcpStream::connect(("127.0.0.1", job.port)).unwrap()
}

#[test]
fn a_token_is_needed_on_both_sides_and_never_shown() {
    let job = Job::new(2, "--log-level debug", "env");
    let leader = job.start_with(0, |node| node.env("TRAINIT_TOKEN", TOKEN));
    for token in ["", "another-long-enough-token"] {
        let stranger = job.start_with(1, |node| node.env("TRAINIT_TOKEN", token));
        stranger.wait().assert_code(2).assert_stderr_has("do not have the same token");
    }
    let worker = job.start_with(1, |node| node.env("TRAINIT_TOKEN", TOKEN));
    for node in all_end(&[leader, worker], 0, "") {
        node.assert_stdout_has("WORLD_SIZE=2").assert_lacks(TOKEN);
    }
}

#[test]
fn a_node_with_a_token_does_not_settle_for_a_leader_without() {
    let job = Job::new(2, "", "true");
    let _leader = job.start(0);
    job.start_with(1, |node| node.env("TRAINIT_TOKEN", TOKEN)).wait().assert_code(2);
}

#[test]
fn nodes_of_other_jobs_are_turned_away() {
    let job = Job::new(2, "", "echo started");
    let leader = job.start(0);
    let stray = job.start_with(1, |node| node.args(["--job-id", "other"]));
    stray.wait_for("the port belongs to another job");
    let misfit = job.start_with(1, |node| node.args(["--max-restarts", "1"]));
    misfit.wait().assert_code(2).assert_stderr_has("describe different jobs");
    all_end(&[leader, job.start(1)], 0, "");
    assert!(stray.is_running() && stray.stdout().is_empty());
}

#[test]
fn a_second_node_with_the_same_rank_does_not_displace_the_first() {
    let job = Job::new(2, "", IDLE);
    let nodes = job.start_all();
    nodes[1].wait_for("] up");
    job.start(1).wait_for("another node already has this node's rank");
    nodes[0].signal(Signal::SIGTERM);
    all_end(&nodes, 143, "stopped by SIGTERM");
}

#[test]
fn a_taken_control_port_is_reported() {
    let job = Job::new(2, "", "true");
    let _holder = TcpListener::bind(("127.0.0.1", job.port)).unwrap();
    job.start(0).wait().assert_code(75).assert_stderr_has("--gang-port");
    job.start(1).wait_for(&format!("port {} is open, but nothing answers", job.port));
}

#[test]
fn garbage_and_idle_connections_get_nothing_and_lock_nobody_out() {
    let job = Job::new(2, "", "true");
    let leader = job.start(0);
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 70_000], &[0x16, 3, 3, 0xff, 0xff]] {
        let mut stranger = connect(&job);
        stranger.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut answer = Vec::new();
        let _ = stranger.write_all(garbage).and_then(|()| stranger.read_to_end(&mut answer));
        assert!(answer.len() <= 7, "more than a TLS alert: {answer:?}");
    }
    let _idlers: Vec<_> =
        (0..300).map(|_| TcpStream::connect(("127.0.0.1", job.port)).unwrap()).collect();
    all_end(&[leader, job.start(1)], 0, "");
}

#[test]
fn bad_messages_inside_tls_get_nothing() {
    let openssl = need("openssl");
    let job = Job::new(2, "--log-level debug", "true");
    let leader = job.start(0);
    connect(&job);
    let frame = |body: &str| [&(body.len() as u32).to_be_bytes()[..], body.as_bytes()].concat();
    let join = r#"{"protocol":6,"purpose":{"Join":7}}"#;
    for (message, logged, answer) in [
        (vec![0xff; 4], "over the limit", ""),
        (frame(&"[".repeat(100_000)), "recursion limit", ""),
        (frame(join), "invalid type", ""),
        (frame(r#"{"protocol":6,"purpose":{"Attach":{"ticket":"guess"}}}"#), "", ""),
        (frame(r#"{"protocol":999}"#), "", "another protocol"),
    ] {
        let mut client = Command::new(openssl.join("bin/openssl"));
        client.args([
            "s_client",
            "-quiet",
            "-enable_server_rpk",
            "-connect",
            &format!("127.0.0.1:{}", job.port),
        ]);
        let mut client = Process::spawn_with_stdin(&mut client, std::process::Stdio::piped());
        client.stdin.take().unwrap().write_all(&message).unwrap();
        let heard = client.wait().stdout;
        assert!(heard.contains(answer) && heard.is_empty() == answer.is_empty(), "{heard}");
        leader.wait_for(logged);
    }
    all_end(&[leader, job.start(1)], 0, "");
}
