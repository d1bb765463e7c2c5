//! `hf://` sources in plain folders, against a mock of the hub.

mod cache;
mod mock;
mod real;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use self::mock::{Hub, refusal};
use crate::kit::Scratch;
use crate::servers::{Answer, Asked};
use crate::support::{Random, run};

const WEIGHTS: &[u8] = &[b'w'; 200];
const FILES: [(&str, &[u8]); 8] = [
    ("config.json", b"{}"),
    ("empty", b""),
    ("en/a b+é%41#?.csv", b"odd"),
    ("en/test.csv", b"test"),
    ("en/train/0.csv", b"zero"),
    ("en2/[x", b"bracket"),
    ("fr/test.csv", b"essai"),
    ("model.bin", WEIGHTS),
];

fn is_download(asked: &Asked) -> bool {
    asked.target.starts_with("/cdn/")
}

#[test]
fn a_path_is_a_file_a_folder_or_a_pattern() {
    let (s, hub) = (Scratch::new(), Hub::plain());
    hub.commit("main", &FILES);
    FILES.iter().for_each(|(path, content)| s.write(&format!("expected/{path}"), content));
    run(&mut hub.fetching(&s, "hf://lab/net", "all")).assert_success();
    s.assert_same_files("expected", "all");
    let cases = [
        ("config.json", "config.json"),
        ("en/train/0.csv", "0.csv"),
        ("en/a b+é%41#?.csv", "a b+é%41#?.csv"),
        ("en2/[x", "[x"),
        ("en/", "a b+é%41#?.csv test.csv train/0.csv"),
        ("*.{json,bin}", "config.json model.bin"),
        ("*/test.csv", "en/test.csv fr/test.csv"),
        ("en/tr*", "train/0.csv"),
    ];
    for (number, (path, files)) in cases.into_iter().enumerate() {
        let (url, dest) = (format!("hf://datasets/lab/net/{path}"), number.to_string());
        run(&mut hub.fetching(&s, &url, &dest)).assert_success();
        assert_eq!(s.files(&dest), files);
    }
    assert!(hub.web.asked().iter().any(|it| it.target.starts_with("/datasets/lab/net/resolve/")));
}

#[test]
fn a_revision_is_a_branch_a_ref_or_a_commit() {
    let (s, hub) = (Scratch::new(), Hub::plain());
    let old = hub.commit("main", &[("f", b"old")]);
    hub.commit("main", &[("f", b"main")]);
    hub.commit("feature/x", &[("f", b"feature")]);
    hub.commit("refs/pr/7", &[("f", b"pull")]);
    for (revision, content) in [(&*old, "old"), ("feature%2Fx", "feature"), ("refs/pr/7", "pull")] {
        let url = format!("hf://lab/net@{revision}/f");
        let mut job = s.trainit();
        hub.aim(job.args(["--data", &format!("{content}={url}"), "--", "true"]));
        run(&mut job).assert_success().assert_stderr_has(&format!("fetched {url}:"));
        assert_eq!(s.text(&format!("{content}/f")), content);
    }
}

#[test]
fn all_files_are_of_one_commit_and_the_next_brings_only_its_changes() {
    let hub = Hub::start(|asked, state| {
        if asked.target.contains("/tree/") {
            state.commit("main", &[("a", b"new"), ("model.bin", WEIGHTS)]);
        }
        None
    });
    let (s, first) = (Scratch::new(), [("a", &b"old"[..]), ("b", b"gone"), ("model.bin", WEIGHTS)]);
    let commit = hub.commit("main", &first);
    run(&mut hub.fetching(&s, "hf://lab/net", "out")).assert_success().assert_stderr_has(&commit);
    assert_eq!(s.text("out/a"), "old");
    run(&mut hub.fetching(&s, "hf://lab/net", "out")).assert_success();
    assert_eq!((&*s.text("out/a"), &*s.files("out")), ("new", "a model.bin"));
    assert_eq!(hub.resolves("model.bin"), 1);
}

#[test]
fn damaged_bytes_are_never_staged() {
    for (name, size) in [("config.json", 2), ("model.bin", WEIGHTS.len())] {
        for (size, why) in [(size, name), (size + 1, "bytes")] {
            let hub = Hub::start(move |asked, _| {
                let is_it = !asked.target.contains("/resolve/") && asked.target.contains(name);
                is_it.then(|| Answer::file(asked, &vec![b'x'; size], "1"))
            });
            hub.commit("main", &FILES);
            let s = Scratch::new();
            run(&mut hub.fetching(&s, "hf://lab/net", "out"))
                .assert_code(65)
                .assert_stderr_has(why);
            s.assert_nothing_staged("out");
        }
    }
}

