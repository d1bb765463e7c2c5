//! Nodes that stage the same source. The store is a web server that counts what it sends.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::servers::{Answer, Asked, Web};
use crate::support::{Process, Random, Signal, need, run, trainit, wait_until};
use crate::{Job, all_end};

const MIB: usize = 1 << 20;

struct Store {
    web: Web,
    content: Arc<Vec<u8>>,
    sent: Arc<AtomicUsize>,
    /// While it is set, nothing but the first 16 MiB and single bytes is sent.
    is_held: Arc<AtomicBool>,
}

impl Store {
    fn new(content: Vec<u8>) -> Self {
        Self::with(content, |_, answer| answer)
    }

    fn with(
        content: Vec<u8>,
        change: impl Fn(&Asked, Answer) -> Answer + Send + Sync + 'static,
    ) -> Self {
        let (content, sent, is_held) =
            (Arc::new(content), Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let shared = (content.clone(), sent.clone(), is_held.clone());
        let web = Web::start(move |asked| {
            let (content, sent, is_held) = &shared;
            let start = asked.header("range").trim_start_matches("bytes=").split('-').next();
            let is_late = start.and_then(|it| it.parse().ok()) >= Some(16 * MIB);
            while is_late && is_held.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(10));
            }
            let answer = change(asked, Answer::file(asked, content, "1"));
            sent.fetch_add(if asked.method == "HEAD" { 0 } else { answer.body.len() }, SeqCst);
            answer
        });
        Self { web, content, sent, is_held }
    }

    fn copies(&self) -> f64 {
        self.sent.load(SeqCst) as f64 / self.content.len() as f64
    }

    #[track_caller]
    fn assert_copies(&self, least: f64, most: f64) {
        assert!((least..=most).contains(&self.copies()), "{} copies were sent", self.copies());
    }

    fn job(&self, nodes: usize, name: &str, options: &str, script: &str) -> Job {
        Job::new(nodes, &format!("--data data={}/{name} {options}", self.web.url), script)
    }
}

/// In a folder of its own, which is named `disk`.
fn on_disk(job: &Job, rank: usize, disk: &str) -> Process {
    let dir = job.dir.path().join(disk);
    fs::create_dir_all(&dir).unwrap();
    job.start_with(rank, |node| node.current_dir(dir))
}

fn start(job: &Job, ranks: impl IntoIterator<Item = usize>) -> Vec<Process> {
    ranks.into_iter().map(|rank| on_disk(job, rank, &rank.to_string())).collect()
}

#[track_caller]
fn assert_have(job: &Job, disks: &str, name: &str, content: &[u8]) {
    for disk in disks.split(' ') {
        let found = fs::read(job.dir.path().join(disk).join("data").join(name)).unwrap();
        assert!(found == content, "{name} differs on {disk}");
    }
}

fn tar_of(folder: &Path) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir_all(".", folder).unwrap();
    archive.into_inner().unwrap()
}

/// Larger than what a node keeps in memory.
fn large_tar() -> (Vec<u8>, Vec<u8>) {
    let (folder, inner) = (tempfile::tempdir().unwrap(), Random(2).bytes(MIB + 7).repeat(48));
    fs::write(folder.path().join("inner"), &inner).unwrap();
    (tar_of(folder.path()), inner)
}

#[test]
fn the_store_sends_one_copy_of_a_file_and_of_an_archive() {
    let store = Store::new(Random(1).bytes(MIB + 3).repeat(40));
    let job = store.job(4, "model.bin", "", "true");
    let ended = all_end(&start(&job, 0..4), 0, "fetched");
    assert_have(&job, "0 1 2 3", "model.bin", &store.content);
    store.assert_copies(1.0, 1.25);
    assert!(ended.iter().filter(|node| node.stderr.contains("from other nodes")).count() >= 3);

    let (archive, inner) = large_tar();
    let store = Store::new(archive);
    let job = store.job(3, "set.tar", "", "true");
    all_end(&start(&job, 0..3), 0, "fetched");
    assert_have(&job, "0 1 2", "inner", &inner);
    store.assert_copies(1.0, 1.25);
}

#[test]
fn each_node_fetches_alone_if_told_to_or_if_nodes_are_not_authenticated() {
    for options in ["--share-downloads off", "--trust-network"] {
        let store = Store::new(Random(1).bytes(2 * MIB));
        let job = store.job(2, "model.bin", options, "true");
        all_end(&start(&job, 0..2), 0, "fetched")[1].assert_lacks("other nodes");
        store.assert_copies(2.0, 3.1);
    }
    let unlisted = "plan --nnodes 2 --node-rank 0 --leader a --share-downloads on -- true";
    run(trainit().args(unlisted.split(' '))).assert_code(2).assert_stderr_has("TRAINIT_TOKEN");
}

