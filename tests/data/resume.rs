//! Large downloads that are cut off go on where they stopped, and never give a wrong file.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use crate::bucket_mock::Mock;
use crate::generations::job;
use crate::kit::{Scratch, sha256};
use crate::servers::{Answer, Harm, Relay, Web};
use crate::support::{Finished, Process, Random, Signal, run, wait_until};

const MIB: u64 = 1 << 20;
/// Three parts, of which the last is short.
static LARGE: LazyLock<Vec<u8>> = LazyLock::new(|| Random(1).bytes(1_000_003).repeat(40));
const WORK: &str = ".trainit-for-out.work";

type Tagged = (Arc<Vec<u8>>, &'static str);

/// A server whose file and tag can be replaced, behind a relay.
struct Served {
    relay: Relay,
    file: Arc<Mutex<Tagged>>,
}

impl Served {
    fn start(content: Vec<u8>) -> Self {
        let file = Arc::new(Mutex::new((Arc::new(content), "1")));
        let served = file.clone();
        let web = Web::start(move |asked| {
            let (content, tag) = served.lock().unwrap().clone();
            Answer::file(asked, &content, tag)
        });
        Self { relay: Relay::to(web.port, |_| Harm::None), file }
    }

    fn fetching(&self, s: &Scratch, name: &str, options: &[&str]) -> Command {
        let mut command = s.fetching(&format!("{}/{name}", self.relay.url), "out");
        command.args(options);
        command
    }
}

/// Starts a command, and lets 30 MiB pass. They are on the disk when this returns.
fn held(s: &Scratch, relay: &Relay, command: &mut Command) -> Process {
    relay.hold_after(30 * MIB);
    let process = Process::spawn(command);
    relay.wait_until_held();
    wait_until("the bytes are written", || {
        let blocks = s.sh(r"find . \( -name '*.part' -o -name '?????*.zip' \) -printf '%b\n'");
        blocks.lines().map(|it| it.parse::<u64>().unwrap() * 512).sum::<u64>() > 28 * MIB
    });
    process
}

fn kill(s: &Scratch, relay: &Relay, command: &mut Command) {
    let process = held(s, relay, command);
    process.signal(Signal::SIGKILL);
    process.wait();
}

/// Runs a command that must succeed, and says how many MiB it took from the server.
#[track_caller]
fn finish(relay: &Relay, command: &mut Command) -> (Finished, u64) {
    let before = relay.passed();
    relay.release();
    let finished = run(command);
    finished.assert_success();
    (finished, (relay.passed() - before) / MIB)
}

fn reboot(s: &Scratch) {
    s.sh(&format!("mv {WORK}/* {WORK}/an-earlier-boot"));
}

#[test]
fn a_kill_a_stop_and_a_failure_keep_what_has_arrived() {
    let (served, sum) = (Served::start(LARGE.clone()), sha256(&LARGE));
    for (signal, options) in [
        (Some(Signal::SIGKILL), &["--sha256", &sum][..]),
        (Some(Signal::SIGTERM), &["--unpack=never"]),
        (None, &["--idle-timeout=3s", "--retry-timeout=0s"]),
    ] {
        let s = Scratch::new();
        let first = held(&s, &served.relay, &mut served.fetching(&s, "model.bin", options));
        signal.inspect(|&signal| first.signal(signal));
        first.wait();
        s.assert_nothing_staged("out");
        let mut second = served.fetching(&s, "model.bin", signal.map_or(&[], |_| options));
        let (second, taken) = finish(&served.relay, second.args(signal.map(|_| "--connections=1")));
        second.assert_stderr_has("resuming with");
        assert!(taken < 18, "{taken} MiB");
        assert!(s.read("out/model.bin") == *LARGE && !s.path(WORK).exists());
    }
}

#[test]
fn after_a_reboot_only_the_parts_that_reached_the_disk_are_kept() {
    let served = Served::start(LARGE.clone());
    let lose_a_page = "dd if=/dev/zero of=$(ls */*.part) bs=4k seek=9 count=1 conv=notrunc";
    for (harm, least, most) in [
        ("true", 8, 18),
        (lose_a_page, 24, 34),
        ("truncate -s 1000 */*.part", 38, 40),
        ("sed -i 's/trainit ranges 1/trainit ranges 2/' */*.ranges", 38, 40),
    ] {
        let s = Scratch::new();
        let mut fetch = served.fetching(&s, "model.bin", &["--connections=1"]);
        kill(&s, &served.relay, &mut fetch);
        reboot(&s);
        s.sh(&format!("cd {WORK}; {harm}"));
        let (_, taken) = finish(&served.relay, &mut fetch);
        assert!((least..=most).contains(&taken), "{harm}: {taken} MiB");
        assert!(s.read("out/model.bin") == *LARGE, "{harm}");
    }
}

#[test]
fn nothing_of_another_version_is_kept() {
    let mut other = LARGE.clone();
    other[5] ^= 1;
    let sum = sha256(&other);
    // With `sha256`, both versions have one id. A server may even keep its tag.
    for (tag, options) in [("2", &[][..]), ("2", &["--sha256", &sum]), ("1", &["--sha256", &sum])] {
        let (s, served) = (Scratch::new(), Served::start(LARGE.clone()));
        let mut fetch = served.fetching(&s, "model.bin", options);
        kill(&s, &served.relay, &mut fetch);
        *served.file.lock().unwrap() = (Arc::new(other.clone()), tag);
        let (second, _) = finish(&served.relay, &mut fetch);
        assert_eq!(second.stderr.contains("resuming"), tag == "1");
        assert!(s.read("out/model.bin") == other);
    }
}

#[test]
fn a_large_file_with_the_wrong_digest_is_fetched_once_and_not_kept() {
    let (s, served) = (Scratch::new(), Served::start(LARGE.clone()));
    run(&mut served.fetching(&s, "model.bin", &["--sha256", &sha256(b"")]))
        .assert_code(65)
        .assert_stderr_has(&format!("its sha256 is {}", sha256(&LARGE)));
    assert!(served.relay.passed() < 41 * MIB && !s.path(WORK).exists());
    s.assert_nothing_staged("out");
}

#[test]
fn a_zip_goes_on_where_it_stopped() {
    let s = Scratch::new();
    s.write("in/a/large", &*LARGE);
    s.sh("cd in; echo b >b; zip -qr0 ../a.zip .");
    let served = Served::start(s.read("a.zip"));
    kill(&s, &served.relay, &mut served.fetching(&s, "a.zip", &[]));
    let (_, taken) = finish(&served.relay, &mut served.fetching(&s, "a.zip", &[]));
    assert!(taken < 18, "{taken} MiB");
    s.assert_same_files("in", "out");
}

#[test]
fn a_checkpoint_goes_on_where_it_stopped_when_restored_or_fetched() {
    let (s, mock, url) = (Scratch::new(), Mock::plain(), "s3://box/run");
    s.write("model", &*LARGE);
    run(mock.aim(&mut job(&s, "a", url, "cp ../model out/model.pt"))).assert_success();
    let relay = Relay::to(mock.url.rsplit(':').next().unwrap().parse().unwrap(), |_| Harm::None);
    for mut command in [job(&s, "b", url, "true"), s.fetching(url, "out")] {
        mock.aim(&mut command).env("AWS_ENDPOINT_URL", &relay.url);
        let first = held(&s, &relay, &mut command);
        first.signal(Signal::SIGTERM);
        first.wait();
        let (second, taken) = finish(&relay, &mut command);
        second.assert_stderr_has("resuming with");
        assert!(taken < 18, "{taken} MiB");
    }
    assert!(s.read("b/out/model.pt") == *LARGE && s.read("out/model.pt") == *LARGE);
    assert_eq!(s.sh("find . -name '*.part*'"), "");
}

#[test]
fn a_far_store_gets_more_connections_up_to_the_bound() {
    let content = Arc::new(vec![7; 100 << 20]);
    for (option, expected) in [(None, 5..=7), (Some("--connections=2"), 2..=2)] {
        let (s, content) = (Scratch::new(), content.clone());
        let (asked, most) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
        let seen = most.clone();
        let web = Web::start(move |request| {
            // All but the first part wait for as many others as may come.
            if !request.header("range").starts_with("bytes=0-") {
                seen.fetch_max(asked.fetch_add(1, SeqCst) + 1, SeqCst);
                let enough = if option.is_some() { 2 } else { 5 };
                wait_until("more are asked for", || seen.load(SeqCst) >= enough);
                asked.fetch_sub(1, SeqCst);
            }
            std::thread::sleep(Duration::from_millis(30));
            Answer::file(request, &content, "1")
        });
        run(s.fetching(&format!("{}/a.bin", web.url), "out").args(option)).assert_success();
        assert!(expected.contains(&most.load(SeqCst)), "{most:?}");
    }
}
