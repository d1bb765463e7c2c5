//! Nodes that write the same paths, each on its own disk or all in one folder.

use crate::bucket::site_on;
use crate::site::Site;
use crate::support::{Minio, need, path_with};
use crate::{each, saves};

#[test]
fn each_node_gets_its_own_bytes_back_and_a_new_node_the_leaders() {
    let site = Site::new();
    site.run("a b", "", "put step-1/state node$NODE");
    for disks in ["a b c", "d e f"] {
        site.run(disks, "", "");
        let trees = Vec::from_iter(disks.split(' ').map(|disk| site.dir(disk)));
        assert_eq!(trees, ["step-1/state=node0", "step-1/state=node1", "step-1/state=node0"]);
    }
    assert!(site.latest().starts_with("step-1/state=node0"));
    assert!(site.plain_files().starts_with("step-1/state=node0"));
}

#[test]
fn each_node_gets_its_newest_bytes_of_a_file_that_all_overwrite() {
    let site = Site::new();
    site.run("a b", "", "put state.pt same");
    site.run("c d", "", "put state.pt second$NODE");
    site.run("a b", "", "test $(cat out/state.pt) = second$NODE; put state.pt third");
    site.run("c d", "", "");
    assert_eq!([site.dir("c"), site.dir("d")], ["state.pt=third", "state.pt=third"]);
}

#[test]
fn what_only_the_leader_writes_anew_replaces_the_workers_restored_copy() {
    let site = Site::new();
    for version in 1..=2 {
        site.run("a b", "", &format!("[ $RANK = 1 ] || put model.pt {version}"));
    }
    site.run("a b", "", "");
    assert_eq!(site.dir("b"), "model.pt=2");
}

#[test]
fn equal_bytes_at_one_path_are_uploaded_once() {
    let minio = Minio::start();
    let (site, relay) = site_on(&minio);
    assert_eq!(relay.uploads.mib_during(|| site.run("a b c", "", "fill step-1/model 1024")), 1);
    site.run("d e f", "", "");
    assert_eq!(site.dir("f"), "step-1/model=x*1024K");
}

/// Each node has a mount of its own, so that it hears nothing of the others' writes.
fn share_through_fuse(site: &mut Site, volumes: &[&str]) {
    site.set_env("PATH", path_with(&need("bindfs")).display());
    site.mount(&format!(
        "for volume in {}; do for node in 0 1; do
             mkdir -p $volume $volume$node; bindfs -f $volume $volume$node &
             until mountpoint -q $volume$node; do sleep 0.05; done
         done; done",
        volumes.join(" ")
    ));
}

#[test]
fn in_a_shared_folder_each_file_moves_once() {
    let minio = Minio::start();
    let (plain, mut mounted) = (site_on(&minio), site_on(&minio));
    share_through_fuse(&mut mounted.0, &["a", "b"]);
    each([(plain, "a a", "b b"), (mounted, "a0 a1", "b0 b1")], |((site, relay), old, new)| {
        let job = site.start(old, "");
        let sent = relay.uploads.mib_during(|| {
            job.on_all("fill step-1/rank$RANK 1024 $RANK");
            job.wait_until_safe("step-1");
            job.end()
        });
        assert_eq!(sent, 2);
        assert_eq!(relay.downloads.mib_during(|| site.run(old, "", "")), 0);
        assert_eq!(relay.downloads.mib_during(|| site.run(new, "", "")), 2);
        assert_eq!(site.dir("b"), "step-1/rank0=0*1024K step-1/rank1=1*1024K");
    });
}

#[test]
fn in_a_shared_folder_another_nodes_open_file_holds_up_the_save_and_is_torn_at_its_death() {
    let mut mounted = Site::new();
    share_through_fuse(&mut mounted, &["a"]);
    each([(Site::new(), "a a"), (mounted, "a0 a1")], |(site, disks)| {
        let mut job = site.start(disks, "--max-restarts 1");
        job.commit(1);
        job.on(1, "mkdir out/step-2; exec 5>out/step-2/rank1; echo 2 >&5");
        job.on(0, "part 2");
        crate::outlast_the_quiet();
        assert_eq!(job.commits(), 1);
        job.tell(1, "kill -9 $$");
        assert_eq!(job.next_attempt(), "out/step-1");
        assert_eq!(site.dir("a"), saves(&[1], 2));
        job.on(1, "rm -r out/step-1");
        job.commit(2);
        job.end();
        assert_eq!(site.latest(), saves(&[2], 2));
    });
}

#[test]
fn a_job_moves_between_shared_and_separate_folders() {
    let site = Site::new();
    site.train("a a b", "", &[1]);
    site.train("c d e", "", &[2]);
    site.train("f f f", "", &[3]);
    site.train("b a a", "", &[]);
    for disk in ["a", "b", "f"] {
        assert_eq!(site.dir(disk), saves(&[1, 2, 3], 3));
    }
}

#[test]
fn each_node_goes_on_with_its_own_log() {
    let site = Site::new();
    site.run("a b", "", "part 1; echo first$NODE >>out/train.log");
    site.run("c d", "", "part 2; echo second$NODE >>out/train.log");
    site.run("a b", "", "");
    assert_eq!(
        site.sh("cat a/out/train.log b/out/train.log | xargs"),
        "first0 second0 first1 second1"
    );
}
