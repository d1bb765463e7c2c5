//! The gang restarts together, also when a killed container comes back.

use std::fs;

use crate::job::{Job, RANKS, WORKER, assert_fails};
use crate::support::Finished;

for_each_launcher![
    a_killed_worker_comes_back,
    a_killed_leader_comes_back,
    failures_use_up_the_restarts_without_a_second_fetch,
];

fn a_killed_worker_comes_back(job: Job) {
    comes_back(job, 1);
}

fn a_killed_leader_comes_back(job: Job) {
    comes_back(job, 0);
}

fn comes_back(job: Job, victim: usize) {
    let job = job.set("--max-restarts=1");
    let mut nodes = job.train(Job::node);
    nodes[victim].kill();
    nodes[victim].restart();
    job.wait_until_training(&nodes);
    assert_every_rank_ran_attempt(&job.assert_succeeds(&nodes), 1);
}

fn failures_use_up_the_restarts_without_a_second_fetch(job: Job) {
    let job = job.set("--max-restarts=1").set("--data=/data=/shared/source");
    let source = job.rig.write("source/samples", "first");
    let nodes = job.train(Job::node);
    fs::write(source, "changed since").unwrap();

    job.order(0, "die(3)");
    job.wait_until_training(&nodes);
    job.order(2, "say('samples: ' + open('/data/samples').read()); die(4)");
    let ends = nodes.each_ref().map(|node| assert_fails(node, 4, &["rank 2", WORKER]));
    assert_every_rank_ran_attempt(&ends, 1);
    assert!(ends.iter().any(|end| end.stdout.contains("samples: first")));
}

#[track_caller]
fn assert_every_rank_ran_attempt(ends: &[Finished], attempt: u32) {
    let output: String = ends.iter().map(|end| end.stdout.as_str()).collect();
    for rank in 0..RANKS {
        let line = format!("rank {rank} of {RANKS} trains, attempt {attempt}");
        assert_eq!(output.matches(&line).count(), 1, "{line:?} in:\n{output}");
    }
    assert!(!output.contains(&format!("attempt {}", attempt + 1)), "{output}");
}