#[test]
fn digests_are_checked_in_ranges_archives_and_parts() {
    let s = Scratch::new();
    s.write("large.bin", Random(1).bytes(1_000_003).repeat(18));
    s.write("a", Random(2).bytes(5000));
    s.sh(
        "tar -cf a.tar a; zip -q0 a.zip a; zip -q0 large.zip large.bin; split -db 4k a.tar x.tar.",
    );
    // Neither tar nor zip would notice these bytes.
    for (damaged, offset, source, staged) in [
        ("large.bin", 17 << 20, "large.bin", "large.bin"),
        ("large.zip", 10, "large.zip", "large.bin"),
        ("a.zip", 10, "a.zip", "a"),
        ("a.tar", 600, "a.tar", "a"),
        ("x.tar.00", 4095, "x.tar.*", "a"),
        ("x.tar.01", 0, "x.tar.*", "a"),
    ] {
        let (mut bytes, is_mended) = (s.read(damaged), Arc::new(AtomicBool::new(false)));
        bytes[offset] ^= 1;
        let mended = is_mended.clone();
        let hub = Hub::start(move |asked, _| {
            let is_it = asked.target.starts_with("/cdn/") && asked.target.contains(damaged);
            (is_it && !mended.load(SeqCst)).then(|| Answer::file(asked, &bytes, "1"))
        });
        let names = s.sh(&format!("echo {source}"));
        let files = Vec::from_iter(names.split(' ').map(|name| (name, s.read(name))));
        hub.commit("main", &Vec::from_iter(files.iter().map(|(name, it)| (*name, &it[..]))));
        let dest = format!("out-{}", damaged.replace('.', "-"));
        let mut fetch = hub.fetching(&s, &format!("hf://lab/net/{source}"), &dest);
        run(&mut fetch).assert_code(65).assert_stderr_has("its sha256 is");
        s.assert_nothing_staged(&dest);
        is_mended.store(true, SeqCst);
        run(&mut fetch).assert_success();
        assert!(s.read(&format!("{dest}/{staged}")) == s.read(staged), "{damaged}");
    }
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let s = Scratch::new();
    s.write(".cache/huggingface/token", "hf_usual\n");
    s.write("home/token", "hf_home");
    s.write("named", "\u{feff}hf_named\r\n");
    for (number, (variable, value, token)) in [
        ("HF_TOKEN", "", "hf_usual"),
        ("HF_HOME", "~/home", "hf_home"),
        ("HF_TOKEN_PATH", "named", "hf_named"),
        ("HF_TOKEN", "hf_given", "hf_given"),
    ]
    .into_iter()
    .enumerate()
    {
        // The CDN redirects within itself first.
        let hub = Hub::start(|asked, _| {
            let is_first = is_download(asked) && !asked.target.ends_with("&again");
            is_first.then(|| Answer::new(302, "").with("Location", asked.target.clone() + "&again"))
        });
        hub.commit("main", &FILES);
        let mut fetch = hub.fetching(&s, "hf://lab/net", &number.to_string());
        run(fetch.env(variable, value)).assert_success().assert_lacks(token);
        let bearer = format!("Bearer {token}");
        assert!(hub.web.asked().iter().all(|asked| asked.header("authorization") == bearer));
        assert_eq!(hub.cdn.asked().len(), 2);
        assert!(!format!("{:?}", hub.cdn.asked()).contains(token));
    }
}

#[test]
fn a_signed_link_serves_every_range_and_is_renewed_once_it_expires() {
    let (s, weights) = (Scratch::new(), Random(1).bytes(1 << 20).repeat(34));
    for (expires, resolves) in [(false, 1), (true, 2)] {
        let count = AtomicUsize::new(0);
        let hub = Hub::start(move |asked, state| {
            if expires && is_download(asked) && count.fetch_add(1, SeqCst) == 1 {
                state.key.fetch_add(1, SeqCst);
            }
            None
        });
        hub.commit("main", &[("model.bin", &weights)]);
        run(&mut hub.fetching(&s, "hf://lab/net", &expires.to_string())).assert_success();
        assert!(s.read(&format!("{expires}/model.bin")) == weights);
        assert!(hub.cdn.asked().len() >= 3);
        assert_eq!(hub.resolves("model.bin"), resolves);
    }
}

