//! Staging as part of a job: shards, and what it leaves in the supervisor.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::kit::Scratch;
use crate::servers::Web;
use crate::support::{Process, Random, run, wait_until};

#[test]
fn shards_are_disjoint_balanced_and_together_the_whole() {
    let s = Scratch::new();
    let mut random = Random(1);
    for index in 0..50 {
        s.write(
            &format!("in/{}/{index}", index % 4),
            vec![1; random.below(100) * random.below(100)],
        );
    }
    s.write("job.yaml", "data: [{source: in, dest: 'share%{node_rank}', shard: true}]");
    run(s.trainit().args(["local", "-n", "3", "-f", "job.yaml", "--", "true"])).assert_success();
    let shares = [0, 1, 2].map(|node| s.files(&format!("share{node}")));
    let all: Vec<_> = shares.iter().flat_map(|share| share.split(' ')).collect();
    assert_eq!(all.len(), 50);
    assert_eq!(BTreeSet::from_iter(all), s.files("in").split(' ').collect());
    let sizes =
        [0, 1, 2].map(|node| s.sh(&format!("cat share{node}/*/* | wc -c")).parse::<u32>().unwrap());
    assert!(sizes.iter().max().unwrap() - sizes.iter().min().unwrap() < 400, "{sizes:?}");

    run(s.fetching("in", "fetched").arg("--shard=1/3")).assert_success();
    s.assert_same_files("share1", "fetched");
    run(s.fetching("in", "fetched").arg("--shard=2/3"))
        .assert_code(2)
        .assert_stderr_has("holds shard 1/3");
}

#[test]
fn nodes_with_different_shards_cannot_share_a_folder_but_later_jobs_can() {
    let s = Scratch::new();
    s.sh("mkdir in; seq 4 | split -l1 - in/");
    s.write("job.yaml", "data: [{source: in, shard: true}]");
    let job = |nodes| run(s.trainit().args(["local", "-n", nodes, "-f", "job.yaml", "--", "true"]));
    job("2").assert_code(2).assert_stderr_has("cannot share a destination");
    job("1").assert_success();
    s.assert_same_files("in", "data");
}

#[test]
fn bad_data_keeps_training_from_starting() {
    let s = Scratch::new();
    s.sh("seq 99999 >x; tar -czf whole x; head -c 9000 whole >cut.tgz");
    run(s.trainit().args(["--data=cut.tgz", "--", "touch", "started"]))
        .assert_code(65)
        .assert_stderr_has("cut.tgz");
    assert!(!s.path("started").exists());
}

#[test]
fn staging_leaves_neither_threads_nor_memory_behind() {
    let s = Scratch::new();
    s.write("t/big", Random(2).bytes(1 << 20).repeat(40));
    s.sh("seq 500 | split -a4 -l1 - t/; tar -C t -c . | zstd -1 >a.tar.zst; tar -C t -cf a.tar .");
    let web = Web::serving(s.read("a.tar"));
    let private_kib = |args: &[&str]| {
        let script = "echo supervisor $PPID; exec sleep 999";
        let job = Process::spawn(s.trainit().args(args).args(["--", "sh", "-c", script]));
        let folder = format!("/proc/{}", job.wait_for("supervisor").rsplit(' ').next().unwrap());
        wait_until("staging's threads have ended", || {
            let mut threads = std::fs::read_dir(format!("{folder}/task")).unwrap().flatten();
            let name = |path: PathBuf| std::fs::read(path.join("comm")).unwrap_or_default();
            threads.all(|thread| !name(thread.path()).starts_with(b"data"))
        });
        let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
        let kib = status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap();
        kib.parse::<u64>().unwrap()
    };
    let kib = private_kib(&["--data=a.tar.zst", &format!("--data=web={}/a.tar", web.url)]);
    let usual = private_kib(&["--output=absent=unused"]);
    assert!(kib < usual + 3072, "{kib} KiB, not {usual}");
}
