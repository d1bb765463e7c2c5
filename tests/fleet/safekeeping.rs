//! The fleet removes nothing that is not its own, and trusts nothing that has gone.

use crate::site::{Site, assert_rows, row};

const SAVE_AND_BLOCK_THE_STORE: &str =
    "mkdir out; echo weights >out/model; rm -rf /var/tmp/store; touch /var/tmp/store";

#[test]
fn delete_spares_what_a_step_only_moved_and_data_that_others_staged() {
    let site = Site::new(1);
    site.write("ours", "");
    site.write("theirs", "");
    site.job(
        1,
        "data: [code=/shared/work/ours, pool=/shared/work/ours]\n\
         setup: [{run: touch built, dir: code}, 'test -e moved || mv notes moved']\nfleet: {dir: w}",
    );
    site.on(
        0,
        "su ada -c 'mkdir ~/w; cd ~/w; touch notes; trainit fetch /shared/work/theirs pool'",
    );
    site.fleet("init -f job.yaml").assert_success();

    site.on(0, "rm /home/ada/w/code/*");
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["changed restored code, ran 2"]);
    assert_eq!(site.on(0, "ls /home/ada/w/code"), "built\nours\n");

    site.fleet("delete -f job.yaml").assert_success().assert_stdout_has("left pool");
    assert_eq!(site.on(0, "cd /home/ada/w; ls . pool"), ".:\nmoved\npool\n\npool:\nours\ntheirs\n");
}

#[test]
fn a_working_folder_with_the_only_copy_of_the_results_is_kept() {
    let site = Site::new(1);
    site.write("scripts/train", format!("#!/bin/sh\n{SAVE_AND_BLOCK_THE_STORE}"));
    for (rest, code) in [("fleet: {collect: modle}", 0), ("output: [out=/var/tmp/store/out]", 65)] {
        site.job(1, rest);
        site.on(0, "rm -f /var/tmp/store");
        let described =
            row(site.fleet("run -f job.yaml --scripts=scripts ./train").assert_code(code), "node1");
        let (_, kept) = described.split_once("kept ").unwrap();
        assert_eq!(site.on(0, &format!("cat {kept}/out/model")), "weights\n");
    }
}

#[test]
fn delete_spares_a_repository_that_a_step_made_and_the_user_committed_to() {
    let site = Site::new(1);
    site.job(1, "setup: ['git init -q used; git init -q unused']\nfleet: {dir: w}");
    site.fleet("init -f job.yaml").assert_success();
    let git = "git -C ~/w/used -c user.name=ada -c user.email=ada@localhost";
    site.on(0, &format!("su ada -c '{git} commit -q --allow-empty -m mine'"));
    site.fleet("delete -f job.yaml").assert_success();
    assert_eq!(
        site.on(0, &format!("ls /home/ada/w; su ada -c '{git} log --format=%s'")),
        "used\nmine\n"
    );
}

#[test]
fn products_with_the_same_pattern_do_not_replace_each_other() {
    let site = Site::new(1);
    site.write("a/dist/a.whl", "");
    site.write("b/dist/b.whl", "");
    let entry = |dir| format!("{{dir: {dir}, products: dist/*.whl, dest: wheels}}");
    site.job(1, &format!("fleet: {{dir: w, build: [{}, {}]}}", entry("a"), entry("b")));
    site.fleet("init -f job.yaml").assert_success();
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["unchanged"]);
    assert_eq!(site.on(0, "ls /home/ada/w/wheels"), "a.whl\nb.whl\n");
}

#[test]
fn the_later_source_still_wins_when_an_earlier_one_is_added() {
    let site = Site::new(1);
    site.write("base/both", "base");
    site.write("overlay/both", "overlay");
    for first in ["", "./data=/shared/work/base, "] {
        let overlay = "{source: /shared/work/overlay, overlay: true}";
        site.job(1, &format!("data: [{first}{overlay}]\nfleet: {{dir: w}}"));
        site.fleet("init -f job.yaml").assert_success().assert_lacks("earlier source");
        assert_eq!(site.on(0, "cat /home/ada/w/data/both"), "overlay");
    }
}

#[test]
fn the_shards_are_dealt_again_when_the_job_gains_a_host() {
    let site = Site::new(2);
    site.write("parts/a", "");
    site.write("parts/b", "");
    for (hosts, share) in [(1, "a\nb\n"), (2, "a\n")] {
        site.job(hosts, "data: [{source: /shared/work/parts, shard: true}]\nfleet: {dir: w}");
        site.fleet("init -f job.yaml").assert_success();
        assert_eq!(site.on(0, "ls /home/ada/w/data"), share);
    }
    site.fleet("run -f job.yaml --detach sleep 600").assert_success();
    site.job(
        1,
        "data: [{source: /shared/work/parts, shard: true, unpack: never}]\nfleet: {dir: w}",
    );
    site.fleet("init -f job.yaml").assert_code(2).assert_stderr_has("reads other data in");
}

#[test]
fn a_record_that_could_not_be_collected_outlives_the_next_run_and_delete() {
    let site = Site::new(2);
    site.job(2, "command: [echo, precious]\nfleet: {dir: w}");
    site.write("trainit-runs", "a file is in the way");
    for command in ["run", "run", "delete"] {
        site.fleet(&format!("{command} -f job.yaml"))
            .assert_code(75)
            .assert_stderr_has("the hosts keep the run");
    }
    site.fleet("delete -f job.yaml --only=node1")
        .assert_success()
        .assert_stdout_has("kept /home/ada/w/job-");
    assert_eq!(site.on(0, "cat /home/ada/w/job-*/trainit-record/*/logs/*stdout*"), "precious\n");
    site.shell("rm trainit-runs");
    site.fleet("stop -f job.yaml").assert_success();
    assert_eq!(site.results().len(), 1);
}

#[test]
fn a_host_that_was_lost_keeps_the_results_that_it_could_not_upload() {
    let site = Site::new(2);
    site.write(
        "scripts/train",
        format!("#!/bin/sh\n{SAVE_AND_BLOCK_THE_STORE}; echo saved; exec sleep 600"),
    );
    site.job(2, "output: ['out=/var/tmp/store/%{node_rank}']\nfleet: {dir: w}");
    let running = site.start(&["run", "-f", "job.yaml", "--scripts=scripts", "./train"]);
    running.wait_for_count("saved", 2);
    site.on(1, "kill -KILL $(ps -o ppid= -p $(pgrep -f '__fleet [a]gent'))");
    running.wait().assert_code(75);
    site.assert_hosts_are_idle();
    site.fleet("stop -f job.yaml").assert_success();
    assert_eq!(site.on(1, "cat /home/bob/w/job-*/out/model"), "weights\n");
}

#[test]
fn a_record_that_a_power_cut_left_empty_does_not_block_the_next_run() {
    let site = Site::new(1);
    site.job(1, "command: [echo, precious]\nfleet: {dir: w}");
    site.fleet("run -f job.yaml --detach").assert_success();
    site.assert_hosts_are_idle();
    site.on(0, "truncate -s 0 /home/ada/w/.trainit-fleet/node1/jobs/job-*/record/*/node.json");
    site.fleet("run -f job.yaml").assert_success().assert_stderr_has("node.json");
    assert_eq!(site.shell("cat trainit-runs/*/*/logs/*stdout*"), "precious\nprecious\n");
}
