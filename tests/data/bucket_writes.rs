//! Uploads to buckets: to MinIO, and to a mock for faults, Google's store and Azure's.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use crate::bucket_mock::{Bucket, CLOUDS, Mock, Reply, error, key, parameter};
use crate::kit::{Scratch, sha256};
use crate::s3::Minio;
use crate::servers::{Answer, Asked};
use crate::support::{Process, Random, Signal, run, wait_until};

/// With `model/big`, which is two parts long.
fn scratch() -> Scratch {
    let s = Scratch::new();
    s.write("model/big", Random(1).bytes(1_000_003).repeat(9));
    s
}

fn job(s: &Scratch, url: &str, script: &str) -> Command {
    let mut job = s.trainit();
    job.args([&format!("--output=model={url}"), "--", "sh", "-c", script]);
    job
}

fn upload(s: &Scratch, mock: &Mock) -> Command {
    let mut job = job(s, "s3://box/run", "true");
    mock.aim(&mut job);
    job
}

fn is_part(asked: &Asked, number: &str) -> bool {
    parameter(asked, "partNumber").is_some_and(|it| it == number)
}

fn is_completion(asked: &Asked) -> bool {
    asked.method == "POST" && asked.target.contains("uploadId")
}

fn refuse(status: u16, code: &str) -> Option<Reply> {
    Some(Reply::Whole(error(status, code)))
}

#[track_caller]
fn assert_arrived_in_one_upload(s: &Scratch, mock: &Mock) {
    assert!(mock.bucket.get("run/big").unwrap().body == s.read("model/big"));
    assert_eq!(mock.bucket.count("POST", "?uploads"), 1);
    assert_eq!(mock.bucket.keys(), ["run/big"]);
    assert!(mock.bucket.uploads.lock().unwrap().is_empty());
}

#[test]
fn a_part_is_retried_and_not_the_file() {
    let s = scratch();
    let mock = Mock::start(|asked, bucket| match bucket.count("PUT", "partNumber=2") {
        _ if !is_part(asked, "2") => None,
        1 => Some(Reply::Silence),
        2 => refuse(400, "RequestTimeout"),
        3 => refuse(503, "SlowDown"),
        4 => refuse(500, "InternalError"),
        5 => Some(Reply::HangUp),
        _ => None,
    });
    run(upload(&s, &mock).env("TRAINIT_IDLE_TIMEOUT", "2s")).assert_success();
    assert_arrived_in_one_upload(&s, &mock);
    assert_eq!(mock.bucket.count("PUT", "partNumber=2"), 6);
}

#[test]
fn the_progress_of_other_parts_renews_the_allowance() {
    let s = Scratch::new();
    s.sh("mkdir model; truncate -s 80M model/big");
    // The first part fails for longer than the allowance, while the others come one by one.
    let mock = Mock::start(|asked, bucket| {
        if is_part(asked, "1") && bucket.count("PUT", "partNumber=10") == 0 {
            return refuse(503, "SlowDown");
        }
        sleep(Duration::from_millis(if asked.body.len() > 1 << 20 { 400 } else { 0 }));
        None
    });
    let limits = [("TRAINIT_RETRY_TIMEOUT", "2500ms"), ("TRAINIT_CONNECTIONS", "2")];
    run(upload(&s, &mock).envs(limits)).assert_success();
    assert_arrived_in_one_upload(&s, &mock);
}

#[test]
fn the_larger_parts_of_a_huge_file_are_read_as_they_are_sent() {
    let (s, start) = (Scratch::new(), Random(3).bytes(1_000_003).repeat(25));
    s.write("model/huge", &start);
    s.sh("truncate -s 100G model/huge");
    let (parts, arrived) = std::sync::mpsc::channel();
    let mock = Mock::start(move |asked, _| {
        if is_part(asked, "2") {
            parts.send(asked.clone()).unwrap();
        }
        parameter(asked, "partNumber").map(|_| Reply::Silence)
    });
    let _job = Process::spawn(upload(&s, &mock).env("TRAINIT_CONNECTIONS", "2"));
    let part = arrived.recv_timeout(Duration::from_secs(120)).unwrap();
    let length = (100_usize << 30).div_ceil(9_000);
    assert!(part.body == start[length..2 * length]);
    assert_eq!(part.header("x-amz-content-sha256"), sha256(&part.body));
}

