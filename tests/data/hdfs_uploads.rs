//! Uploads to a real HDFS, natively, over WebHDFS and through the `hadoop` command.

use std::process::Command;
use std::time::Duration;

use crate::hdfs::site;
use crate::kit::Scratch;
use crate::servers::{Harm, Relay};
use crate::support::{Hdfs, Process, Random, run, unique};

pub const MANY_JVMS: Duration = Duration::from_secs(400);

/// `client` is `web` or a value of `TRAINIT_HDFS_CLIENT`.
fn cluster_for(client: &str) -> &'static Hdfs {
    if client == "web" { Hdfs::with_web() } else { Hdfs::shared() }
}

fn job(s: &Scratch, hdfs: &Hdfs, client: &str, url: &str, script: &str) -> Command {
    let (url, client) =
        if client == "web" { (hdfs.web(url), "auto") } else { (url.into(), client) };
    let mut job = s.trainit();
    job.args(["--output", &format!("out={url}"), "--", "sh", "-c", script]);
    job.env("TRAINIT_HDFS_CLIENT", client).envs(hdfs.variables());
    job.env("HADOOP_USER_NAME", "guest");
    job
}

/// A new folder that anyone may write to.
pub fn open_folder(hdfs: &Hdfs) -> (String, String) {
    let path = format!("/{}", unique("trainit-open"));
    hdfs.client().mkdirs(&path, 0o777, true).unwrap();
    (format!("{}{path}", hdfs.url), path)
}

pub fn everything_in(hdfs: &Hdfs, folder: &str) -> Vec<String> {
    let found = hdfs.client().list_status(folder, true).unwrap();
    found.into_iter().map(|status| status.path[folder.len() + 1..].into()).collect()
}

fn keeps_everything_and_sends_only_changes(client: &str) {
    let (s, hdfs) = (Scratch::new(), cluster_for(client));
    let (url, path) = open_folder(hdfs);
    let url = format!("{url}/new/run [1]");
    // A DataNode closes only a few files at a time.
    let count = if client == "web" { 20 } else { 200 };
    for index in 0..count {
        s.write(&format!("out/d{}/f{}", index % 2, index / 2), index.to_string());
    }
    for name in ["a {b,c}*é%41 +#", "a", ".a.crc", "same", "empty"] {
        s.write(&format!("out/{name}"), if name == "empty" { "" } else { "old" });
    }
    s.sh("find out -type f -exec touch -d @1600000000 {} +");
    // Each start of the command leaves a line.
    let real = hdfs.hadoop.join("bin/hadoop");
    let starts = s.path("starts");
    s.write("home/bin/hadoop", format!("#!/bin/sh\necho >>{starts:?}\nexec {real:?} \"$@\"\n"));
    s.sh("chmod +x home/bin/hadoop; : >starts");
    let upload = |script| {
        let mut job = job(&s, hdfs, client, &url, script);
        Process::spawn(job.env("HADOOP_HOME", s.path("home"))).deadline(MANY_JVMS).wait()
    };
    upload("true").assert_success().assert_lacks("retrying");
    assert!(s.read("starts").len() < if client == "hadoop" { 40 } else { 1 });
    s.fetch(&url, "back").assert_success();
    s.assert_same_files("out", "back");
    assert_eq!(s.sh("find back/* -type f -printf '%Ts\n' | sort -u"), "1600000000");

    // Neither the size nor the time shows this change.
    upload("printf new >out/same; touch -d @1600000000 out/same")
        .assert_success()
        .assert_stderr_has("1 file,")
        .assert_stderr_has(&format!("{} unchanged", count + 4));
    s.fetch(&url, "back").assert_success();
    s.assert_same_files("out", "back");
    let stored = everything_in(hdfs, &path);
    assert!(
        !stored.iter().any(|name| name.contains(".trainit") || name.contains("COPYING")),
        "{stored:?}"
    );

    upload(": >out/same; exit 3").assert_code(3);
    let copies = everything_in(hdfs, &path).into_iter().filter(|name| name.ends_with("same"));
    let read =
        |name| std::io::read_to_string(hdfs.client().read(&format!("{path}/{name}")).unwrap());
    let mut contents: Vec<_> = copies.map(|name| read(name).unwrap()).collect();
    contents.sort();
    assert_eq!(contents, ["", "new"]);
}

