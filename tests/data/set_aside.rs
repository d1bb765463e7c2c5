//! Staged files that were changed, and the user's own that are in the way.

use crate::kit::Scratch;
use crate::support::run;

#[test]
fn changed_files_are_set_aside_each_time_and_touched_ones_are_not() {
    for source in ["store", "store.tgz"] {
        let s = Scratch::new();
        s.sh("mkdir store; cd store; echo 0900 | tee last.pt touched; echo 900 >state
              touch -d 2001-01-01 *; ln -s last.pt best; tar -czf ../store.tgz .");
        s.fetch(source, "out").assert_success();
        for step in [5000, 6000] {
            s.sh(&format!("cd out; echo {step} | tee last.pt state; touch touched"));
            s.fetch(source, "out")
                .assert_stderr_has("`out/last.pt` has changed since it was staged")
                .assert_stderr_has(".trainit-for-out.aside/");
            s.assert_same_files("store", "out");
        }
        assert_eq!(s.set_aside("out"), "last.pt=5000 last.pt=6000 state=5000 state=6000");
        s.fetch(source, "out").assert_stderr_has("up to date");
        s.sh("ln -sfn state out/best");
        s.fetch(source, "out").assert_stderr_has("`out/best` has changed");
        s.assert_same_files("store", "out");
    }
}

#[test]
fn a_changed_file_outlasts_its_source() {
    let s = Scratch::new();
    s.sh("mkdir a b; echo 1 | tee a/{dropped,updated,left,same} b/other; touch -d 2001-01-01 a/*");
    s.stage("a").assert_success();
    s.sh("echo 2 | tee data/{dropped,updated}; rm a/dropped; echo 3 >a/updated");
    s.stage("a").assert_success();
    assert_eq!(s.contents("data"), "left=1 same=1 updated=3");
    s.sh("echo 2 >data/left");
    s.stage("b").assert_success();
    assert_eq!(s.contents("data"), "other=1");
    assert_eq!(s.set_aside("data"), "dropped=2 left=2 updated=2");
}

#[test]
fn the_users_files_are_set_aside_only_if_they_differ() {
    for source in ["in", "in.tgz"] {
        let s = Scratch::new();
        s.sh("mkdir -p in/{folder,linked}/deep other data/{file,empty} elsewhere
              echo 1 | tee in/{differs,equal,file,empty,pipe,{folder,linked}/deep/x} data/equal other/o
              echo 2 | tee data/{differs,folder,file/x,mine}; ln -s ../elsewhere data/linked; mkfifo data/pipe
              cd in; tar -czf ../in.tgz $(find . -type f)");
        s.stage(source).assert_success().assert_stderr_has("`data/differs` is in the way");
        s.sh("diff -r -x mine in data; rmdir elsewhere");
        assert_eq!(s.set_aside("data"), "differs=2 file/x=2 folder=2");
        s.stage(source).assert_stderr_has("up to date");
        s.stage("other").assert_success();
        assert_eq!(s.contents("data"), "equal=1 mine=2 o=1");
    }
}

#[test]
fn a_path_that_an_archive_names_twice_is_not_taken_for_changed() {
    let s = Scratch::new();
    s.sh("echo old >f; tar -cf a.tar f; echo newer >f; touch -d 2500-01-01 late; tar -rf a.tar f late");
    s.stage("a.tar").assert_success();
    s.stage("a.tar").assert_stderr_has("up to date");
    s.sh("touch data/f");
    s.stage("a.tar").assert_success();
    s.stage("late").assert_success();
    assert_eq!((s.contents("data"), s.set_aside("data")), ("late=".into(), String::new()));
}

#[test]
fn steps_run_again_when_their_work_is_undone() {
    let s = Scratch::new();
    s.sh("mkdir a; echo raw | tee a/f a/bad");
    for (step, between, expected) in [
        ("echo cooked >data/f", "", "bad=raw f=cooked"),
        ("rm data/bad", "", "f=raw"),
        ("echo 1 >data/index", "rm -r data", "bad=raw f=raw index=1"),
    ] {
        s.write("job.yaml", format!("data: [a]\nsetup: ['{step}']"));
        for _ in 0..2 {
            run(s.trainit().args(["-f", "job.yaml", "--", "true"])).assert_success();
            assert_eq!(s.contents("data"), expected);
            s.sh(between);
        }
    }
}