#[test]
fn a_slow_link_that_moves_is_not_cut() {
    let s = Scratch::new();
    s.write("model/small", Random(2).bytes(3 << 20));
    let mock = Mock::plain();
    *mock.bucket.read_pause.lock().unwrap() = Duration::from_millis(100);
    let done = run(upload(&s, &mock).env("TRAINIT_IDLE_TIMEOUT", "2s"));
    assert!(!done.assert_success().stderr.contains("retrying"), "{}", done.stderr);
    assert!(mock.bucket.get("run/small").unwrap().body == s.read("model/small"));
}

#[test]
fn a_completion_is_waited_for_and_its_body_believed() {
    let s = scratch();
    type Script = fn(&Asked, &Bucket) -> Reply;
    let scripts: [(Script, usize); 6] = [
        (|asked, bucket| Reply::Trickled(bucket.answer(asked), 15), 1),
        (|asked, bucket| (sleep(Duration::from_secs(2)), Reply::Whole(bucket.answer(asked))).1, 1),
        (|_, _| Reply::Trickled(error(200, "InternalError"), 2), 2),
        (|_, _| Reply::Trickled(Answer::new(200, ""), 2), 2),
        // It was carried out, so the second request finds no such upload.
        (|asked, bucket| (bucket.answer(asked), Reply::HangUp).1, 2),
        (|asked, bucket| (bucket.answer(asked), Reply::Silence).1, 1),
    ];
    for (index, (script, requests)) in scripts.into_iter().enumerate() {
        let mock = Mock::start(move |asked, bucket| {
            let is_first = is_completion(asked) && bucket.count("POST", "uploadId") == 1;
            is_first.then(|| script(asked, bucket))
        });
        run(upload(&s, &mock).env("TRAINIT_IDLE_TIMEOUT", "1s")).assert_success();
        assert_arrived_in_one_upload(&s, &mock);
        assert_eq!(mock.bucket.count("POST", "uploadId"), requests, "{index}");
    }
}

#[test]
fn an_upload_that_cannot_succeed_fails_at_once_and_is_aborted() {
    let s = scratch();
    type When = fn(&Asked) -> bool;
    let cases: [(When, u16, &str, &str); 3] = [
        (|asked| is_part(asked, "2"), 403, "AccessDenied", "AccessDenied"),
        (is_completion, 200, "InvalidPart", "InvalidPart"),
        (is_completion, 404, "NoSuchUpload", "dropped the parts"),
    ];
    for (when, status, code, why) in cases {
        let mock = Mock::start(move |asked, _| refuse(status, code).filter(|_| when(asked)));
        // An older object of the same size is no sign of success.
        mock.bucket.put("run/big", &vec![0; s.read("model/big").len()], Vec::new());
        let done = run(&mut upload(&s, &mock));
        assert!(done.assert_stderr_has(why).code != 0 && !done.stderr.contains("retrying"));
        assert!(mock.bucket.uploads.lock().unwrap().is_empty(), "{code}");
    }
}

#[test]
fn a_probe_that_is_refused_in_passing_fails_no_job() {
    for option in ["--output", "--checkpoint"] {
        let (s, probes) = (Scratch::new(), AtomicUsize::new(0));
        let mock = Mock::start(move |asked, _| {
            let is_probe = asked.method == "PUT" && asked.target.contains("probe");
            refuse(403, "AccessDenied").filter(|_| is_probe && probes.fetch_add(1, SeqCst) % 3 < 2)
        });
        run(mock.aim(s.trainit().args([option, "out=s3://box/run", "mkdir", "-p", "out"])))
            .assert_success();
        let closed =
            Mock::start(|asked, _| refuse(403, "AccessDenied").filter(|_| asked.method == "PUT"));
        run(closed.aim(s.trainit().args([option, "out=s3://box/run", "true"])))
            .assert_code(2)
            .assert_stderr_has("AccessDenied");
    }
}

#[test]
fn a_stop_in_mid_upload_aborts_it() {
    let s = scratch();
    let mock = Mock::start(|asked, _| is_part(asked, "2").then_some(Reply::Silence));
    let job = Process::spawn(upload(&s, &mock).env("TRAINIT_GRACE", "1s"));
    wait_until("a part is under way", || mock.bucket.count("PUT", "partNumber=2") > 0);
    job.signal(Signal::SIGTERM);
    assert_ne!(job.wait().code, 0);
    assert!(mock.bucket.uploads.lock().unwrap().is_empty() && mock.bucket.keys().is_empty());
}

