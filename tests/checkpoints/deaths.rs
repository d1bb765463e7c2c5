//! A writer that dies is quiet too, and what it leaves is never taken for a save.

use crate::site::Site;
use crate::support::Signal;
use crate::{each, outlast_the_quiet, saves};

#[test]
fn a_torn_save_is_set_aside_before_the_restart_and_the_log_says_where() {
    let site = Site::new();
    let mut job = site.start("a b", "--max-restarts 1");
    job.commit(1);
    job.on_all("part 2");
    job.tell(1, "kill -9 $$");
    assert_eq!(job.next_attempt(), "out/step-1");
    for (rank, disk) in ["a", "b"].into_iter().enumerate() {
        assert_eq!(site.dir(disk), saves(&[1], 2));
        assert_eq!(site.set_aside(disk, "torn"), [format!("step-2/rank{rank}=2")]);
        let line = job.nodes[rank].wait_for("set aside");
        let place = line.rsplit_once(" in ").unwrap().1.trim_matches('`');
        assert!(site.path(disk).join(place).join("step-2").is_dir(), "{line}");
    }
    job.commit(2);
    job.end();
    assert_eq!(site.latest(), saves(&[1, 2], 2));
}

#[test]
fn quiet_does_not_count_while_the_other_ranks_outlive_a_dead_one() {
    each(["kill -9 $$", "exit 1"], |death| {
        let site = Site::new();
        let job = site.start("a b", "");
        job.on(1, "part 1; exec 5>>out/step-1/rank1");
        job.on(0, "trap '' TERM; part 1");
        job.tell(1, death);
        outlast_the_quiet();
        job.tell(0, "exit 0");
        job.nodes.iter().for_each(|node| assert_ne!(node.wait().code, 0));
        assert!(site.generations().is_empty());
        // The verdict outlives the job.
        assert_eq!(site.start("a b", "").resumes_from, "nothing");
        assert_eq!([site.dir("a"), site.dir("b")], ["", ""]);
    });
}

#[test]
fn a_save_that_a_power_cut_tore_is_not_seen_by_the_next_job() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.commit(1);
    job.on_all("part 2; exec 5>>out/step-2/rank$RANK");
    job.kill_all();
    let job = site.start("a b", "");
    assert_eq!(job.resumes_from, "out/step-1");
    assert_eq!([site.dir("a"), site.dir("b")], [saves(&[1], 2), saves(&[1], 2)]);
    job.nodes.iter().for_each(|node| drop(node.wait_for("set aside")));
}

#[test]
fn a_file_that_was_torn_in_place_gets_its_last_whole_bytes_back() {
    each([true, false], |is_restarted| {
        let site = Site::new();
        let mut job = site.start("a", "--max-restarts 1");
        job.on(0, "put model.pt whole");
        job.wait_until_safe("model.pt");
        job.on(0, "exec 5>out/model.pt; echo wh >&5");
        if is_restarted {
            job.tell(0, "kill -9 $$");
        } else {
            job.kill(0);
            job.bring_back(0, "a");
        }
        assert_eq!(job.next_attempt(), "out/model.pt");
        assert_eq!(site.dir("a"), "model.pt=whole");
        assert_eq!(site.set_aside("a", "torn"), ["model.pt=wh"]);
    });
}

#[test]
fn flat_files_of_two_steps_are_never_mixed() {
    each(["model_rank", "shard-", "state_"], |stem| {
        let site = Site::new();
        let mut job = site.start("a b", "--max-restarts 1");
        job.on_all(&format!("put {stem}$RANK.pt 1"));
        job.leader().wait_for("is safe at");
        job.on(0, &format!("put {stem}0.pt 2"));
        // Rank 1 is late with its file, and then dies.
        outlast_the_quiet();
        job.tell(1, "exit 1");
        assert_eq!(job.next_attempt(), "out");
        for tree in [site.dir("a"), site.dir("b"), site.latest()] {
            assert_eq!(tree, format!("{stem}0.pt=1 {stem}1.pt=1"));
        }
    });
}

#[test]
fn a_marker_proves_a_save_whole_though_its_writer_died_at_once() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.commit(1);
    job.on_all("part 2");
    job.tell(0, "mark 2; kill -9 $$");
    job.ends_with(137, "");
    assert_eq!(site.latest(), saves(&[1, 2], 2));
}

#[test]
fn a_marker_proves_a_save_whole_that_trainit_never_saw() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.commit(1);
    job.kill_all();
    // As if the ranks had written this in the moment before the power cut.
    site.sh(
        "mkdir a/out/step-2 b/out/step-2; echo 2 >a/out/step-2/rank0; echo 2 >b/out/step-2/rank1
         echo 2 >a/out/step-2/.metadata; mkdir a/out/step-3; echo 3 >a/out/step-3/rank0
         echo 3 >a/out/step-3/.metadata",
    );
    let job = site.start("a b", "");
    assert_eq!(job.resumes_from, "out/step-2", "step 3 lacks a rank");
    assert_eq!([site.dir("a"), site.dir("b")], [saves(&[1, 2], 2), saves(&[1, 2], 2)]);
    job.end();
    assert_eq!(site.latest(), saves(&[1, 2], 2));
}

#[test]
fn a_save_that_a_dying_script_rotated_away_comes_back() {
    let site = Site::new();
    let mut job = site.start("a", "--max-restarts 1");
    job.commit(1);
    job.tell(0, "rm -r out/step-1; part 2; exit 1");
    assert_eq!(job.next_attempt(), "out/step-1");
    assert_eq!(site.dir("a"), saves(&[1], 1));
}

#[test]
fn a_rank_that_has_finished_early_is_no_dead_writer() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.tell(1, "exit 0");
    job.on(0, "put model.pt 1");
    job.wait_until_safe("model.pt");
    job.end();
}

#[test]
fn logs_survive_a_crash_as_they_stand() {
    let site = Site::new();
    let mut job = site.start("a", "--max-restarts 1");
    job.on(0, "put train.log early");
    job.commit(1);
    job.tell(0, "echo late >>out/train.log; part 2; exit 1");
    job.next_attempt();
    assert_eq!(site.dir("a"), saves(&[1], 1) + r" train.log=early\nlate");
}

#[test]
fn what_the_survivors_handlers_save_after_a_failure_is_not_whole() {
    let site = Site::new();
    let mut job = site.start("a b", "--max-restarts 1");
    job.on(0, "trap 'part 1; exit 0' TERM");
    job.tell(1, "exit 1");
    assert_eq!(job.next_attempt(), "nothing");
    assert_eq!(site.set_aside("a", "torn"), ["step-1/rank0=1"]);
}

#[test]
fn a_node_that_does_not_answer_is_not_taken_to_be_quiet() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.signal_everything_on(1, Signal::SIGSTOP);
    job.on(0, "put step-1/model 1");
    outlast_the_quiet();
    assert_eq!(job.commits(), 0);
    job.signal_everything_on(1, Signal::SIGCONT);
    job.wait_until_safe("step-1");
}
