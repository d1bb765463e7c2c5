//! What moves, and what the script may do meanwhile.

use std::time::Duration;

use crate::bucket::site_on;
use crate::site::Site;
use crate::support::{Minio, Signal, wait_until};
use crate::{each, saves};

#[test]
fn only_what_changed_is_uploaded_and_only_what_is_lacking_is_fetched() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let sent = |disks, script| relay.uploads.mib_during(|| site.run(disks, "", script));
    let fetched = |disks| relay.downloads.mib_during(|| site.run(disks, "", ""));
    assert_eq!(sent("a b", "fill step-1/rank$RANK 1024 $RANK"), 2);
    assert_eq!(fetched("a b"), 2, "each lacks the other's file");
    assert_eq!(fetched("a b"), 0);
    assert_eq!(sent("c d", "fill step-2/rank$RANK 2048 $RANK"), 4);
    assert_eq!(fetched("a"), 4);
    site.sh("rm a/out/step-1/rank1");
    assert_eq!(fetched("a"), 1);
    assert_eq!(site.dir("a"), site.latest());
    assert_eq!(site.dir("a").split(' ').count(), 4);
}

#[test]
fn a_save_under_a_name_of_its_own_is_plain_files_for_other_tools() {
    let minio = Minio::start();
    let (site, _) = site_on(&minio);
    site.train("a b", "", &[1, 2]);
    let (all, dest) = (site.url.clone().unwrap() + "/*", site.path("copy/"));
    minio.s5cmd(&["cp", &all, dest.to_str().unwrap()]).assert_success();
    assert_eq!(crate::site::tree(&dest), saves(&[1, 2], 2));
}

/// With these, the second file of a save is read only when the first has gone up.
const ONE_BY_ONE: &str = "--connections 1 --keep-checkpoints all";

fn two_files(folder: &str, letter: char) -> String {
    format!(
        "for n in 0 1; do fill {folder}/__0_$n.distcp 1024 {letter}; done
         put {folder}/.metadata {letter}"
    )
}

#[test]
fn a_save_that_is_rotated_away_during_its_upload_still_arrives() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let job = site.start("a", ONE_BY_ONE);
    relay.uploads.hold(b'x');
    job.on(0, &two_files("step-1", 'x'));
    let first = site.dir("a");
    relay.uploads.wait_until_held();
    job.on(0, "rm -r out/step-1");
    relay.uploads.release();
    job.wait_until_safe("step-1");
    assert_eq!(site.latest(), first);
    job.end();
}

#[test]
fn neither_a_marker_nor_a_manifest_overtakes_another_nodes_file() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let job = site.start("a b", "");
    relay.uploads.hold(b'1');
    job.on_all("fill step-1/rank$RANK 512 $RANK");
    job.on(0, "mark 1");
    let folder = site.url.as_ref().unwrap().rsplit('/').next().unwrap();
    let stored =
        || Vec::from_iter(minio.list(folder).into_iter().filter(|it| !it.contains("pending")));
    wait_until("the leader's file is there", || stored().contains(&"step-1/rank0".into()));
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(stored(), ["step-1/rank0"]);
    relay.uploads.release();
    job.end();
    assert_eq!(stored().len(), 4);
}

#[test]
fn saves_that_outpace_the_uploads_are_skipped_and_the_newest_arrives() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let job = site.start("a", "--log-level debug");
    relay.uploads.hold(b'1');
    for step in 1..=4 {
        let rotate = format!("rm -rf out/step-{}", step - 1);
        job.on(0, &format!("fill step-{step}/rank0 1024 {step}; mark {step}; {rotate}"));
        job.wait_until_whole(&format!("step-{step}"));
        relay.uploads.wait_until_held();
    }
    relay.uploads.release();
    job.wait_until_safe("step-4");
    job.end();
    assert_eq!(job.commits(), 2);
    assert_eq!(site.generation(1), "step-1/.metadata=1 step-1/rank0=1*1024K");
    assert_eq!(site.latest(), "step-4/.metadata=4 step-4/rank0=4*1024K");
}

#[test]
fn an_upload_whose_file_is_overwritten_is_abandoned_and_later_ones_copy_first() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    let job = site.start("a", ONE_BY_ONE);
    let save = |letter| {
        job.on(0, &two_files("last", letter));
        site.dir("a")
    };
    // Every upload is overtaken by a save, and yet the store has to move on.
    relay.uploads.hold(b'a');
    save('a');
    relay.uploads.wait_until_held();
    let second = save('b');
    relay.uploads.hold(b'b');
    relay.uploads.wait_until_held();
    let last = save('c');
    relay.uploads.release();
    job.end()[0].assert_stderr_has("overwritten during its upload");
    assert_eq!(job.commits(), 2);
    assert_eq!([site.generation(1), site.latest()], [second, last]);
}

#[test]
fn copying_first_never_takes_the_room_of_the_next_save() {
    let minio = Minio::start();
    let (mut site, relay) = site_on(&minio);
    // It holds a save and a copy, or two saves, but not all three.
    site.mount("mkdir -p a/out; mount -t tmpfs -o size=5000k none a/out");
    let job = site.start("a", ONE_BY_ONE);
    relay.uploads.hold(b'a');
    job.on(0, &two_files("last", 'a'));
    relay.uploads.wait_until_held();
    job.on(0, &two_files("last", 'b'));
    relay.uploads.hold(b'b');
    relay.uploads.wait_until_held();
    job.on(0, &format!("{}; rm -r out/last; mv out/last.tmp out/last", two_files("last.tmp", 'c')));
    relay.uploads.release();
    job.end()[0].assert_stderr_has("overwritten during its upload");
    assert_eq!(site.latest(), site.dir("a"));
}

#[test]
fn no_node_exits_until_the_last_generation_is_committed() {
    let minio = Minio::start();
    each([0, 143], |code| {
        let (site, relay) = site_on(&minio);
        let job = site.start("a b", "--grace 1s");
        relay.uploads.hold(b'1');
        job.on_all("trap 'fill step-1/rank$RANK 512 $RANK; trap - EXIT; exit 0' TERM EXIT");
        match code {
            0 => job.let_ranks_exit(),
            _ => job.nodes[1].signal(Signal::SIGTERM),
        }
        relay.uploads.wait_until_held();
        // The grace period is the ranks', and does not cut the upload off.
        std::thread::sleep(Duration::from_secs(2));
        assert!(job.nodes.iter().all(|node| node.is_running()));
        relay.uploads.release();
        job.ends_with(code, "");
        assert_eq!(site.latest(), "step-1/rank0=0*512K step-1/rank1=1*512K");
    });
}

#[test]
fn results_go_to_their_own_url_beside_the_checkpoints() {
    // They may come from a folder of their own, from the same one, or from one around it.
    let cases = [("final", "model=1"), ("out", "step-1/.metadata=1"), (".", "final/model=1")];
    each(cases, |(dir, file)| {
        let site = Site::new();
        let job = site.start("a", &format!("--output {dir}={}", site.path("results").display()));
        job.commit(1);
        job.on(0, "mkdir final; echo 1 >final/model");
        job.end();
        let results = crate::site::tree(&site.path("results"));
        assert!(results.starts_with(file), "{results}");
        assert_eq!(site.sh("find results -name '*ledger*'"), "");
        assert_eq!(site.latest(), saves(&[1], 1));
    });
}