#[test]
fn a_file_that_changes_between_parts_or_tries_is_never_mixed() {
    let s = scratch();
    s.write("model/small", "old");
    let (big, small) = (s.path("model/big"), s.path("model/small"));
    let mock = Mock::start(move |asked, bucket| {
        if is_part(asked, "1") && bucket.count("PUT", "partNumber=1") == 1 {
            std::fs::write(&big, vec![7; 9_000_027]).unwrap();
        }
        let is_first = asked.method == "PUT" && key(asked) == "run/small" && asked.body == b"old";
        is_first.then(|| std::fs::write(&small, "new").unwrap()).and(refuse(500, "InternalError"))
    });
    run(upload(&s, &mock).env("TRAINIT_CONNECTIONS", "1")).assert_success();
    assert!(mock.bucket.get("run/big").unwrap().body == vec![7; 9_000_027]);
    assert_eq!(mock.bucket.get("run/small").unwrap().body, b"new");
    assert!(mock.bucket.uploads.lock().unwrap().is_empty());
}

#[test]
fn every_cloud_keeps_times_skips_what_it_has_and_copies_what_a_failed_run_replaces() {
    for cloud in CLOUDS {
        let s = scratch();
        s.sh("echo one >'model/a b'; touch -d @1700000000.25 model/*");
        let (mock, url) = (Mock::plain(), format!("{cloud}://box/run"));
        let sent = |script: &str| {
            let before = mock.bucket.asked().len();
            run(mock.aim(&mut job(&s, &url, script)));
            let puts = mock.bucket.asked().into_iter().skip(before).filter(|it| it.method == "PUT");
            let mut keys: Vec<_> =
                puts.map(|it| key(&it)).filter(|it| !it.contains(".trainit")).collect();
            keys.sort();
            keys.dedup();
            keys.join(",")
        };
        assert_eq!(sent("true"), "run/a b,run/big");
        let time =
            if cloud == "s3" { "1700000000.250000000" } else { "2023-11-14T22:13:20.250000000Z" };
        for name in ["a b", "big"] {
            let stored = mock.bucket.get(&format!("run/{name}")).unwrap();
            assert!(stored.body == s.read(&format!("model/{name}")));
            assert!(stored.headers.iter().any(|(name, it)| name.ends_with("-mtime") && it == time));
        }
        run(mock.aim(&mut s.fetching(&url, "back"))).assert_success();
        assert_eq!(s.sh("stat -c %.2Y back/* | uniq"), "1700000000.25");
        assert_eq!(sent("true"), "");
        // The mock's tag for an object of parts says nothing, so only Azure's metadata can.
        assert_eq!(sent("touch model/*"), if cloud == "az" { "" } else { "run/big" });
        assert_eq!(sent("echo two >'model/a b'; exit 1"), "run/a b");
        let kept = mock.bucket.keys().into_iter().find(|key| key.contains(".trainit-")).unwrap();
        assert!(kept.ends_with("/a b") && mock.bucket.get(&kept).unwrap().body == b"one\n");
    }
}

#[test]
fn the_right_to_put_is_enough() {
    let s = scratch();
    let mock = Mock::start(|asked, _| {
        refuse(403, "AccessDenied").filter(|_| !["PUT", "POST"].contains(&&*asked.method))
    });
    run(&mut upload(&s, &mock)).assert_success();
    assert!(mock.bucket.get("run/big").is_some());
    let closed = Mock::start(|_, _| refuse(403, "AccessDenied"));
    run(closed.aim(&mut job(&s, "s3://box/run", "touch trained"))).assert_code(2);
    assert!(!s.path("trained").exists() && closed.bucket.count("POST", "") == 0);
}

#[test]
fn what_is_stored_is_found_with_few_requests() {
    let s = Scratch::new();
    let mock = Mock::plain();
    (0..3000).for_each(|index| mock.bucket.put(&format!("run/a-old/{index}"), b"x", Vec::new()));
    for index in 0..120 {
        let name = format!("{}/{index}", ["b", "c", "é"][index % 3]);
        s.write(&format!("model/{name}"), &name);
        mock.bucket.put(&format!("run/{name}"), name.as_bytes(), Vec::new());
    }
    run(&mut upload(&s, &mock)).assert_success();
    assert_eq!(mock.bucket.count("PUT", ""), mock.bucket.count("PUT", ".trainit-"));
    assert!(mock.bucket.asked().len() < 15, "{:?}", mock.bucket.asked());
}

