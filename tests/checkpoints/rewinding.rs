//! `--resume none` and `--resume N`.

use crate::site::Site;
use crate::{each, saves};

const CASES: [(&str, &str, &[u32]); 2] = [("none", "nothing", &[]), ("1", "out/step-1", &[1])];

#[test]
fn the_first_attempt_gets_what_was_asked_for_and_no_generation_is_deleted() {
    each(CASES.into_iter().flat_map(|it| [(it, "a b"), (it, "c d")]), |(case, disks)| {
        let ((resume, path, steps), site) = (case, Site::new());
        site.train("a b", "", &[1, 2, 3]);
        let job = site.start(disks, &format!("--resume {resume}"));
        assert_eq!(job.resumes_from, path);
        // A script that takes the highest step in its folder must not find a later one.
        disks.split(' ').for_each(|disk| assert_eq!(site.dir(disk), saves(steps, 2)));
        job.end();
        assert_eq!(site.generations(), [1, 2, 3]);
        assert_eq!(site.start(disks, "").resumes_from, "out/step-3");
    });
}

#[test]
fn later_attempts_and_jobs_go_on_from_the_new_saves_and_the_old_ones_keep_their_bytes() {
    each(CASES, |(resume, path, steps)| {
        let site = Site::new();
        site.train("a b", "", &[1, 2, 3]);
        let options = format!("--resume {resume} --max-restarts 2 --keep-checkpoints all");
        let mut job = site.start("a b", &options);
        job.tell(1, "exit 1");
        assert_eq!(job.next_attempt(), path);
        job.on_all("put step-2/rank$RANK new");
        job.on(0, "put step-2/.metadata new");
        assert!(job.wait_until_safe("step-2") > 3);
        job.tell(1, "exit 1");
        assert_eq!(job.next_attempt(), "out/step-2");
        job.end();
        let new = format!("{} {}", saves(steps, 2), saves(&[2], 2).replace("=2", "=new"));
        assert_eq!(site.start("c", "").resumes_from, "out/step-2");
        assert_eq!(site.dir("c"), new.trim_start());
        assert_eq!(site.generation(3), saves(&[1, 2, 3], 2));
    });
}

#[test]
fn a_generation_that_is_not_there_is_an_error_that_lists_those_that_are() {
    let site = Site::new();
    site.spawn("a", "--resume 1").is_refused(65, "has no generation 1");
    site.train("a", "--keep-checkpoints 2", &[1, 2, 3]);
    let ended = site.spawn("a b", "--resume 1").is_refused(65, "has no generation 1");
    let hint = ended[0].stderr.split_once("can take").unwrap().1.lines().next().unwrap();
    assert!(hint.contains('2') && hint.contains('3'), "{hint}");
    assert_eq!(site.dir("a"), saves(&[1, 2, 3], 1));
}

#[test]
fn with_no_url_starting_anew_deletes_no_save() {
    let mut site = Site::new();
    site.url = None;
    site.run("a", "", "part 1; mark 1");
    assert_eq!(site.start("a", "--resume none").resumes_from, "nothing");
    assert_eq!(site.sh("find a -name rank0 | xargs cat"), "1");
}

#[test]
fn a_whole_save_that_only_the_disk_has_is_not_lost_to_a_rewind() {
    let mut site = Site::new();
    site.train("a", "", &[1]);
    let url = site.url.take();
    site.run("a", "", "part 2; mark 2");
    site.url = url;
    site.run("a", "--resume 1", "")[0].assert_stderr_has("set aside");
    assert_eq!(site.dir("a"), saves(&[1], 1));
    assert!(site.set_aside("a", "kept").concat().contains(&saves(&[2], 1)));
}
