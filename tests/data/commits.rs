//! A checkpoint's objects replace nothing, whatever the store does with conditions and answers.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::sys::signal::kill;

use crate::bucket_mock::{Bucket, CLOUDS, CONDITIONS, Mock, Reply, error, key, parameter};
use crate::generations::{FIRST_MANIFEST, job};
use crate::hdfs_uploads::{MANY_JVMS, open_folder};
use crate::kit::Scratch;
use crate::s3::Minio;
use crate::servers::Asked;
use crate::support::{Hdfs, Process, Random, Signal, run, wait_until};

const SAVE: &str = "cp ../big out/big; echo small >out/small";

/// With `big`, which is two parts long.
fn scratch() -> Scratch {
    let s = Scratch::new();
    s.write("big", Random(1).bytes(1_000_003).repeat(9));
    s
}

/// Whether it makes an object appear.
fn publishes(asked: &Asked) -> bool {
    let is_part = parameter(asked, "partNumber").or(parameter(asked, "blockid")).is_some();
    (asked.method == "PUT" && !is_part)
        || (asked.method == "POST" && asked.target.contains("uploadId"))
}

fn ignoring_conditions(asked: &Asked, bucket: &Bucket) -> Option<Reply> {
    let mut asked = asked.clone();
    asked.headers.retain(|name, _| !CONDITIONS.contains(&name.as_str()));
    Some(Reply::Whole(bucket.answer(&asked)))
}

fn rejecting_conditions(asked: &Asked, _: &Bucket) -> Option<Reply> {
    let is_conditional = CONDITIONS.iter().any(|name| !asked.header(name).is_empty());
    is_conditional.then(|| Reply::Whole(error(501, "NotImplemented")))
}

type Habit = fn(&Asked, &Bucket) -> Option<Reply>;
const HEEDS: Habit = |_, _| None;
const STORES: [(&str, Habit); 5] = [
    ("s3", HEEDS),
    ("gs", HEEDS),
    ("az", HEEDS),
    ("s3", ignoring_conditions),
    ("s3", rejecting_conditions),
];

#[test]
fn a_sender_knows_its_own_object_after_a_lost_answer() {
    for (index, (cloud, habit)) in STORES.into_iter().enumerate() {
        let (s, seen) = (scratch(), Mutex::new(HashSet::new()));
        let mock = Mock::start(move |asked, bucket| {
            let reply = habit(asked, bucket).unwrap_or_else(|| Reply::Whole(bucket.answer(asked)));
            let is_lost = publishes(asked) && seen.lock().unwrap().insert(key(asked));
            Some(if is_lost { Reply::HangUp } else { reply })
        });
        let url = format!("{cloud}://box/run");
        let finished = run(mock.aim(&mut job(&s, "a", &url, SAVE)));
        finished.assert_success().assert_stderr_has("generation 1 ");
        let warnings = finished.stderr.matches("cannot refuse a name that is taken").count();
        assert_eq!(warnings, usize::from(index >= CLOUDS.len()), "{finished}");
        assert_eq!(mock.bucket.keys(), [&format!("run/{FIRST_MANIFEST}"), "run/big", "run/small"]);
        run(mock.aim(&mut s.fetching(&url, "fetched"))).assert_success();
        s.assert_same_files("a/out", "fetched");
    }
}

#[test]
fn a_conflict_between_conditional_requests_is_retried() {
    let s = scratch();
    let mock = Mock::start(|asked, bucket| {
        let is_first =
            key(asked).ends_with(FIRST_MANIFEST) && bucket.count("PUT", FIRST_MANIFEST) == 1;
        (is_first && publishes(asked))
            .then(|| Reply::Whole(error(409, "ConditionalRequestConflict")))
    });
    run(mock.aim(&mut job(&s, "a", "s3://box/run", SAVE))).assert_success();
    assert_eq!(mock.bucket.count("PUT", FIRST_MANIFEST), 2);
}