#[test]
fn an_object_above_five_gibibytes_is_set_aside_in_parts() {
    const SIZE: u64 = (5 << 30) + 1;
    let s = Scratch::new();
    s.write("model/w", "new");
    let mock = Mock::start(|asked, bucket| {
        let answer = if asked.method == "HEAD" && key(asked) == "run/w" {
            Answer::new(200, "").with("ETag", "\"old\"").with("Content-Length", SIZE)
        } else if asked.header("x-amz-copy-source") == "box/run/w" {
            assert!(asked.target.contains("partNumber"));
            // The part stands for its range.
            let range = asked.header("x-amz-copy-source-range").replace("bytes=", " ");
            let mut part = Asked { body: range.into(), ..asked.clone() };
            part.headers.clear();
            bucket.answer(&part);
            Answer::new(200, "<CopyPartResult><ETag>&#34;p&#34;</ETag></CopyPartResult>")
        } else {
            return None;
        };
        Some(Reply::Whole(answer))
    });
    run(mock.aim(&mut job(&s, "s3://box/run", "exit 3"))).assert_code(3);
    let kept = String::from_utf8(mock.bucket.get(&mock.bucket.keys()[0]).unwrap().body).unwrap();
    let end = kept.split_whitespace().fold(0, |start: u64, range| {
        range.strip_prefix(&format!("{start}-")).unwrap().parse::<u64>().unwrap() + 1
    });
    assert_eq!((end, &*mock.bucket.get("run/w").unwrap().body), (SIZE, &b"new"[..]));
}

#[test]
fn encryption_and_requester_pays_are_asked_for() {
    let s = scratch();
    s.write("model/small", "x");
    let mock = Mock::plain();
    let kms = [("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms"), ("AWS_SSE_KMS_KEY_ID", "mine")];
    let more = [("AWS_SSE_BUCKET_KEY_ENABLED", "true"), ("AWS_REQUEST_PAYER", "requester")];
    run(upload(&s, &mock).envs(kms).envs(more)).assert_success();
    run(mock.aim(&mut s.fetching("s3://box/run", "back")).envs(kms).envs(more)).assert_success();
    s.assert_same_files("model", "back");
    for asked in mock.bucket.asked() {
        let creates =
            ["PUT", "POST"].contains(&&*asked.method) && !asked.target.contains("uploadId");
        assert_eq!(asked.header("x-amz-server-side-encryption-aws-kms-key-id") == "mine", creates);
        assert_eq!(asked.header("x-amz-server-side-encryption") == "aws:kms", creates);
        assert_eq!(
            asked.header("x-amz-server-side-encryption-bucket-key-enabled") == "true",
            creates
        );
        assert!(asked.header("authorization").contains(";x-amz-request-payer"));
        assert_eq!(asked.header("x-amz-request-payer"), "requester");
    }
}

#[test]
fn minio_is_not_sent_equal_bytes_again_and_keeps_what_a_failed_run_replaces() {
    let s = scratch();
    let minio = Minio::start(&s);
    s.write("model/odd +%41\té", "one");
    s.write("model/empty", "");
    let upload = |script: &str| {
        let mut job = job(&s, "s3://bucket/run", script);
        let done = run(minio.aim(&mut job).env("AWS_CHECKSUM_ALGORITHM", "sha256"));
        // MinIO rewrites this file whenever the object is written.
        (done.code, s.sh("cat minio/bucket/run/{big,empty,odd*}/xl.meta | cksum"))
    };
    let first = upload("cp -r model before");
    assert_eq!(upload("rm -r model; cp -r before model"), (0, first.1));
    let damage =
        "printf x | dd of=model/big bs=1 seek=9000000 conv=notrunc; printf two | tee model/odd*";
    assert_eq!(upload(&format!("{damage}; exit 3")).0, 3);
    minio.s5cmd(&s, &["cp", "s3://bucket/run/*", "after/"]);
    s.assert_same_files("model", "after");
    s.sh("mv after/.trainit-* kept; rm before/empty");
    s.assert_same_files("before", "kept");
}
