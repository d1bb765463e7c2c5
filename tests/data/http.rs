//! Links, over connections and servers that misbehave.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::kit::{Scratch, sha256};
use crate::servers::{Answer, Harm, Relay, Web, troubled};
use crate::support::{Process, Random, free_port, run, wait_until};

fn archive(s: &Scratch, seed: u64) -> Vec<u8> {
    s.write("t/big", Random(seed).bytes(2_500_000));
    s.sh("tar -C t -czf a.tgz big");
    s.read("a.tgz")
}

#[test]
fn a_signed_link_is_followed_recognised_reused_and_never_shown() {
    let s = Scratch::new();
    let content = archive(&s, 1);
    let web = Web::start(move |asked| match asked.target.split('?').next().unwrap() {
        _ if asked.method != "GET" => Answer::new(403, ""),
        "/link" => Answer::new(302, "").with("Location", "/real?sig=hidden"),
        "/real" => Answer::file(asked, &content, "1")
            .with("Content-Type", "text/html")
            .with("Content-Encoding", "gzip"),
        "/expired" => Answer::new(403, ""),
        _ => Answer::new(404, ""),
    });
    let link = |path: &str| format!("http://me:hidden@127.0.0.1:{}/{path}", web.port);
    s.fetch(&link("link?X-Amz-Signature=hidden1"), "out").assert_success().assert_lacks("hidden");
    s.fetch(&link("link?X-Amz-Signature=hidden2"), "out").assert_stderr_has("up to date");
    s.assert_same_files("t", "out");
    assert_eq!(web.asked()[0].header("authorization"), "Basic bWU6aGlkZGVu");
    assert!(!s.sh("cat .trainit-for-out.*").contains("hidden"));
    s.fetch(&link("expired?sig=hidden"), "out")
        .assert_code(2)
        .assert_stderr_has("403")
        .assert_lacks("hidden");
    s.fetch(&link("absent?sig=hidden"), "out").assert_code(65).assert_lacks("hidden");
}

#[test]
fn cut_stalled_and_throttled_connections_resume_in_place() {
    let s = Scratch::new();
    let content = archive(&s, 2);
    let (size, digest) = (content.len() as u64, sha256(&content));
    let relay = Relay::to(Web::serving(content).port, troubled);
    // Every failure follows some progress, so a short allowance for retries is enough.
    let mut fetch = s.fetching(&format!("{}/a.tgz", relay.url), "out");
    run(fetch.args(["--idle-timeout=1s", "--retry-timeout=10s", "--sha256", &digest]))
        .assert_success()
        .assert_stderr_has("retrying");
    s.assert_same_files("t", "out");
    assert!(
        relay.harmed() >= 3 && relay.passed() < size * 3 / 2,
        "{} {}",
        relay.harmed(),
        relay.passed()
    );
}

#[test]
fn a_large_plain_file_comes_in_parallel_ranges() {
    let s = Scratch::new();
    let content = Random(3).bytes(1_000_003).repeat(36);
    let web = Web::serving(content.clone());
    let relay =
        Relay::to(
            web.port,
            |number| if number < 6 { Harm::CutAfter(3_000_000) } else { Harm::None },
        );
    s.fetch(&format!("{}/my%20weights.bin", relay.url), "out").assert_success();
    assert!(s.read("out/my weights.bin") == content);
    assert!(web.asked().iter().any(|asked| asked.header("range").starts_with("bytes=33554432-")));
}

#[test]
fn a_server_without_ranges_or_tags_is_read_again_and_compared() {
    let s = Scratch::new();
    let (old, new) = (archive(&s, 4), archive(&s, 5));
    let count = AtomicUsize::new(0);
    let web = Web::start(move |_| {
        Answer::new(200, if count.fetch_add(1, SeqCst) < 2 { &old[..] } else { &new })
    });
    let relay = Relay::to(web.port, |number| Harm::CutAfter(700_000 * (number as u64 + 1)));
    s.fetch(&format!("{}/a.tgz", relay.url), "out")
        .assert_success()
        .assert_stderr_has("changed while it was read");
    s.assert_same_files("t", "out");
}

#[test]
fn a_file_that_changes_under_the_transfer_is_never_mixed() {
    let s = Scratch::new();
    let versions = [b'a', b'b'].map(|byte| vec![byte; 3 << 20]);
    let count = AtomicUsize::new(0);
    let web = Web::start(move |asked| {
        let count = count.fetch_add(1, SeqCst);
        let version = if asked.target == "/restless" { count } else { usize::from(count >= 2) };
        Answer::file(asked, &versions[version % 2], &version.to_string())
    });
    s.fetch(&format!("{}/once", web.url), "out").assert_success().assert_stderr_has("changed");
    assert!(s.read("out/once") == vec![b'b'; 3 << 20]);
    s.fetch(&format!("{}/restless", web.url), "never")
        .assert_code(75)
        .assert_stderr_has("kept changing");
    s.assert_nothing_staged("never");
}

