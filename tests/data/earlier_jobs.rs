//! What becomes of the files that earlier jobs staged, and of those that running jobs use.

use crate::kit::Scratch;
use crate::support::{Process, Signal, run};

const VERSIONS: &str =
    "mkdir -p v1/old v2 extra; echo 1 | tee v1/old/a v1/both; echo 2 | tee v2/b v2/both
    echo x >extra/x; tar -C v1 -czf v1.tgz .; tar -C v2 -czf v2.tgz .";

fn end(job: Process) {
    job.signal(Signal::SIGTERM);
    job.wait();
}

#[test]
fn a_source_that_is_not_named_any_more_goes_but_what_was_fetched_stays() {
    let s = Scratch::new();
    s.sh(VERSIONS);
    s.stage("v1.tgz, extra").assert_success();
    s.fetch("extra", "data").assert_stderr_has("up to date");
    s.sh("echo mine >data/mine");
    s.stage("absent.tgz").assert_code(65);
    assert_eq!(s.contents("data"), "both=1 mine=mine old/a=1 x=x");
    s.stage("v2.tgz").assert_success().assert_stderr_has("an earlier job staged from v1.tgz");
    assert_eq!(s.contents("data"), "b=2 both=2 mine=mine x=x");
    assert!(!s.path("data/old").exists());
    assert_eq!(s.set_aside("data"), "");
}

#[test]
fn a_file_that_two_sources_have_stays_while_either_does() {
    let s = Scratch::new();
    s.sh("mkdir a b; echo same | tee a/f b/f; touch -d 2001-01-01 a/f; touch a/a b/b");
    for (last, left) in [("a", "a= f=same"), ("b", "b= f=same")] {
        s.stage("a, b").assert_success();
        s.stage("a, b").assert_stderr_has("up to date");
        s.stage(last).assert_success().assert_stderr_has("0 files");
        assert_eq!(s.contents("data"), left);
    }
}

#[test]
fn what_a_running_job_uses_is_not_taken_away() {
    let s = Scratch::new();
    s.sh(VERSIONS);
    let first = s.running("v1");
    s.stage("v1").assert_success().assert_stderr_has("up to date");
    s.stage("v2").assert_code(2).assert_stderr_has("a running job uses the files from v1");
    run(s.fetching("v2", "data").arg("--overlay")).assert_code(2).assert_stderr_has("running job");

    // A source that is fetched again does no harm as long as its bytes are the same.
    s.sh("touch v1/both");
    s.stage("v1").assert_success().assert_stderr_has("1 file");
    for change in ["echo 3 >v1/both", "rm v1/both", "cp v2/b data/old/a; echo 1 >v1/both"] {
        s.sh(change);
        let before = s.contents("data");
        s.stage("v1").assert_code(2).assert_stderr_has("a running job uses `data/");
        assert_eq!(s.contents("data"), before);
    }
    end(first);
    s.stage("v2").assert_success();
    assert_eq!(s.contents("data"), "b=2 both=2");
}

#[test]
fn a_job_marks_all_its_sources_in_a_destination_through_one_descriptor() {
    let s = Scratch::new();
    s.sh("mkdir a b c; touch a/a b/b c/c");
    run(&mut s.job("a, b, c", "ls -l /proc/$PPID/fd >open")).assert_success();
    assert_eq!(s.text("open").matches("data.claims").count(), 1, "{}", s.text("open"));
}

#[test]
fn nodes_of_one_job_keep_each_others_sources() {
    let s = Scratch::new();
    s.sh("for name in part0 part1 table corpus; do mkdir $name; echo 1 >$name/$name; done");
    s.write("ranks.yaml", "data: ['part%{node_rank}']");
    for _ in 0..2 {
        run(s.trainit().args(["local", "-n2", "-f", "ranks.yaml", "--", "true"])).assert_success();
        assert_eq!(s.files("data"), "part0 part1");
    }

    let as_role = |role: &str| {
        let data = "{source: table, roles: [ps]}, {source: corpus, roles: [worker]}";
        let cluster = r#"{"ps": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}"#;
        let config =
            format!(r#"{{"cluster": {cluster}, "task": {{"type": "{role}", "index": 0}}}}"#);
        run(s.job(data, "true").env("TF_CONFIG", config).env("TRAINIT_GANG", "off"))
    };
    as_role("ps").assert_success();
    as_role("worker").assert_success();
    as_role("ps").assert_stderr_has("up to date");
    assert_eq!(s.files("data"), "corpus table");
}

#[test]
fn nested_destinations_hold_exactly_their_sources() {
    let s = Scratch::new();
    s.sh(VERSIONS);
    s.stage("data/inner=v1.tgz").assert_success();
    s.stage("data/inner=v1.tgz, extra").assert_stderr_has("fetched v1.tgz: 0 files");
    assert_eq!(s.contents("data"), "inner/both=1 inner/old/a=1 x=x");
    s.stage("data/inner=v2.tgz").assert_success();
    assert_eq!(s.contents("data"), "inner/b=2 inner/both=2 x=x");

    let inner = s.running("data/inner=v2.tgz");
    s.stage("extra").assert_code(2).assert_stderr_has("running job");
    end(inner);
    s.stage("extra").assert_success();
    assert_eq!(s.contents("data"), "x=x");
}

#[test]
fn an_inner_destination_of_a_running_job_is_not_set_aside() {
    let s = Scratch::new();
    s.sh("mkdir -p a b/inner; echo 1 >a/f; echo 2 >b/inner/f");
    let _inner = s.running("data/inner=a");
    s.stage("b").assert_code(2).assert_stderr_has("running job");
    assert_eq!(s.text("data/inner/f"), "1\n");
}

#[test]
fn a_destination_may_move_up_or_down_between_jobs() {
    let s = Scratch::new();
    s.sh(VERSIONS);
    for _ in 0..2 {
        s.stage("v1.tgz").assert_success();
        assert_eq!(s.contents("data"), "both=1 old/a=1");
        s.stage("data/old=extra").assert_success();
        assert_eq!(s.contents("data"), "both=1 old/x=x");
    }
    s.stage("deep/er/est=extra").assert_success();
    s.stage("deep=v2").assert_success();
    assert_eq!(s.contents("deep"), "b=2 both=2");

    // The current folder also holds what unrelated jobs need.
    s.stage(".=extra").assert_success();
    assert_eq!(s.contents("deep"), "b=2 both=2");
}

#[test]
fn a_staged_file_stays_while_it_is_the_source() {
    let s = Scratch::new();
    s.sh("mkdir a in; echo 1 >a/f; tar -cf in/x.tar a");
    for source in ["in", "data/x.tar", "data/x.tar"] {
        s.stage(source).assert_success();
    }
    assert_eq!(s.files("data"), "a/f x.tar");
}