#[test]
fn a_late_node_and_a_replacement_get_an_archive_from_their_peers() {
    let (archive, inner) = large_tar();
    let store = Store::new(archive);
    let script = "echo up; until [ -e ../end ]; do sleep 0.05; done";
    let job = store.job(2, "set.tar", "--max-restarts 1", script);
    let leader = on_disk(&job, 0, "0");
    leader.wait_for("fetched");
    let worker = on_disk(&job, 1, "1");
    worker.wait_for("up");
    worker.signal(Signal::SIGKILL);
    leader.wait_for("stopping");
    let replacement = on_disk(&job, 1, "new");
    replacement.wait_for("up");
    fs::write(job.dir.path().join("end"), "").unwrap();
    all_end(&[leader, replacement], 0, "fetched");
    assert_have(&job, "0 1 new", "inner", &inner);
    store.assert_copies(1.0, 1.25);
}

#[test]
fn a_file_that_was_changed_on_a_peer_is_not_passed_on() {
    let store = Store::new(Random(1).bytes(MIB + 3).repeat(48));
    let job = store.job(2, "model.bin", "", "true");
    let leader = on_disk(&job, 0, "0");
    leader.wait_for("fetched");
    let path = job.dir.path().join("0/data/model.bin");
    wait_until("it is in place", || path.exists());
    fs::File::options().write(true).open(path).unwrap().write_all(&vec![0; 47 * MIB]).unwrap();
    all_end(&[leader, on_disk(&job, 1, "1")], 0, "fetched");
    assert_have(&job, "1", "model.bin", &store.content);
    store.assert_copies(1.1, 2.1);
}

#[test]
fn bytes_that_reached_the_first_node_damaged_spoil_no_other() {
    let content = Random(1).bytes(4 * MIB);
    let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, &content));
    let is_damaging = Arc::new(AtomicBool::new(true));
    let damages = is_damaging.clone();
    let store = Store::with(content, move |_, mut answer| {
        if answer.body.len() > 1000 && damages.load(SeqCst) {
            answer.body[500] ^= 1;
        }
        answer
    });
    // Only the worker knows the digest, so the leader takes what it gets.
    let job = Job::new(2, "", "true");
    let start = |rank: usize, digest: &str| {
        let (dir, url) = (job.dir.path().join(rank.to_string()), &store.web.url);
        fs::create_dir(&dir).unwrap();
        let keys = format!("data: [{{source: '{url}/model.bin', dest: data{digest}}}]\n");
        fs::write(dir.join("job.yaml"), keys).unwrap();
        job.start_with(rank, |node| node.current_dir(dir).env("TRAINIT_FILE", "job.yaml"))
    };
    let leader = start(0, "");
    leader.wait_for("fetched");
    is_damaging.store(false, SeqCst);
    let ended = all_end(&[leader, start(1, &format!(", sha256: '{digest}'"))], 0, "fetched");
    ended[1].assert_stderr_has("fetching it again without other nodes");
    assert_have(&job, "1", "model.bin", &store.content);
}

#[test]
fn a_node_that_hangs_or_is_killed_holds_up_no_other() {
    for (signal, harmed) in [(Signal::SIGSTOP, 1), (Signal::SIGKILL, 1), (Signal::SIGSTOP, 0)] {
        let store = Store::new(Random(1).bytes(MIB + 3).repeat(24));
        store.is_held.store(true, SeqCst);
        let job = store.job(4, "model.bin", "--max-restarts 1 --log-level debug", "true");
        let nodes = [0, 1, 2].map(|rank| {
            let node = on_disk(&job, rank, &rank.to_string());
            node.wait_for("stands in line");
            node
        });
        for pid in nodes[harmed].descendants() {
            nix::sys::signal::kill(pid, signal).unwrap();
        }
        store.is_held.store(false, SeqCst);
        for rank in (0..3).filter(|&rank| rank != harmed) {
            let path = job.dir.path().join(format!("{rank}/data/model.bin"));
            wait_until("the others have the file", || path.exists());
            assert_have(&job, &rank.to_string(), "model.bin", &store.content);
        }
        store.assert_copies(1.0, if harmed == 0 { 2.1 } else { 1.25 });
    }
}

#[test]
fn a_node_that_may_list_but_not_read_gets_nothing() {
    let store = Store::with(Random(1).bytes(2 * MIB), {
        let asked_before = AtomicBool::new(false);
        // Its first request is the listing.
        move |asked, answer| match asked.header("authorization") {
            "" => answer,
            _ if !asked_before.swap(true, SeqCst) => answer,
            _ => Answer::new(403, ""),
        }
    });
    let job = Job::new(2, "", "true");
    let start = |rank: usize, url: String| {
        let data = format!("data-{rank}={url}/model.bin");
        job.start_with(rank, |node| node.args(["--data", &data]))
    };
    let leader = start(0, store.web.url.clone());
    leader.wait_for("fetched");
    let worker = start(1, store.web.url.replace("//", "//guest:guest@"));
    worker.wait().assert_stderr_has("403").assert_lacks("fetched");
    assert!(!job.dir.path().join("data-1/model.bin").exists());
}

