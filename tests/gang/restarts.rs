//! Restarts and stalls.

use crate::support::{Signal, need, path_with, write_program};
use crate::{IDLE, Job, all_end};

#[test]
fn the_gang_restarts_together_and_attempts_never_overlap() {
    let script = format!(
        "echo start $TRAINIT_ATTEMPT $TORCHELASTIC_RESTART_COUNT >>events
         [ $TRAINIT_ATTEMPT = 2 ] && exit 0
         trap 'sleep 0.3; echo end $TRAINIT_ATTEMPT >>events; exit 1' TERM
         if [ $RANK = 0 ]; then touch armed$TRAINIT_ATTEMPT; {IDLE}; fi
         until [ -e armed$TRAINIT_ATTEMPT ]; do sleep 0.05; done; exit 5"
    );
    let job = Job::new(2, "--max-restarts 2", &script);
    all_end(&job.start_all(), 0, "restart 2 of 2 after: rank 1 on 127.0.0.2 exited with code 5");
    assert_eq!(
        std::fs::read_to_string(job.dir.path().join("events")).unwrap(),
        "start 0 0\nstart 0 0\nend 0\nstart 1 1\nstart 1 1\nend 1\nstart 2 2\nstart 2 2\n"
    );
}

#[test]
fn the_last_attempts_failure_is_the_outcome() {
    let job = Job::new(2, "--max-restarts 1", "exit $((10 + TRAINIT_ATTEMPT))");
    all_end(&job.start_all(), 11, "exited with code 11");
}

#[test]
fn a_stop_is_never_followed_by_a_restart() {
    let job = Job::new(2, "--max-restarts 3", IDLE);
    let nodes = job.start_all();
    nodes[1].wait_for("] up");
    nodes[1].signal(Signal::SIGTERM);
    all_end(&nodes, 143, "stopped by SIGTERM")[0].assert_lacks("restart");
}

#[test]
fn a_killed_node_may_come_back() {
    for victim in [0, 1] {
        let script = format!("[ $TRAINIT_ATTEMPT = 1 ] && echo second attempt && exit 0; {IDLE}");
        let job = Job::new(3, "--max-restarts 1", &script);
        let mut nodes = job.start_all();
        nodes.iter().for_each(|node| drop(node.wait_for("] up")));
        nodes[victim].signal(Signal::SIGKILL);
        nodes[2].wait_for("restart 1 of 1");
        nodes[victim] = job.start(victim);
        for node in all_end(&nodes, 0, "") {
            node.assert_stdout_has("second attempt");
        }
    }
}

#[test]
fn a_stall_is_reported_with_the_state_of_each_process() {
    let job = Job::new(2, "--stall-timeout 1s", "exec sleep 600");
    for node in all_end(&job.start_all(), 75, "error: the job stalled") {
        node.assert_stderr_has("(sleep) is sleeping");
    }
}

#[test]
fn a_stall_shows_python_stacks_and_may_restart() {
    let py_spy = need("py-spy");
    let program = "import os, time\ndef stuck_in_allreduce(): time.sleep(600)\n\
                   if os.environ[\"TRAINIT_ATTEMPT\"] == \"0\": print(); stuck_in_allreduce()";
    let job =
        Job::new(1, "--stall-timeout 4s --max-restarts 1", &format!("exec python -c '{program}'"));
    let node = job.start_with(0, |node| node.env("PATH", path_with(&py_spy)));
    // Reading another process's memory takes rights that an ordinary user may lack.
    let evidence = if nix::unistd::geteuid().is_root() { "stuck_in_allreduce (" } else { "  | " };
    all_end(&[node], 0, evidence);
}

#[test]
fn one_ranks_output_or_heartbeat_keeps_the_job_alive() {
    for sign_of_life in ["echo .", "touch $TRAINIT_HEARTBEAT_FILE"] {
        let script = format!(
            "if [ $RANK = 1 ]; then for i in $(seq 25); do {sign_of_life}; sleep 0.2; done; touch done; fi
             until [ -e done ]; do sleep 0.1; done"
        );
        let job = Job::new(2, "--stall-timeout 3s", &script);
        all_end(&job.start_all(), 0, "");
    }
}

#[test]
fn the_next_attempt_waits_until_the_jobs_gpus_are_free() {
    // GPU 0 holds the first attempt's memory for three looks. GPU 1 is another job's, and stays full.
    let smi = "#!/bin/sh\ncd \"${0%/*}\"; touch looks; [ -e ran ] && echo >>looks
        used=3; [ -e ran ] && [ $(wc -l <looks) -le 3 ] && used=70000
        echo \"0, GPU-a, $used\"; echo \"1, GPU-b, $([ -e ran ] && echo 9000 || echo 0)\"; touch answered";
    let script = "until [ -e bin/answered ]; do sleep 0.05; done; touch bin/ran
        echo looks $(wc -l <bin/looks); [ $TRAINIT_ATTEMPT = 1 ]";
    let job = Job::new(1, "--max-restarts 1", script);
    write_program(&job.dir.path().join("bin/nvidia-smi"), smi, 0o755);
    let node = job.start_with(0, |it| {
        it.env("PATH", path_with(job.dir.path())).env("CUDA_VISIBLE_DEVICES", "0")
    });
    all_end(&[node], 0, "waiting for GPU 0 to free 69997 MiB")[0].assert_stdout_has("looks 4");
}
