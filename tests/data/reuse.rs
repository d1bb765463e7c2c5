//! Reruns: what is reused, what is replaced, and what an interruption leaves.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::kit::{Scratch, random_tree};
use crate::servers::{Harm, Relay, Web};
use crate::support::{Process, Random, Signal, need, run};

#[test]
fn only_what_changed_is_fetched_and_the_users_files_stay() {
    let s = Scratch::new();
    s.sh("mkdir -p in/gone t/old; echo 1 | tee in/{same,edited,kind,gone/x} t/{old/a,b}; tar -C t -czf in/t.tgz .");
    s.fetch("in", "out").assert_success();
    s.fetch("./in/", "out").assert_stderr_has("up to date");
    s.sh("echo mine | tee out/mine out/old/mine; rm -r in/gone in/kind t/old; mkdir in/kind; echo 2 >in/kind/x
        touch -r in/edited stamp; echo 2 >in/edited; touch -r stamp in/edited; tar -C t -czf in/t.tgz .");
    s.fetch("in", "out").assert_stderr_has("3 files").assert_stderr_has("1 reused");
    assert_eq!(s.files("out"), "b edited kind/x mine old/mine same");
    assert_eq!(s.text("out/edited"), "2\n");
    assert!(!s.path("out/gone").exists());

    s.sh("rm out/b; : >out/same");
    s.fetch("in", "out").assert_stderr_has("2 files");
    assert_eq!(s.sh("cat out/b out/same; find out -type d -name '.trainit*'"), "1\n1");
}

#[test]
fn of_two_archives_in_an_overlay_the_later_wins_through_every_change() {
    let s = Scratch::new();
    let mut random = Random(4);
    let mut present = [None; 4];
    s.write("in/plain", "x");
    for step in 0..30 {
        let which = random.below(4);
        present[which] = Some(step).filter(|_| random.below(3) > 0);
        s.sh(&match present[which] {
            Some(_) => format!("printf %03d {step} >README; touch own{which}; tar -czf in/{which}.tgz README own{which}"),
            None => format!("rm -f in/{which}.tgz"),
        });
        run(s.fetching("in", "out").arg("--overlay")).assert_success().assert_lacks("aside");
        let winner = present.iter().flatten().next_back().map(|step| format!("{step:03}"));
        assert_eq!(std::fs::read_to_string(s.path("out/README")).ok(), winner, "step {step}");
        assert_eq!(s.files("out").matches("own").count(), present.iter().flatten().count());
        run(s.fetching("in", "out").arg("--overlay")).assert_stderr_has("up to date");
    }
}

#[test]
fn an_unflushed_record_is_trusted_only_in_its_boot() {
    let s = Scratch::new();
    s.write("in/x", "1");
    let reboot = || {
        s.sh(
            r#"sed -i "s/$(cat /proc/sys/kernel/random/boot_id)/earlier/" .trainit-for-out.record"#,
        )
    };
    s.fetch("in", "out").assert_success();
    reboot();
    run(s.trainit().args(["fetch", "in", "out"])).assert_stderr_has("fetched in: 1 file");
    reboot();
    s.fetch("in", "out").assert_stderr_has("up to date");

    s.sh(r#"sed -i 's/"version": 2/"version": 3/' .trainit-for-out.record"#);
    s.fetch("in", "out").assert_code(2).assert_stderr_has("newer trainit");
    s.sh("truncate -s 30 .trainit-for-out.{record,manifest}");
    s.fetch("in", "out").assert_stderr_has("fetched in: 1 file");
}

/// The kills fall anywhere in a run, the publishing included, while the source moves between two
/// versions that share only some names.
#[test]
fn after_kill_9_at_any_moment_a_rerun_gives_the_exact_tree() {
    let s = Scratch::new();
    for version in 0..2 {
        random_tree(version, &s.path(&format!("v{version}/tree")));
        s.sh(&format!(
            "mkdir in{version}; cd v{version}; seq {version} 150 | split -l1 - part-{version}; seq {version} 99 | split -l1 - both-
             cp -p part-* both-* ../in{version}; tar -Sczf ../in{version}/tree.tgz tree"
        ));
    }
    s.sh("ln -s in0 in");
    let start = Instant::now();
    s.fetch("in", "out").assert_success();
    let (mut span, mut random, mut killed) = (start.elapsed(), Random(7), 0);
    for round in 0..200 {
        s.sh(&format!("ln -sfn in{} in", (round + 1) % 2));
        let doomed = Process::spawn(&mut s.fetching("in", "out"));
        std::thread::sleep(span.mul_f64(random.below(1000) as f64 / 1000.0));
        let _ = nix::sys::signal::kill(doomed.pid(), Signal::SIGKILL);
        match doomed.wait().code {
            137 => (killed, span) = (killed + 1, span.mul_f64(1.1)),
            _ => span = span.mul_f64(0.7),
        }
        let version = (round + 1 + random.below(4) / 3) % 2;
        s.sh(&format!("ln -sfn in{version} in"));
        s.fetch("in", "out").assert_success();
        s.assert_same_files(&format!("v{version}"), "out");
        assert_only_bookkeeping_is_left(&s);
        if killed == 10 {
            return;
        }
    }
    panic!("only {killed} runs were killed");
}

/// Publishing is too brief for a timed kill to meet each of its steps. Without `-f`, strace counts
/// the calls of the main thread alone, which is the one that publishes.
#[test]
fn after_kill_9_at_each_step_of_publishing_a_rerun_gives_either_version_exactly() {
    let (s, strace) = (Scratch::new(), need("strace"));
    s.sh("for v in 0 1; do
            mkdir -p in$v v$v/shared/own$v; echo $v | tee v$v/shared/{both,own$v/x}
            tar -C v$v -czf in$v/t.tgz .; echo $v | tee {in,v}$v/{both,only$v}
          done");
    let fetch = |version: usize| {
        s.sh(&format!("ln -sfn in{version} in"));
        s.fetch("in", "out").assert_success();
        s.assert_same_files(&format!("v{version}"), "out");
        assert_only_bookkeeping_is_left(&s);
    };
    let is_killed_at = |call: &str, count: usize| {
        s.sh("ln -sfn in1 in");
        let traced = s.fetching("in", "out");
        let mut command = Command::new(strace.join("bin/strace"));
        command.args(["-o/dev/null", &format!("--inject={call}:signal=KILL:when={count}")]);
        command.arg(traced.get_program()).args(traced.get_args()).current_dir(s.path(""));
        let finished = run(command.env_clear());
        assert!([0, 137].contains(&finished.code), "{finished}");
        finished.code == 137
    };
    for call in ["renameat", "unlinkat", "mkdirat", "utimensat"] {
        for next_version in 0..2 {
            let killed = (1..).take_while(|&count| {
                fetch(0);
                let killed = is_killed_at(call, count);
                eprintln!("{call} number {count}, then version {next_version}");
                fetch(next_version);
                killed
            });
            assert!(killed.count() > 0, "the main thread made no {call} call");
        }
    }
}

#[track_caller]
fn assert_only_bookkeeping_is_left(s: &Scratch) {
    let names = s.sh("find . -name '.trainit*' | sort | xargs").replace("./.trainit-for-out.", "");
    assert_eq!(names, "lock manifest record");
}

fn held_download(s: &Scratch) -> (Relay, String) {
    s.write("t/big", Random(2).bytes(2 << 20));
    s.sh("tar -C t -czf a.tgz big");
    let relay = Relay::to(Web::serving(s.read("a.tgz")).port, |_| Harm::None);
    relay.hold_after(900_000);
    let url = format!("{}/a.tgz", relay.url);
    (relay, url)
}

#[test]
fn processes_that_share_a_volume_fetch_once() {
    let s = Scratch::new();
    let (relay, url) = held_download(&s);
    let first = Process::spawn(&mut s.fetching(&url, "out"));
    relay.wait_until_held();
    let others = [(); 3].map(|()| Process::spawn(&mut s.fetching(&url, "out")));
    first.signal(Signal::SIGSTOP);
    relay.release();
    others.iter().for_each(|other| drop(other.wait_for("waiting for another process")));
    run(s.fetching(&url, "out").arg("--retry-timeout=0s"))
        .assert_code(75)
        .assert_stderr_has("frozen");
    first.signal(Signal::SIGCONT);
    first.wait().assert_success();
    for other in &others {
        other.wait().assert_success().assert_stderr_has("up to date");
    }
    s.assert_same_files("t", "out");
    assert!(relay.passed() < 3 << 20);
}

#[test]
fn a_stop_ends_it_promptly_with_nothing_staged() {
    for (signal, as_job) in
        [(Signal::SIGTERM, false), (Signal::SIGINT, false), (Signal::SIGTERM, true)]
    {
        let s = Scratch::new();
        let (relay, url) = held_download(&s);
        let mut job = s.trainit();
        job.args(["--data", &url, "--", "touch", "started"]);
        let mut command = if as_job { job } else { s.fetching(&url, "data") };
        // No deadline of its own could end it this soon.
        let stopped = Process::spawn(command.env("TRAINIT_IDLE_TIMEOUT", "1h"))
            .deadline(Duration::from_secs(20));
        relay.wait_until_held();
        stopped.signal(signal);
        stopped.wait().assert_code(128 + signal as i32);
        s.assert_nothing_staged("data");
        assert!(!s.path("started").exists());
        relay.release();
        s.fetch(&url, "data").assert_success();
        s.assert_same_files("t", "data");
    }
}

#[test]
fn progress_is_a_line_in_a_log_and_a_bar_on_a_terminal() {
    let s = Scratch::new();
    let (relay, url) = held_download(&s);
    let line = Process::spawn(&mut s.fetching(&url, "out")).wait_for("fetching");
    assert!(line.contains("of 2.0 MiB") && line.contains("/s") && line.ends_with("left"), "{line}");

    relay.hold_after(900_000);
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut fetch =
        s.fetching(&url, "bar").env("TERM", "xterm").stderr(terminal.slave).spawn().unwrap();
    let mut screen = std::io::BufReader::new(std::fs::File::from(terminal.master));
    let mut drawn = Vec::new();
    std::io::BufRead::read_until(&mut screen, b']', &mut drawn).unwrap();
    relay.release();
    assert!(fetch.wait().unwrap().success());
    assert!(String::from_utf8_lossy(&drawn).contains("a.tgz ["), "{drawn:?}");
}