#[test]
fn a_stranger_at_the_port_gets_nothing_and_locks_nobody_out() {
    let openssl = need("openssl");
    let store = Store::new(Random(1).bytes(8 * MIB));
    let job = store.job(2, "model.bin", "--log-level debug", "true");
    let leader = on_disk(&job, 0, "0");
    let line = leader.wait_for("passes downloads on at ");
    let address = line.rsplit(' ').next().unwrap();
    leader.wait_for("fetched");

    let (mut stranger, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    let _ = stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").and(stranger.read_to_end(&mut answer));
    assert!(answer.len() <= 7, "more than a TLS alert: {answer:?}");
    let mut client = Command::new(openssl.join("bin/openssl"));
    client.args(["s_client", "-quiet", "-enable_server_rpk", "-connect", address]);
    let mut client = Process::spawn_with_stdin(&mut client, std::process::Stdio::piped());
    client.stdin.take().unwrap().write_all(&[0; 32]).unwrap();
    assert_eq!(client.wait().stdout, "", "a wrong proof is answered");
    let _idlers: Vec<_> = (0..300).map(|_| TcpStream::connect(address).unwrap()).collect();
    all_end(&[leader, on_disk(&job, 1, "1")], 0, "fetched")[1].assert_stderr_has("other nodes");
}

#[test]
fn a_file_that_fails_the_hubs_hash_once_is_asked_of_the_hub_again() {
    let content = Arc::new(Random(3).bytes(2 * MIB));
    let (served, is_first) = (content.clone(), AtomicBool::new(true));
    let hub = Web::start(move |asked| {
        let (size, oid) = (served.len(), ring::digest::digest(&ring::digest::SHA256, &served));
        if asked.target.contains("/tree/") {
            let lfs = format!(r#"{{"oid":"{}","size":{size}}}"#, hex::encode(oid));
            let file = format!(r#""type":"file","path":"f","size":{size},"oid":"{:040}""#, 0);
            return Answer::new(200, format!(r#"[{{{file},"lfs":{lfs}}}]"#));
        }
        let mut answer = Answer::file(asked, &served, "1");
        if answer.body.len() > 1 && is_first.swap(false, SeqCst) {
            answer.body[0] ^= 1;
        }
        answer
    });
    let job = Job::new(2, &format!("--data data-%{{node_rank}}=hf://lab/net@{:040}", 1), "true");
    let nodes = [0, 1].map(|rank| job.start_with(rank, |node| node.env("HF_ENDPOINT", &hub.url)));
    all_end(&nodes, 0, "fetched");
    for folder in ["data-0", "data-1"] {
        assert!(fs::read(job.dir.path().join(folder).join("f")).unwrap() == *content);
    }
}

#[test]
fn all_nodes_get_the_commit_that_the_first_has_found_even_a_leader_that_comes_back() {
    let commit = |digit: char| digit.to_string().repeat(40);
    let head = Arc::new(Mutex::new('a'));
    let branch = head.clone();
    let hub = Web::start(move |asked| {
        let digit = ['a', 'b'].into_iter().find(|&digit| asked.target.contains(&commit(digit)));
        let Some(digit) = digit else {
            return Answer::new(200, format!(r#"{{"sha":"{}"}}"#, commit(*branch.lock().unwrap())));
        };
        if asked.target.contains("/resolve/") {
            return Answer::file(asked, &[digit as u8], "1");
        }
        let blob = format!("blob 1\0{digit}");
        let oid = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, blob.as_bytes());
        let oid = hex::encode(oid);
        Answer::new(200, format!(r#"[{{"type":"file","path":"f","size":1,"oid":"{oid}"}}]"#))
    });
    let script = "echo up; until [ -e ../end ]; do sleep 0.05; done";
    let options = "--data data=hf://lab/net --share-downloads off --max-restarts 1";
    let job = Job::new(3, options, script);
    let start = |rank, disk: &str| {
        let dir = job.dir.path().join(disk);
        fs::create_dir(&dir).unwrap();
        job.start_with(rank, |node| node.current_dir(dir).env("HF_ENDPOINT", &hub.url))
    };
    let (leader, first) = (start(0, "0"), start(1, "1"));
    first.wait_for("fetched");
    *head.lock().unwrap() = 'b';
    let second = start(2, "2");
    leader.wait_for("up");
    leader.signal(Signal::SIGKILL);
    second.wait_for("waiting for it to come back");
    leader.wait();
    let leader = start(0, "new");
    leader.wait_for("up");
    fs::write(job.dir.path().join("end"), "").unwrap();
    all_end(&[leader, first, second], 0, &commit('a'));
    assert_have(&job, "0 1 2 new", "f", b"a");
}
