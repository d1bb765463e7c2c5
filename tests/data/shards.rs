//! What counts as data, in a source and in a node's share of it.

use crate::kit::Scratch;
use crate::support::run;

/// As Spark leaves a folder while a task and a copy are under way.
const LITTER: &str =
    "mkdir -p in/_temporary/0/task; cd in; touch _SUCCESS; echo c | tee ._SUCCESS.crc >.part-0.crc
    seq 99999 | tee _temporary/0/task/part-7 >part-8._COPYING_; cd ..";

fn share(s: &Scratch, index: u32, count: u32) -> String {
    let dest = format!("{index}of{count}");
    run(s.fetching("in", &dest).arg(format!("--shard={index}/{count}"))).assert_success();
    s.files(&dest)
}

#[test]
fn markers_and_half_written_files_are_no_data() {
    let s = Scratch::new();
    s.sh(LITTER);
    s.fetch("in", "out").assert_code(65).assert_stderr_has("no files with data");
    s.sh("seq 9 >in/part-0");
    s.fetch("in", "out").assert_success().assert_stderr_has("half-written");
    assert_eq!(s.files("out"), "._SUCCESS.crc .part-0.crc _SUCCESS part-0");
    assert!(!s.path("out/_temporary").exists());
}

#[test]
fn every_node_fails_if_one_would_get_no_data() {
    let s = Scratch::new();
    s.sh(&format!("{LITTER}; seq 999 | tee in/part-0 >in/part-1; touch in/part-2"));
    for shard in ["0/3", "1/3", "2/3"] {
        run(s.fetching("in", "out").args(["--shard", shard]))
            .assert_code(65)
            .assert_stderr_has("2 files with data for 3 shards");
        assert!(!s.path("out").exists());
    }
    s.write("job.yaml", "data: [{source: in, dest: 'share%{node_rank}', shard: true}]");
    run(s.trainit().args(["local", "-n", "3", "-f", "job.yaml", "--", "touch", "started"]))
        .assert_code(65);
    assert!(!s.path("started").exists());
}

#[test]
fn a_marker_never_takes_the_place_of_data() {
    let s = Scratch::new();
    s.sh("mkdir in; cd in; truncate -s 128000 big; truncate -s 1008 .big.crc; echo a >small");
    assert_eq!([0, 1].map(|index| share(&s, index, 2)), ["big", ".big.crc small"]);
    s.sh("echo >in/tiny");
    assert_eq!([0, 1, 2].map(|index| share(&s, index, 3)), ["big", "small", ".big.crc tiny"]);
}

#[test]
fn large_files_that_are_no_data_do_not_skew_the_deal() {
    let s = Scratch::new();
    s.sh(&format!("{LITTER}; seq 999 >in/x.crc; for n in 0 1 2 3; do seq 99 >in/part-$n; done"));
    for index in 0..2 {
        assert_eq!(
            share(&s, index, 2).split(' ').filter(|name| name.starts_with("part-")).count(),
            2
        );
    }
}

/// These are the shares of version 0.1.0, which would otherwise be fetched again.
#[test]
fn a_deal_that_feeds_every_node_stays_as_it_was() {
    let s = Scratch::new();
    s.sh("mkdir in; cd in; touch _SUCCESS; truncate -s 128000 a b; truncate -s 1008 .a.crc; truncate -s 500 c d");
    assert_eq!([0, 1].map(|index| share(&s, index, 2)), [".a.crc a", "_SUCCESS b c d"]);
}