#[test]
fn names_that_are_taken_at_the_last_moment_keep_their_bytes() {
    for cloud in ["s3", "az"] {
        let s = scratch();
        let mock = Mock::start(|asked, bucket| {
            if publishes(asked) && ["run/big", "run/small"].contains(&&*key(asked)) {
                bucket.put(&key(asked), b"theirs", Vec::new());
            }
            None
        });
        let url = format!("{cloud}://box/run");
        run(mock.aim(&mut job(&s, "a", &url, SAVE))).assert_success();
        for key in ["run/big", "run/small"] {
            assert_eq!(mock.bucket.get(key).unwrap().body, b"theirs");
        }
        assert!(mock.bucket.uploads.lock().unwrap().is_empty());
        run(mock.aim(&mut s.fetching(&url, "fetched"))).assert_success();
        s.assert_same_files("a/out", "fetched");
    }
}

#[test]
fn a_generation_that_is_committed_during_an_upload_is_not_replaced_in_a_mocked_bucket() {
    for (cloud, habit) in STORES {
        let (s, manifest) = (scratch(), format!("run/{FIRST_MANIFEST}"));
        let rivals = manifest.clone();
        let mock = Mock::start(move |asked, bucket| {
            if key(asked) == "run/small" && publishes(asked) {
                bucket.put(&rivals, b"theirs", Vec::new());
            }
            habit(asked, bucket)
        });
        run(mock.aim(&mut job(&s, "a", &format!("{cloud}://box/run"), SAVE))).assert_code(75);
        assert_eq!(mock.bucket.get(&manifest).unwrap().body, b"theirs");
    }
}

/// A store that a test reaches by paths below some root.
trait Place {
    fn job(&self, s: &Scratch, folder: &str, script: &str) -> Command;
    fn has(&self, path: &str) -> bool;
    fn write(&self, path: &str, content: &str);
    fn read(&self, path: &str) -> String;
}

/// Holds a job in mid-upload, and takes the names that it has found free.
fn names_taken_during_an_upload_keep_their_bytes(place: &dyn Place) {
    for round in 0..5 {
        let (s, folder) = (Scratch::new(), format!("run{round}"));
        let [file, manifest, pending] = ["big", FIRST_MANIFEST, ".trainit-checkpoints/pending"]
            .map(|it| format!("{folder}/{it}"));
        let job = Process::spawn(&mut place.job(&s, &folder, "truncate -s 60M out/big"));
        let (job, began) = (job.deadline(MANY_JVMS), Instant::now());
        while !place.has(&pending) && job.is_running() && began.elapsed() < MANY_JVMS {
            std::thread::sleep(Duration::from_millis(5));
        }
        // The process that was started only watches over the one that works.
        let signal = |signal| job.descendants().into_iter().for_each(|pid| _ = kill(pid, signal));
        signal(Signal::SIGSTOP);
        // For what was already on its way.
        std::thread::sleep(Duration::from_millis(300));
        if place.has(&file) {
            continue;
        }
        place.write(&file, "theirs");
        place.write(&manifest, "theirs");
        signal(Signal::SIGCONT);
        job.wait().assert_code(75);
        assert_eq!([place.read(&file), place.read(&manifest)], ["theirs"; 2]);
        return;
    }
    panic!("the job was never caught in mid-upload");
}

impl Place for Scratch {
    fn job(&self, s: &Scratch, folder: &str, script: &str) -> Command {
        job(s, "a", self.path(folder).to_str().unwrap(), script)
    }

    fn has(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    fn write(&self, path: &str, content: &str) {
        self.write(path, content);
    }

    fn read(&self, path: &str) -> String {
        self.text(path)
    }
}

impl Place for (Minio, Scratch) {
    fn job(&self, s: &Scratch, folder: &str, script: &str) -> Command {
        let mut job = job(s, "a", &format!("s3://bucket/{folder}"), script);
        self.0.aim(&mut job);
        job
    }

    fn has(&self, path: &str) -> bool {
        self.1.path("minio/bucket").join(path).exists()
    }

    fn write(&self, path: &str, content: &str) {
        self.1.write("up", content);
        self.0.s5cmd(&self.1, &["cp", "up", &format!("s3://bucket/{path}")]);
    }

