//! The save that a stop handler makes.

use crate::bucket::site_on;
use crate::site::Site;
use crate::support::{Minio, Signal};
use crate::{each, saves};

#[test]
fn a_handlers_save_is_stored_before_any_node_exits_however_the_handler_ends() {
    let endings = ["exit 0", "exit 143", "trap - TERM; kill -TERM $$"];
    each(endings.into_iter().flat_map(|it| [(it, 0), (it, 1)]), |(ending, stopped)| {
        let site = Site::new();
        let job = site.start("a b", "");
        // It has no marker, and one rank is slower than the other.
        job.on_all(&format!("trap 'sleep $RANK; part 1; {ending}' TERM"));
        job.nodes[stopped].signal(Signal::SIGTERM);
        job.nodes[stopped].wait();
        assert_eq!(site.generations(), [1], "after `{ending}`");
        job.ends_with(143, "stopped by SIGTERM");
        assert_eq!(site.latest(), "step-1/rank0=1 step-1/rank1=1");
    });
}

#[test]
fn a_lone_commands_handler_is_served_too() {
    each([Signal::SIGTERM, Signal::SIGINT], |signal| {
        let site = Site::new();
        let job = site.start("a", "");
        job.on(0, "trap 'put model.pt 1; exit 0' TERM INT");
        job.leader().signal(signal);
        job.leader().wait();
        assert_eq!(site.latest(), "model.pt=1");
    });
}

#[test]
fn a_save_that_a_stop_cuts_off_is_torn() {
    let handlers = [
        ("true", ""),
        ("[ $RANK = 1 ] || trap 'exit 0' TERM", ""),
        ("trap 'while :; do sleep 0.1; done' TERM", "--grace 1s"),
        ("trap 'exit 1' TERM", ""),
    ];
    each(handlers, |(handler, options)| {
        let site = Site::new();
        let job = site.start("a b", options);
        job.on_all("put step-1/rank$RANK 1");
        job.wait_until_safe("step-1");
        // Only the open file keeps it from being whole before the stop.
        job.on_all(&format!("{handler}; part 2; exec 5>>out/step-2/rank$RANK"));
        job.leader().signal(Signal::SIGTERM);
        job.ends_with(143, "");
        assert_eq!(site.latest(), "step-1/rank0=1 step-1/rank1=1", "with `{handler}`");
        assert_eq!(site.start("a b", "").resumes_from, "out/step-1", "with `{handler}`");
    });
}

#[test]
fn a_whole_save_is_stored_at_a_stop_that_nobody_handles() {
    let site = Site::new();
    let job = site.start("a b", "");
    job.save(1);
    job.nodes[1].signal(Signal::SIGTERM);
    job.ends_with(143, "");
    assert_eq!(site.latest(), saves(&[1], 2));
}

#[test]
fn a_handler_that_leaves_out_a_known_writers_marker_has_not_saved() {
    let site = Site::new();
    let job = site.start("a", "");
    job.commit(1);
    job.on(0, "trap 'put step-2/__0_0.distcp 2; exit 0' TERM");
    job.leader().signal(Signal::SIGTERM);
    job.leader().wait().assert_stderr_has("the last save is not whole");
    assert_eq!(site.latest(), saves(&[1], 1));
    assert_eq!(site.start("a", "").resumes_from, "out/step-1");
}

#[test]
fn a_stop_during_a_restore_ends_it_and_the_next_job_finishes_it() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    site.run("a", "", "fill step-1/model 1024 m; fill step-1/optimizer 1024 o");
    relay.downloads.hold(b'o');
    let job = site.spawn("b c", "");
    relay.downloads.wait_until_held();
    job.leader().signal(Signal::SIGTERM);
    job.leader().wait().assert_code(143).assert_lacks("up, resuming");
    drop(job);
    relay.downloads.release();
    site.run("b c", "", "");
    assert_eq!([site.dir("b"), site.dir("c"), site.latest()], [0; 3].map(|_| site.dir("a")));
}
