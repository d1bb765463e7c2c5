use std::io::{Read, Write};
use std::net::TcpListener;

use serde_json::Value;

use crate::support::{Process, Signal, free_port, run, trainit, unique, wait_until};

fn status(job: &str) -> Value {
    serde_json::from_str(&run(trainit().args(["status", "--json", "--job-id", job])).stdout)
        .unwrap_or_default()
}

fn node(job: &str, port: u16, rank: u32, options: &[&str], script: &str) -> Process {
    let mut node = trainit();
    node.args(["--hosts", "127.0.0.1,127.0.0.2,127.0.0.3", "--job-id", job]);
    node.args(["--gang-port", &port.to_string(), "--node-rank", &rank.to_string()]);
    Process::spawn(node.args(options).args(["--", "sh", "-c", script]))
}

#[test]
fn shows_each_rank_and_which_one_is_silent() {
    let (job, port) = (unique("job"), free_port());
    let script = "case $RANK in 0) exit;; 1) while :; do echo step; sleep 0.1; done;; 2) echo once; sleep 600;; esac";
    let _nodes = [0, 1, 2].map(|rank| node(&job, port, rank, &[], script));
    wait_until("rank 2 has been silent", || {
        let status = status(&job);
        let rank = |rank: usize| &status["nodes"][rank]["state"]["processes"][0];
        status["phase"] == "training"
            && rank(0)["exit"]["code"] == 0
            && rank(1)["seconds_since_output"] == 0
            && rank(2)["seconds_since_output"].as_u64() >= Some(2)
    });
    let text = run(trainit().args(["status", "--job-id", &job])).stdout;
    assert_eq!(text.matches("attempt 0: training").count(), 1, "{text}");
    let row = |start: &str| {
        text.lines()
            .find(|line| line.starts_with(start))
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
    };
    assert_eq!(row("worker 2")[2..4], ["127.0.0.3", "training"]);
    assert_eq!((row("rank 0")[5], row("rank 2")[5]), ("exited", "running"));
}

#[test]
fn shows_a_download_and_who_is_missing() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/set.bin", server.local_addr().unwrap());
    // Sends a quarter of the file, and then holds the connection.
    std::thread::spawn(move || {
        let mut held = Vec::new();
        for mut client in server.incoming().flatten() {
            let _ = client.read(&mut [0; 4096]);
            let _ = client.write_all(
                &[&b"HTTP/1.1 200 OK\r\nContent-Length: 16000\r\n\r\n"[..], &[7; 4000]].concat(),
            );
            held.push(client);
        }
    });
    let (job, port, dir) = (unique("job"), free_port(), tempfile::tempdir().unwrap());
    let data = format!("{}={url}", dir.path().display());
    let _nodes =
        [node(&job, port, 0, &[], "true"), node(&job, port, 1, &["--data", &data], "true")];
    wait_until("the download shows", || {
        status(&job)["nodes"][1]["state"]["transfer"]["done_bytes"] == 4000
    });
    assert_eq!(status(&job)["nodes"][2]["absent"], "has not connected");
    run(trainit().args(["status", "--job-id", &job]))
        .assert_stdout_has("3.9 KiB of 15.6 KiB (25%)");
}

#[test]
fn a_node_without_a_leader_speaks_for_itself_and_an_ended_job_is_an_error() {
    let job = unique("job");
    let worker = node(&job, free_port(), 1, &[], "true");
    wait_until("it answers", || status(&job)["phase"] == "waiting for peers");
    assert_eq!(status(&job)["complete"], false);
    worker.signal(Signal::SIGTERM);
    worker.wait();
    run(trainit().args(["status", "--job-id", &job]))
        .assert_code(75)
        .assert_stderr_has("no trainit job answers");
}

#[test]
fn a_node_that_is_kept_alive_says_why_the_job_failed() {
    let (job, port) = (unique("job"), free_port());
    let nodes = [0, 1, 2]
        .map(|rank| node(&job, port, rank, &["--keep-alive=1h"], "exit $(($RANK / 2 * 7))"));
    nodes.iter().for_each(|node| drop(node.wait_for("staying up")));
    let shown = run(trainit().args(["status", "--job-id", &job]));
    shown
        .assert_stdout_has("rank 2 on 127.0.0.3 exited with code 7")
        .assert_lacks("has not answered");
    nodes[0].signal(Signal::SIGHUP);
    nodes[0].wait().assert_code(7);
}
