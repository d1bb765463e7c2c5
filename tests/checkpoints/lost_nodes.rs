//! Nodes that are killed, and come back on their own disks or on new ones.

use crate::bucket::site_on;
use crate::site::Site;
use crate::support::Minio;
use crate::{each, saves};

#[test]
fn a_node_that_comes_back_gets_the_last_whole_save_and_the_job_goes_on() {
    each([(0, "a"), (0, "new"), (1, "b"), (1, "new")], |(lost, disk)| {
        let site = Site::new();
        let mut job = site.start("a b", "--max-restarts 1");
        job.commit(1);
        job.on_all("part 2; exec 5>>out/step-2/rank$RANK");
        job.kill(lost);
        job.bring_back(lost, disk);
        assert_eq!(job.next_attempt(), "out/step-1");
        for disk in [disk, ["b", "a"][lost]] {
            assert_eq!(site.dir(disk), saves(&[1], 2));
        }
        job.commit(2);
        job.end();
        assert_eq!(site.latest(), saves(&[1, 2], 2));
    });
}

#[test]
fn a_leader_that_comes_back_does_not_rewind_again() {
    let cases = [("none", "nothing"), ("1", "out/step-1")];
    each(cases.into_iter().flat_map(|it| [(it, "c"), (it, "new")]), |((resume, first), disk)| {
        let site = Site::new();
        site.train("a b", "", &[1, 2]);
        let mut job = site.start("c d", &format!("--max-restarts 2 --resume {resume}"));
        assert_eq!(job.resumes_from, first);
        // Before the job's first save, a restart must not fall to the store's latest either.
        job.kill(0);
        job.bring_back(0, disk);
        assert_eq!(job.next_attempt(), first, "--resume {resume} on {disk}");
        job.commit(5);
        job.kill(0);
        job.bring_back(0, if disk == "new" { "newer" } else { disk });
        assert_eq!(job.next_attempt(), "out/step-5", "--resume {resume} on {disk}");
        job.end();
    });
}

#[test]
fn the_last_whole_save_goes_up_while_the_job_waits_for_a_lost_node() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let mut job = site.start("a b", "--max-restarts 1 --log-level debug");
    relay.uploads.hold(b'x');
    job.on(0, "fill model.pt 1024");
    relay.uploads.wait_until_held();
    job.kill(1);
    job.leader().wait_for("restart 1 of 1");
    relay.uploads.release();
    job.wait_until_safe("model.pt");
    assert_eq!(site.latest(), "model.pt=x*1024K");
    job.bring_back(1, "new");
    assert_eq!(job.next_attempt(), "out/model.pt");
    job.end();
}

#[test]
fn a_whole_save_that_never_reached_the_store_is_used_only_if_every_part_is_left() {
    let minio = Minio::start();
    let cases = [("a b", &[1, 2][..]), ("b a", &[1, 2]), ("a new", &[1]), ("new b", &[1])];
    each(cases, |(disks, steps)| {
        let (site, relay) = site_on(&minio);
        let job = site.start("a b", "--log-level debug");
        job.commit(1);
        relay.set_down(true);
        job.save(2);
        job.wait_until_whole("step-2");
        job.kill_all();
        relay.set_down(false);
        let job = site.start(disks, "");
        assert_eq!(job.resumes_from, format!("out/step-{}", steps.len()), "on {disks}");
        disks.split(' ').for_each(|disk| assert_eq!(site.dir(disk), saves(steps, 2)));
        job.end();
        assert_eq!(site.latest(), saves(steps, 2));
    });
}

#[test]
fn a_whole_local_save_needs_no_marker_to_be_kept() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    site.run("a", "", "put model.pt 1");
    let job = site.start("a", "--log-level debug");
    relay.set_down(true);
    job.on(0, "put model.pt 2");
    job.leader().wait_for("cannot upload");
    job.kill_all();
    relay.set_down(false);
    site.run("a", "", "");
    assert_eq!([site.dir("a"), site.latest()], ["model.pt=2", "model.pt=2"]);
}

#[test]
fn an_old_disk_yields_to_a_store_that_has_moved_on() {
    let site = Site::new();
    site.run("a", "", "put model.pt 1; put step-1/w 1");
    site.run("b", "", "put model.pt 2; put step-2/w 2; rm -r out/step-1");
    site.run("a", "", "");
    for tree in [site.dir("a"), site.latest()] {
        assert_eq!(tree, "model.pt=2 step-2/w=2");
    }
}

#[test]
fn a_job_that_loses_a_node_during_its_last_upload_does_not_exit_0() {
    let minio = Minio::start();
    each([0, 1], |lost| {
        let (site, relay) = site_on(&minio);
        let job = site.start("a b", "");
        job.commit(1);
        relay.uploads.hold(b'x');
        job.tell(1 - lost, "part 2; exit 0");
        job.tell(lost, "fill step-2/rank$RANK 8192; mark 2; exit 0");
        relay.uploads.wait_until_held();
        job.kill(lost);
        job.nodes[1 - lost].wait().assert_code(75);
        assert_eq!(site.latest(), saves(&[1], 2));
    });
}
