//! Where the bookkeeping lies, and when it is believed.

use std::process::Command;

use crate::kit::Scratch;
use crate::servers::{Harm, Relay, Web};
use crate::support::{Process, Random, binary, cannot_run, run};

const SOURCES: &str = "mkdir a b data; echo 1 >a/f; echo 2 >b/f";

/// Runs trainit with `data` mounted at `mounted`.
fn through_a_mount(s: &Scratch, options: &str, args: &[&str]) -> Command {
    let trial = Command::new("unshare").args(["-rm", "true"]).output();
    if !trial.is_ok_and(|trial| trial.status.success()) {
        cannot_run("mount namespaces are needed, and `unshare -rm true` fails");
    }
    let script = format!(r#"mkdir -p mounted; mount -o {options} data mounted; exec "$@""#);
    let mut command = Command::new("unshare");
    command.env_clear().env("PATH", "/usr/bin:/bin").current_dir(s.path(""));
    command.args(["-rm", "sh", "-ec", &script, "sh"]).arg(binary()).args(args);
    command
}

#[test]
fn a_destination_holds_only_data() {
    let s = Scratch::new();
    s.sh("mkdir a; echo 1 >a/f; mkdir code");
    s.write("job.yaml", "workdir: code\ndata: [.=a, inner=a]\nsetup: ['echo ran >>../runs']");
    let job = || run(s.trainit().args(["-f", "job.yaml", "--", "true"]));
    for _ in 0..2 {
        job().assert_success();
        assert_eq!(s.contents("code"), "f=1 inner/f=1");
    }
    assert_eq!(s.text("runs"), "ran\n");
    s.sh("rm -r code/*");
    job().assert_success();
    assert_eq!(s.text("runs"), "ran\nran\n");
}

#[test]
fn records_do_not_outlive_their_folder() {
    for replace in ["rm -r data; mkdir data", "mv data moved; mkdir data"] {
        let s = Scratch::new();
        s.sh(SOURCES);
        s.stage("a").assert_success();
        s.sh(&format!("sleep .02; {replace}; echo 9 >data/f; touch -r a/f data/f"));
        s.stage("a").assert_success();
        assert_eq!((s.contents("data"), s.set_aside("data")), ("f=1".into(), "f=9".into()));
    }
    let s = Scratch::new();
    s.sh("mkdir in; seq 2 | split -l1 - in/");
    for (shard, file) in [("0/2", "aa"), ("1/2", "ab")] {
        run(s.fetching("in", "out").args(["--shard", shard])).assert_success();
        assert_eq!(s.files("out"), file);
        s.sh("rm out/*");
    }
}

#[test]
fn records_go_with_a_copy_of_the_parent_and_are_found_through_a_link() {
    let s = Scratch::new();
    s.sh(SOURCES);
    s.stage("one/data=a").assert_success();
    s.sh("cp -a one two; ln -s two/data link");
    s.stage("link=a").assert_stderr_has("up to date");
    s.stage("two/data=b").assert_success().assert_lacks("aside");
    assert_eq!((s.contents("one/data"), s.contents("two/data")), ("f=1".into(), "f=2".into()));
}

#[test]
fn a_mount_point_keeps_them_inside_and_others_follow() {
    let s = Scratch::new();
    s.sh("mkdir a b c data; echo 1 >a/a; echo 2 >b/b; echo 3 >c/c");
    s.stage("a").assert_success();
    let fetch = ["fetch", "b", "mounted"];
    let mut mounted = through_a_mount(&s, "bind", &fetch);
    run(&mut mounted).assert_success();
    assert!(s.path("data/.trainit-record").exists());
    s.stage("c").assert_success();
    assert_eq!(s.files("data"), "b c");
    assert_eq!(s.sh("find . -name '.trainit-for-*'"), "");
    let mut read_only = through_a_mount(&s, "bind,ro", &fetch);
    run(&mut read_only).assert_success().assert_stderr_has("up to date");
}

#[test]
fn a_running_job_is_seen_through_another_mount() {
    let s = Scratch::new();
    s.sh(SOURCES);
    let _job = s.running("a");
    for (source, code) in [("b", 2), ("a", 0)] {
        let args = ["--data", &format!("mounted={source}"), "--", "true"];
        let mut mounted = through_a_mount(&s, "bind", &args);
        run(&mut mounted).assert_code(code);
    }
    s.stage("b").assert_code(2).assert_stderr_has("running job");
    assert_eq!(s.text("data/f"), "1\n");
}

#[test]
fn processes_take_turns_across_mounts() {
    let s = Scratch::new();
    s.write("t/big", Random(2).bytes(2 << 20));
    s.sh("tar -C t -czf a.tgz big");
    let web = Web::serving(s.read("a.tgz"));
    let relay = Relay::to(web.port, |_| Harm::None);
    relay.hold_after(900_000);
    let [url, direct] = [&relay.url, &web.url].map(|server| format!("{server}/a.tgz"));
    let mut mounted = through_a_mount(&s, "bind", &["fetch", &direct, "mounted"]);
    let first = Process::spawn(&mut s.fetching(&url, "data"));
    relay.wait_until_held();
    let second = Process::spawn(&mut mounted);
    second.wait_for("waiting for another process");
    relay.release();
    first.wait().assert_success();
    second.wait().assert_success().assert_lacks("aside");
    s.assert_same_files("t", "data");
}