fn lasting_errors_are_not_retried(client: &str) {
    let (s, hdfs) = (Scratch::new(), cluster_for(client));
    let (url, path) = open_folder(hdfs);
    let refused = |below: &str, code, cause: &str| {
        run(&mut job(&s, hdfs, client, &format!("{url}/{below}"), "touch trained"))
            .assert_code(code)
            .assert_stderr_has(cause)
            .assert_lacks("retrying");
        assert!(!s.path("trained").exists());
    };
    hdfs.write(&format!("{path}/file"), b"x");
    for folder in ["closed", "full", "taken/folder"] {
        let mode = if folder == "closed" { 0o755 } else { 0o777 };
        hdfs.client().mkdirs(&format!("{path}/{folder}"), mode, true).unwrap();
    }
    hdfs.client().set_permission(&format!("{path}/taken"), 0o777).unwrap();
    let mut admin = Command::new(hdfs.hadoop.join("bin/hadoop"));
    admin.args(["org.apache.hadoop.hdfs.tools.DFSAdmin", "-fs", &hdfs.url, "-setSpaceQuota", "9"]);
    run(admin.arg(format!("{path}/full"))).assert_success();
    let before = everything_in(hdfs, &path);
    refused("file", 2, "file");
    refused("file/below", 2, "file");
    refused("closed/run", 2, "user=guest");
    if client == "web" {
        // This Hadoop's DataNode hides the cause, and reports success.
        let mut full = job(&s, hdfs, client, &format!("{url}/full/run"), "true");
        run(full.env("TRAINIT_RETRY_TIMEOUT", "1ms")).assert_code(75).assert_stderr_has("quota");
    } else {
        refused("full/run", 75, "quota");
    }
    refused("a:b", 2, "`:`");
    run(&mut job(&s, hdfs, client, &format!("{url}/un/used"), "exit 3")).assert_code(3);
    assert_eq!(everything_in(hdfs, &path), before);

    let long = "n".repeat(255);
    let script = format!("mkdir out; cd out; touch good 12:00 folder {long}");
    run(&mut job(&s, hdfs, client, &format!("{url}/taken"), &script))
        .assert_code(2)
        .assert_stderr_has("12:00")
        .assert_stderr_has("`folder`")
        .assert_lacks("retrying");
    let mut stored = everything_in(hdfs, &format!("{path}/taken"));
    stored.retain(|name| *name != long);
    assert_eq!(stored, ["folder", "good"]);
}

#[test]
fn the_native_client_keeps_everything_and_sends_only_changes() {
    keeps_everything_and_sends_only_changes("auto");
}

#[test]
#[ignore = "heavy: many JVMs"]
fn the_command_keeps_everything_and_sends_only_changes() {
    keeps_everything_and_sends_only_changes("hadoop");
}

#[test]
fn webhdfs_keeps_everything_and_sends_only_changes() {
    keeps_everything_and_sends_only_changes("web");
}

#[test]
fn webhdfs_does_not_retry_lasting_errors() {
    lasting_errors_are_not_retried("web");
}

#[test]
fn the_native_client_keeps_the_times_of_folders() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    let (url, path) = open_folder(hdfs);
    let script = "mkdir -p out/a/b out/empty; touch out/a/b/f; \
                  touch -d @1600000000 out/a; touch -d @1500000000 out/a/b";
    run(&mut job(&s, hdfs, "auto", &url, script)).assert_success();
    let status = |name| hdfs.client().get_file_info(&format!("{path}/{name}")).unwrap();
    let seconds = ["a", "a/b"].map(|name| status(name).modification_time / 1000);
    assert_eq!(seconds, [1_600_000_000, 1_500_000_000]);
}

#[test]
fn the_native_client_does_not_retry_lasting_errors() {
    lasting_errors_are_not_retried("auto");
}

#[test]
#[ignore = "heavy: many JVMs"]
fn the_command_does_not_retry_lasting_errors() {
    lasting_errors_are_not_retried("hadoop");
}

/// The DataNode's host name leads to a relay, which cuts each connection after some acknowledgements.
#[test]
#[ignore = "heavy: a cluster of its own"]
fn a_large_upload_goes_on_where_its_pipeline_broke() {
    let s = Scratch::new();
    let settings = ["dfs.datanode.hostname=127.0.0.2", "dfs.heartbeat.interval=1"];
    let hdfs = Hdfs::start(&settings);
    let port = hdfs.port() + 2;
    let relay = Relay::at(&format!("127.0.0.2:{port}"), port, |_| Harm::CutAfter(4000));
    s.write("conf/hdfs-site.xml", site(&[("dfs.client.use.datanode.hostname", "true")]));
    s.write("out/model", Random(1).bytes(1_000_003).repeat(50));
    let (url, _) = open_folder(&hdfs);
    run(job(&s, &hdfs, "auto", &url, "true").env("HADOOP_CONF_DIR", "conf")).assert_success();
    assert!(relay.harmed() >= 1);
    s.fetch(&url, "back").assert_success();
    s.assert_same_files("out", "back");
}
