//! With no URL the folder is durable, and trainit only tracks which saves are whole.

use crate::site::Site;
use crate::{each, saves};

fn durable() -> Site {
    let mut site = Site::new();
    site.url = None;
    site
}

#[test]
fn whole_saves_stay_and_torn_ones_are_set_aside() {
    each([true, false], |is_restarted| {
        let site = durable();
        let mut job = site.start("a a", "--max-restarts 1");
        assert_eq!(job.resumes_from, "nothing");
        job.on_all("part 1");
        job.wait_until_whole("step-1");
        job.on_all("part 2; exec 5>>out/step-2/rank$RANK");
        if is_restarted {
            job.tell(1, "exit 1");
        } else {
            job.kill_all();
            job = site.spawn("a a", "");
        }
        assert_eq!(job.next_attempt(), "out/step-1");
        assert_eq!(site.dir("a"), "step-1/rank0=1 step-1/rank1=1");
        assert_eq!(site.set_aside("a", "torn"), ["step-2/rank0=2 step-2/rank1=2"]);
        job.end();
    });
}

#[test]
fn no_save_is_removed_and_one_that_the_user_removed_is_not_resumed_from() {
    let site = durable();
    let job = site.start("a", "");
    for step in 1..=5 {
        job.save(step);
        job.wait_until_whole(&format!("step-{step}"));
    }
    job.end();
    assert_eq!(site.dir("a"), saves(&[1, 2, 3, 4, 5], 1));
    site.sh("rm -r a/out/step-5");
    assert_eq!(site.start("a", "").resumes_from, "out/step-4");
}

#[test]
fn a_file_that_was_torn_in_place_is_not_resumed_from() {
    let site = durable();
    site.run("a", "", "put model.pt whole");
    let mut job = site.start("a", "--max-restarts 1");
    assert_eq!(job.resumes_from, "out/model.pt");
    job.tell(0, "exec 5>out/model.pt; echo wh >&5; kill -9 $$");
    assert_eq!(job.next_attempt(), "nothing");
    assert_eq!(site.set_aside("a", "torn"), ["model.pt=wh"]);
}

#[test]
fn nodes_with_folders_of_their_own_keep_their_files_and_are_told() {
    let site = durable();
    site.run("a b", "", "part 1")[0].assert_stderr_has("do not share their folder");
    assert_eq!(site.start("a b", "").resumes_from, "out/step-1");
    assert_eq!([site.dir("a"), site.dir("b")], ["step-1/rank0=1", "step-1/rank1=1"]);
}

#[test]
fn a_url_that_is_added_later_gets_the_saves() {
    let mut site = Site::new();
    let url = site.url.take();
    site.run("a", "", "part 1; mark 1");
    site.url = url;
    site.train("a", "", &[2]);
    assert_eq!(site.latest(), saves(&[1, 2], 1));
}
