//! A checkpoint folder that is a volume of its own, and one that is too small.

use crate::site::Site;
use crate::{each, saves};

/// Each disk's checkpoint folder is a volume of so many KiB.
fn with_volumes(volumes: &[(&str, u32)]) -> Site {
    let mut site = Site::new();
    let mounts = volumes.iter().map(|(disk, kib)| {
        format!("mkdir -p {disk}/out; mount -t tmpfs -o size={kib}k none {disk}/out\n")
    });
    site.mount(&String::from_iter(mounts));
    site
}

/// Three saves, each with 1 MiB from each of three ranks.
fn store_three_saves(site: &Site) {
    let job = site.start("big0 big1 big2", "");
    for step in 1..=3 {
        job.on_all(&format!("fill step-{step}/rank$RANK 1024 $RANK"));
        job.on(0, &format!("mark {step}"));
        job.wait_until_safe(&format!("step-{step}"));
    }
    job.end();
}

fn large_files(site: &Site, disk: &str) -> String {
    site.sh(&format!("cd {disk}/out; ls -d */rank* | xargs"))
}

const NEWEST: &str = "step-3/rank0 step-3/rank1 step-3/rank2";

#[test]
fn on_a_mount_point_torn_files_are_hidden_inside_and_never_uploaded() {
    let site = with_volumes(&[("a", 1024), ("b", 1024)]);
    let mut job = site.start("a", "--max-restarts 1");
    job.commit(1);
    job.tell(0, "put step-2/rank0 cut-off; exit 1");
    assert_eq!(job.next_attempt(), "out/step-1");
    assert_eq!(site.sh("ls -A a/out | xargs"), ".trainit-checkpoint step-1");
    assert_eq!(site.sh("grep -rh cut-off a/out/.trainit-checkpoint/torn"), "cut-off");
    job.commit(2);
    // The bookkeeping goes too, as it does for a script that empties its folder.
    job.on(0, "find out -mindepth 1 -delete");
    job.commit(3);
    job.end();
    assert_eq!(site.sh("grep -rlE 'cut-off|ledger' store || true"), "");
    for disk in ["a", "b"] {
        assert_eq!(site.start(disk, "").resumes_from, "out/step-3");
        assert_eq!(site.dir(disk), saves(&[3], 1));
    }
}

#[test]
fn a_small_disk_gets_the_newest_save_or_its_own_part_and_the_rest_is_not_deleted() {
    let site = with_volumes(&[("b", 5000), ("c", 2700)]);
    store_three_saves(&site);
    let stored = site.latest();
    let job = site.start("a b c", "");
    assert_eq!(job.resumes_from, "out/step-3");
    assert_eq!(site.dir("a"), stored);
    assert_eq!(large_files(&site, "b"), NEWEST);
    assert_eq!(large_files(&site, "c"), "step-3/rank0 step-3/rank2");
    job.commit(4);
    let ended = job.end();
    ended[0].assert_lacks("restoring only");
    ended[1].assert_stderr_has("restoring only the newest save");
    ended[2].assert_stderr_has("restoring only this node's and the leader's files");
    assert_eq!(site.latest(), format!("{stored} {}", saves(&[4], 3)));
}

#[test]
fn the_job_file_can_ask_for_less_and_the_rest_is_not_deleted() {
    let own = ["step-3/rank0", "step-3/rank0 step-3/rank1", "step-3/rank0 step-3/rank2"];
    each([("newest", [NEWEST; 3]), ("own", own)], |(scope, files)| {
        let mut site = Site::new();
        store_three_saves(&site);
        let stored = site.latest();
        site.describe_saves(&format!("restore: {scope}"));
        let job = site.start("a b c", "--keep-checkpoints 1");
        assert_eq!(["a", "b", "c"].map(|disk| large_files(&site, disk)), files);
        job.commit(4);
        assert_eq!(site.latest(), format!("{stored} {}", saves(&[4], 3)));
        // Rotation takes the whole save, also the files that this node never got.
        job.on(0, "rm -r out/step-3");
        job.commit(5);
        job.end();
        assert!(!site.latest().contains("step-3"), "{}", site.latest());
    });
}

#[test]
fn a_disk_too_small_for_any_restore_is_an_error_on_every_node_and_nothing_is_lost() {
    let site = with_volumes(&[("b", 1500)]);
    store_three_saves(&site);
    let stored = site.latest();
    let ended = site.spawn("a b c", "").is_refused(75, "the disk is too small");
    ended[1].assert_stderr_has("larger volume");
    assert_eq!(site.latest(), stored);
    assert_eq!(site.start("a d c", "").resumes_from, "out/step-3");
}

#[test]
fn a_torn_save_does_not_fill_the_disk_that_the_next_one_needs() {
    let site = with_volumes(&[("a", 2700)]);
    let mut job = site.start("a", "--max-restarts 2");
    job.on(0, "fill step-1/rank0 1024; mark 1");
    job.wait_until_safe("step-1");
    for _ in 0..2 {
        job.on(0, "fill step-2/rank0 1000; exec 5>>out/step-2/rank0");
        job.tell(0, "exit 1");
        assert_eq!(job.next_attempt(), "out/step-1");
    }
    job.on(0, "fill step-2/rank0 1024; mark 2");
    job.wait_until_safe("step-2");
}

#[test]
fn rotation_frees_the_space_of_what_has_been_uploaded() {
    let site = with_volumes(&[("a", 3700), ("b", 3700)]);
    let job = site.start("a b", "");
    for step in 1..=6 {
        job.on_all(&format!("fill step-{step}/rank$RANK 1024 $RANK"));
        job.on(0, &format!("mark {step}; rm -rf out/step-{}", step - 1));
        job.wait_until_safe(&format!("step-{step}"));
    }
    job.end();
}

#[test]
fn a_restart_gets_past_a_disk_that_the_torn_save_has_filled() {
    let site = with_volumes(&[("a", 2700)]);
    let mut job = site.start("a", "--max-restarts 1");
    job.commit(1);
    job.tell(0, "mkdir out/step-2; exec 5>out/step-2/rank0; cat /dev/zero >&5");
    assert_eq!(job.next_attempt(), "out/step-1");
    job.commit(2);
    job.end();
}