    fn read(&self, path: &str) -> String {
        self.0.s5cmd(&self.1, &["cp", &format!("s3://bucket/{path}"), "down"]);
        self.1.text("down")
    }
}

struct OnHdfs {
    choice: &'static str,
    root: String,
    client: hdfs_native::sync::Client,
}

impl OnHdfs {
    fn new(choice: &'static str) -> Self {
        Self { choice, root: open_folder(Hdfs::shared()).1, client: Hdfs::shared().client() }
    }
}

impl Place for OnHdfs {
    fn job(&self, s: &Scratch, folder: &str, script: &str) -> Command {
        let hdfs = Hdfs::shared();
        let mut job = job(s, "a", &format!("{}{}/{folder}", hdfs.url, self.root), script);
        job.env("TRAINIT_HDFS_CLIENT", self.choice).envs(hdfs.variables());
        job
    }

    fn has(&self, path: &str) -> bool {
        self.client.get_file_info(&format!("{}/{path}", self.root)).is_ok()
    }

    fn write(&self, path: &str, content: &str) {
        Hdfs::shared().write(&format!("{}/{path}", self.root), content.as_bytes());
    }

    fn read(&self, path: &str) -> String {
        std::io::read_to_string(self.client.read(&format!("{}/{path}", self.root)).unwrap())
            .unwrap()
    }
}

#[test]
fn nothing_is_replaced_at_a_path() {
    names_taken_during_an_upload_keep_their_bytes(&Scratch::new());
}

#[test]
fn nothing_is_replaced_in_minio() {
    let s = Scratch::new();
    names_taken_during_an_upload_keep_their_bytes(&(Minio::start(&s), s));
}

#[test]
fn nothing_is_replaced_in_hdfs() {
    names_taken_during_an_upload_keep_their_bytes(&OnHdfs::new("auto"));
}

#[test]
fn nothing_is_replaced_by_the_hadoop_command() {
    names_taken_during_an_upload_keep_their_bytes(&OnHdfs::new("hadoop"));
}

#[test]
fn a_file_and_a_folder_never_share_a_name_at_the_url() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    s.write("store/file", "theirs");
    s.write("store/folder/inner", "theirs");
    minio.s5cmd(&s, &["cp", "store/", "s3://bucket/run/"]);
    let script = "mkdir out/file; echo 1 >out/file/inner; echo 2 >out/folder";
    for (disk, url) in [("a", "s3://bucket/run"), ("b", s.path("store").to_str().unwrap())] {
        run(minio.aim(&mut job(&s, disk, url, script))).assert_success();
        run(minio.aim(&mut s.fetching(url, &format!("{disk}/fetched")))).assert_success();
        assert_eq!(s.contents(&format!("{disk}/fetched")), "file/inner=1 folder=2");
    }
    minio.s5cmd(&s, &["cp", "s3://bucket/run/f*", "plain/"]);
    assert_eq!(s.contents("plain"), "file=theirs folder/inner=theirs");
    s.assert_same_files("plain", "store");
}

#[test]
fn a_killed_jobs_parts_are_aborted_and_no_one_elses() {
    static IS_STALLED: AtomicBool = AtomicBool::new(true);
    let s = scratch();
    let mock = Mock::start(|asked, _| {
        (IS_STALLED.load(SeqCst) && asked.target.contains("partNumber")).then_some(Reply::Silence)
    });
    let open_uploads = || Vec::from_iter(mock.bucket.uploads.lock().unwrap().keys().cloned());
    let killed = Process::spawn(mock.aim(&mut job(&s, "a", "s3://box/run", SAVE)));
    wait_until("a part is sent", || mock.bucket.count("PUT", "partNumber") > 0);
    killed.signal(Signal::SIGKILL);
    killed.wait();
    assert_eq!(open_uploads().len(), 1);
    mock.bucket.uploads.lock().unwrap().insert("an output's".into(), Vec::new());
    IS_STALLED.store(false, SeqCst);
    run(mock.aim(&mut job(&s, "b", "s3://box/run", SAVE))).assert_success();
    assert_eq!(open_uploads(), ["an output's"]);
    assert_eq!(mock.bucket.keys().iter().find(|key| key.contains("drafts/")), None);
}
