//! Whatever happens to a job, every surviving node exits with its code and cause, and leaves nothing
//! behind. How soon they do is measured by `make reliability`.

use std::time::Duration;

use crate::job::{Job, LEADER, RANKS, WORKER, assert_ends, verdict};
use crate::support::{Node, Signal, repo, wait_until};

for_each_launcher![
    a_rank_fails,
    a_rank_is_killed,
    the_leader_is_killed,
    the_worker_is_killed,
    a_node_is_cut_off,
    the_worker_never_starts,
    the_leader_never_starts,
    #[ignore = "heavy: waits for a minute"]
    a_node_starts_a_minute_late,
    a_stop_arrives_while_waiting,
    a_stop_arrives_while_fetching,
    a_stop_to_the_leader_lets_every_rank_save,
    a_stop_to_the_worker_lets_ranks_save_after_one_has_left,
];

/// Both nodes must also tell the same story.
#[track_caller]
fn assert_both_end(nodes: &[Node; 2], code: i32, cause: &[&str]) {
    let [leader, worker] = nodes.each_ref().map(|node| assert_ends(node, code, cause));
    assert_eq!(verdict(&leader), verdict(&worker));
}

fn a_rank_fails(job: Job) {
    let nodes = job.train(Job::watched);
    job.order(3, "die(3)");
    assert_both_end(&nodes, 3, &["rank 3", WORKER, "code 3", "the loss is NaN"]);
}

fn a_rank_is_killed(job: Job) {
    let nodes = job.train(Job::watched);
    job.order(1, "die()");
    assert_both_end(&nodes, 137, &["rank 1", LEADER, "SIGKILL"]);
    assert!(!verdict(&nodes[0].wait()).contains("memory limit of"), "no limit was involved");
}

fn the_leader_is_killed(job: Job) {
    let [leader, worker] = job.train(Job::watched);
    leader.kill();
    assert_ends(&worker, 75, &["lost", LEADER]);
}

fn the_worker_is_killed(job: Job) {
    let [leader, worker] = job.train(Job::watched);
    worker.kill();
    assert_ends(&leader, 75, &["lost", WORKER]);
}

fn a_node_is_cut_off(job: Job) {
    let [leader, worker] = job.set("--peer-timeout=4s").train(Job::watched);
    worker.cut_off();
    assert_ends(&leader, 75, &["lost", WORKER, "nothing heard"]);
    assert_ends(&worker, 75, &["lost", LEADER, "nothing heard"]);
}

fn the_worker_never_starts(job: Job) {
    let leader = job.set("--join-timeout=1s").watched(LEADER).start();
    assert_ends(&leader, 75, &["1 of 2", WORKER]).assert_lacks("trains");
}

fn the_leader_never_starts(job: Job) {
    let worker = job.set("--join-timeout=1s").watched(WORKER).start();
    assert_ends(&worker, 75, &[LEADER]).assert_lacks("trains");
}

/// One job's leader is late and another's worker, to share the minute.
fn a_node_starts_a_minute_late(job: Job) {
    let jobs = [(Job::new(job.launcher, "image-mpi"), WORKER, LEADER), (job, LEADER, WORKER)];
    let early = jobs.each_ref().map(|(job, early, _)| job.watched(early).start());
    std::thread::sleep(Duration::from_secs(60));
    for ((job, _, late), early) in jobs.iter().zip(early) {
        let waiting = early.wait_for_count("waiting for", 2);
        assert!(waiting.iter().all(|line| line.contains(late)), "{waiting:?}");
        for end in job.assert_succeeds(&[early, job.watched(late).start()]) {
            end.assert_stdout_has("left behind: []");
        }
    }
}

fn a_stop_arrives_while_waiting(job: Job) {
    let hosts = format!("{LEADER},{WORKER},absent");
    let start = |name| job.watched(name).env("TRAINIT_HOSTS", &hosts).start();
    let nodes = [LEADER, WORKER].map(start);
    nodes[1].wait_for("2 of 3 nodes");
    nodes[1].signal(Signal::SIGTERM);
    assert_both_end(&nodes, 143, &["SIGTERM", WORKER]);
    nodes[0].wait().assert_lacks("trains");
}

fn a_stop_arrives_while_fetching(job: Job) {
    let job = job.set("--data=/shared/data=http://store/data.bin");
    let program = repo("tests/containers/stalled_store.py");
    let store = job.rig.node("store").mount(program, "/store.py").entrypoint("python3");
    let _store = store.args(["/store.py"]).start();
    wait_until("the store listens", || job.rig.shared().join("store").exists());
    let nodes = [LEADER, WORKER].map(|name| job.watched(name).start());
    wait_until("a download has begun", || job.rig.shared().join("fetching").exists());
    nodes[1].wait_for("all nodes have joined");

    nodes[0].signal(Signal::SIGTERM);
    assert_both_end(&nodes, 143, &["SIGTERM", LEADER]);
    nodes[0].wait().assert_lacks("trains");
    assert!(!job.rig.shared().join("data/data.bin").exists(), "a part looks like the whole");
}

#[track_caller]
fn assert_saved_once(job: &Job, ranks: impl Iterator<Item = u32>) {
    for rank in ranks {
        let saved = std::fs::read_to_string(job.rig.shared().join(format!("checkpoint-{rank}")));
        assert_eq!(saved.unwrap_or_default(), "begun\nwhole\n", "rank {rank}'s checkpoint");
    }
}

fn a_stop_to_the_leader_lets_every_rank_save(job: Job) {
    let job = job.pass("--checkpoint=5");
    let nodes = job.train(Job::watched);
    nodes[0].signal(Signal::SIGTERM);
    // The ranks exit 0, yet a preempted job must not look complete.
    assert_both_end(&nodes, 143, &["SIGTERM", LEADER]);
    assert_saved_once(&job, 0..RANKS);
}

/// mpirun's habit is to kill every rank as soon as one has left.
fn a_stop_to_the_worker_lets_ranks_save_after_one_has_left(job: Job) {
    let job = job.pass("--checkpoint=5");
    let nodes = job.train(Job::watched);
    stop_with_rank_0_leaving_at_once(&job, &nodes);
    assert_both_end(&nodes, 143, &["SIGTERM", WORKER]);
}

/// Sends the worker SIGTERM, and checks that the other ranks each save once.
#[track_caller]
pub fn stop_with_rank_0_leaving_at_once(job: &Job, nodes: &[Node; 2]) {
    job.order(0, "signal.signal(signal.SIGTERM, signal.SIG_DFL); say('unprotected')");
    nodes[0].wait_for("unprotected");
    nodes[1].signal(Signal::SIGTERM);
    for node in nodes {
        node.wait().assert_code(143);
    }
    assert_saved_once(job, 1..RANKS);
}