#[test]
fn a_late_or_busy_server_is_waited_for_but_not_for_ever() {
    let s = Scratch::new();
    let port = free_port();
    let url = format!("http://127.0.0.1:{port}/file");
    run(s.fetching(&url, "out").arg("--retry-timeout=200ms"))
        .assert_code(75)
        .assert_stderr_has("refused");

    let waiting = Process::spawn(&mut s.fetching(&url, "out"));
    waiting.wait_for("retrying");
    let count = AtomicUsize::new(0);
    let web = Web::at(port, move |asked| match count.fetch_add(1, SeqCst) {
        0 => Answer::new(503, ""),
        2 => Answer::new(429, ""),
        _ => Answer::file(asked, &[7; 5000], "1"),
    });
    waiting.wait().assert_success();
    assert_eq!(s.read("out/file"), [7; 5000]);

    let short = Relay::to(web.port, |number| {
        Harm::CutAfter([5000, 1000].get(number).copied().unwrap_or(10))
    });
    run(s.fetching(&format!("{}/file", short.url), "short").arg("--retry-timeout=300ms"))
        .assert_code(75);
    s.assert_nothing_staged("short");
}

#[test]
fn empty_files_zips_and_servers_that_ignore_a_range() {
    let s = Scratch::new();
    s.fetch(&format!("{}/empty", Web::serving(Vec::new()).url), "empty").assert_success();
    assert_eq!(s.read("empty/empty"), b"");
    archive(&s, 6);
    let zip = (s.sh("cd t; zip -q ../a.zip big"), s.read("a.zip")).1;
    let web = Web::start(move |asked| match asked.header("range") {
        "bytes=0-0" => Answer::file(asked, &zip, "1"),
        _ => Answer::new(200, &zip[..]).with("ETag", "\"1\""),
    });
    s.fetch(&format!("{}/a.zip?download=1", web.url), "out").assert_success();
    s.assert_same_files("t", "out");
}

#[test]
fn the_proxy_variables_and_their_exceptions_are_obeyed() {
    let s = Scratch::new();
    let (origin, proxy) = (Web::serving(b"direct".into()), Web::serving(b"proxied".into()));
    let url = format!("{}/file", origin.url);
    run(s.fetching(&url, "a").env("http_proxy", &proxy.url)).assert_success();
    run(s
        .fetching(&url, "b")
        .env("HTTP_PROXY", &proxy.url)
        .env("NO_PROXY", "localhost, 127.0.0.0/8"))
    .assert_success();
    assert_eq!((s.text("a/file"), s.text("b/file")), ("proxied".into(), "direct".into()));
    assert_eq!(proxy.asked()[0].target, url);
}

#[test]
fn progress_renews_the_allowance_for_retries() {
    let s = Scratch::new();
    let relay = Relay::to(Web::serving(vec![7; 600_000]).port, |_| Harm::CutAfter(20_000));
    run(s.fetching(&format!("{}/f", relay.url), "out").arg("--retry-timeout=1s")).assert_success();
    assert_eq!(s.read("out/f"), vec![7; 600_000]);
    assert!(relay.harmed() >= 25, "{}", relay.harmed());
}

#[test]
fn a_large_file_arrives_in_parallel_and_is_not_held_in_memory() {
    let s = Scratch::new();
    let (content, later_parts) = (vec![7; 400 << 20], AtomicUsize::new(0));
    let web = Web::start(move |asked| {
        if !asked.header("range").starts_with("bytes=0-") {
            later_parts.fetch_add(1, SeqCst);
            wait_until("two parts are asked for at once", || later_parts.load(SeqCst) >= 2);
        }
        Answer::file(asked, &content, "1")
    });
    let script = "wc -c <data/f; grep VmHWM /proc/$PPID/status";
    let ended = run(s.trainit().args(["--data", &format!("{}/f", web.url), "sh", "-c", script]));
    let words: Vec<_> =
        ended.assert_success().assert_lacks("retrying").stdout.split_whitespace().collect();
    assert_eq!(words[0], (400 << 20).to_string());
    assert!(words[2].parse::<u32>().unwrap() < 200 << 10, "{ended}");
}