#[test]
fn a_rate_limit_is_waited_out_though_it_outlasts_the_idle_timeout() {
    let s = Scratch::new();
    let limit = |words: &'static str, header: &'static str, value: &'static str| {
        let began = Mutex::new(None);
        let hub = Hub::start(move |asked, _| {
            let is_limited = asked.target.contains(words)
                && began.lock().unwrap().get_or_insert_with(Instant::now).elapsed()
                    < Duration::from_secs(1);
            is_limited.then(|| Answer::new(429, "").with(header, value))
        });
        hub.commit("main", &FILES);
        let mut fetch = hub.fetching(&s, "hf://lab/net/model.bin", &hub.web.port.to_string());
        (run(fetch.env("TRAINIT_IDLE_TIMEOUT", "1500ms")), hub)
    };
    std::thread::scope(|scope| {
        for (words, header, value) in
            [("/resolve/", "RateLimit", r#""resolvers";r=0;t=1"#), ("cursor=3", "Retry-After", "1")]
        {
            scope.spawn(move || {
                let (done, hub) = limit(words, header, value);
                done.assert_success().assert_stderr_has("rate limit");
                assert_eq!(
                    hub.web.asked().iter().filter(|it| it.target.contains(words)).count(),
                    2
                );
            });
        }
    });
    let (done, _) = limit("/api/", "RateLimit", r#""api";r=0;t=3600"#);
    done.assert_code(75).assert_stderr_has("rate limit lasts for 1h").assert_stderr_has("HF_TOKEN");
}

#[test]
fn waiting_out_a_rate_limit_spends_no_retries_but_has_an_end() {
    // Each wait is of 2 s, which is twice the time for retries.
    let fetch = |words: &'static str, statuses: &'static [u16]| {
        let statuses = Mutex::new(statuses.iter());
        let hub = Hub::start(move |asked, _| {
            let status =
                asked.target.contains(words).then(|| statuses.lock().unwrap().next())??;
            Some(Answer::new(*status, "").with("Retry-After", "1"))
        });
        hub.commit("main", &FILES);
        let s = Scratch::new();
        run(hub.fetching(&s, "hf://lab/net/model.bin", "out").env("TRAINIT_RETRY_TIMEOUT", "1s"))
    };
    std::thread::scope(|scope| {
        for words in ["/revision/", "/resolve/"] {
            scope.spawn(move || {
                fetch(words, &[429, 503, 429]).assert_success();
            });
            scope.spawn(move || {
                fetch(words, &[429; 3]).assert_code(75).assert_stderr_has("no progress within 4s");
            });
        }
    });
}

#[test]
fn a_hiccup_of_any_request_is_retried() {
    let (s, seen) = (Scratch::new(), Mutex::new(std::collections::HashSet::new()));
    let hub = Hub::start(move |asked, _| {
        seen.lock().unwrap().insert(asked.target.clone()).then(|| Answer::new(503, ""))
    });
    hub.commit("main", &FILES);
    run(&mut hub.fetching(&s, "hf://lab/net/*.{json,bin}", "out")).assert_success();
    assert_eq!(s.read("out/model.bin"), WEIGHTS);
}

#[test]
fn what_is_missing_is_told_apart() {
    let (s, hub) = (Scratch::new(), Hub::plain());
    hub.commit("main", &FILES);
    for (url, code, why) in [
        ("lab/other".into(), 65, "no such repository, or it is private"),
        ("lab/net@v9".into(), 65, "no such revision"),
        (format!("lab/net@{}/en", "0".repeat(40)), 65, "no such revision"),
        ("lab/net/de/x".into(), 65, "no such file or folder"),
        ("lab/net/*.csv".into(), 65, "no file that matches"),
        ("gpt2".into(), 2, "OWNER/NAME"),
    ] {
        let mut fetch = hub.fetching(&s, &format!("hf://{url}"), "out");
        run(&mut fetch).assert_code(code).assert_stderr_has(why);
    }
    let mut job = s.trainit();
    hub.aim(job.args(["--output=out=hf://lab/net", "--", "true"]));
    run(&mut job).assert_code(2).assert_stderr_has("nothing can be uploaded");
}

#[test]
fn a_refusal_names_its_cause_and_no_secret() {
    fn saying(status: u16, message: &str) -> Answer {
        Answer::new(status, "").with("X-Error-Message", message)
    }
    let outside = || Answer::new(200, r#"[{"type": "file", "path": "../up", "size": 1}]"#);
    let cases: [(_, fn() -> Answer, _, _); 8] = [
        ("/resolve/", || refusal(401, "GatedRepo"), 2, "is gated"),
        ("/resolve/", || refusal(403, "GatedRepo"), 2, "accept its terms"),
        (
            "/api/",
            || saying(401, "Invalid credentials in Authorization header"),
            2,
            "refused the token",
        ),
        ("/api/", || saying(403, "hf_secret lacks a right"), 2, "lacks a right"),
        ("/api/", || Answer::new(200, "<html>Sign in</html>"), 2, "HF_ENDPOINT"),
        ("/api/", || Answer::new(302, "").with("Location", "/api/round"), 2, "redirects never end"),
        ("/cdn/", || Answer::new(403, ""), 2, "proxy or firewall"),
        ("/tree/", outside, 65, "leads outside"),
    ];
    for (words, answer, code, why) in cases {
        let hub = Hub::start(move |asked, _| asked.target.contains(words).then(answer));
        hub.commit("main", &FILES);
        let s = Scratch::new();
        let done = run(hub.fetching(&s, "hf://lab/net", "out").env("HF_TOKEN", "hf_secret"));
        done.assert_code(code)
            .assert_stderr_has(why)
            .assert_lacks("hf_secret")
            .assert_lacks("sig=");
    }
}
