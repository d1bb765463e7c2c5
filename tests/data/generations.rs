//! Checkpoints through every kind of store, and their URL as a source.

use std::process::Command;

use crate::bucket_mock::{CLOUDS, Mock, Reply, key};
use crate::hdfs::site;
use crate::hdfs_uploads::{MANY_JVMS, everything_in, open_folder};
use crate::kit::Scratch;
use crate::s3::Minio;
use crate::servers::{Answer, Harm, Relay};
use crate::support::{Finished, Hdfs, Process, Random, run};

pub const FIRST_MANIFEST: &str = ".trainit-checkpoints/generations/00000001.json";

/// A job on a machine of its own, whose disk is the folder `disk`.
pub fn job(s: &Scratch, disk: &str, url: &str, script: &str) -> Command {
    job_with(s, disk, url, "--keep-checkpoints=3", script)
}

fn job_with(s: &Scratch, disk: &str, url: &str, option: &str, script: &str) -> Command {
    std::fs::create_dir_all(s.path(disk)).unwrap();
    let (mut job, script) = (s.trainit(), format!("mkdir -p out; {script}"));
    job.current_dir(s.path(disk));
    job.args([&format!("--checkpoint=out={url}"), option, "--", "sh", "-ec", &script]);
    job
}

fn local_url(s: &Scratch) -> String {
    s.path("store").display().to_string()
}

/// Two jobs on different machines, of which the second drops the first one's save, and a fetch.
pub fn round_trip(s: &Scratch, url: &str, aim: impl Fn(&mut Command)) {
    s.write("save/big", Random(1).bytes(1_000_003).repeat(18));
    for name in ["a {b,c}*é%41 +#", "at 12:30", "deep/er/file", ".hidden"] {
        s.write(&format!("save/{name}"), name);
    }
    s.sh("cd save; : >empty; mkdir hollow; ln -s big link; tar czf packed.tgz deep; chmod 700 .hidden
          printf odd >$'not\\xffUTF-8'; find . -exec touch -hd @1600000000.123456789 {} +");
    let finish = |mut command: Command| -> Finished {
        aim(&mut command);
        let finished = Process::spawn(&mut command).deadline(MANY_JVMS).wait();
        finished.assert_success().assert_lacks("retrying").assert_lacks("cannot refuse");
        finished
    };
    finish(job(s, "a", url, "cp -a ../save out/step-1; echo one >out/last.pt"));
    let second = "cp -a out ../restored; mv out/step-1 out/step-2; echo two >out/last.pt";
    finish(job_with(s, "b", url, "--keep-checkpoints=1", second));
    s.assert_same_files("a/out", "restored");
    finish(s.fetching(url, "fetched"));
    s.assert_same_tree("b/out", "fetched");
}

/// Of the paths below the URL after `round_trip`.
#[track_caller]
pub fn assert_tidy(paths: Vec<String>) {
    assert!(paths.iter().any(|path| path.ends_with("step-2/deep/er/file")), "{paths:?}");
    let is_left_over =
        |path: &&String| ["step-1", "drafts/", "probe"].iter().any(|it| path.contains(it));
    assert_eq!(paths.iter().find(is_left_over), None);
}

fn everything_below(s: &Scratch, folder: &str) -> Vec<String> {
    s.sh(&format!("find {folder} | cat -v")).lines().map(Into::into).collect()
}

#[test]
fn through_a_path() {
    let s = Scratch::new();
    round_trip(&s, &local_url(&s), |_| {});
    assert_tidy(everything_below(&s, "store"));
}

#[test]
fn through_minio() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    round_trip(&s, "s3://bucket/run", |command| _ = minio.aim(command));
    assert_tidy(everything_below(&s, "minio/bucket"));
    minio.s5cmd(&s, &["cp", "s3://bucket/run/step-2/big", "plain"]);
    assert!(s.read("plain") == s.read("save/big"));
}

#[test]
fn through_googles_and_azures_stores() {
    for cloud in &CLOUDS[1..] {
        let (s, mock) = (Scratch::new(), Mock::plain());
        round_trip(&s, &format!("{cloud}://box/run"), |command| _ = mock.aim(command));
        assert_tidy(mock.bucket.keys());
        assert!(mock.bucket.uploads.lock().unwrap().is_empty());
    }
}

fn through_hdfs(client: &str) {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    let (url, path) = open_folder(hdfs);
    round_trip(&s, &format!("{url}/new/run"), |command| {
        command.env("TRAINIT_HDFS_CLIENT", client).envs(hdfs.variables());
        command.env("HADOOP_USER_NAME", "guest");
    });
    assert_tidy(everything_in(hdfs, &path));
}

#[test]
fn through_hdfs_natively() {
    through_hdfs("auto");
}

#[test]
#[ignore = "heavy: many JVMs"]
fn through_the_hadoop_command() {
    through_hdfs("hadoop");
}

#[test]
fn through_the_top_of_a_viewfs_mount() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    let (url, path) = open_folder(hdfs);
    s.write("conf/core-site.xml", site(&[("fs.viewfs.mounttable.t.link./run", &url)]));
    round_trip(&s, "viewfs://t/run", |command| _ = command.env("HADOOP_CONF_DIR", s.path("conf")));
    assert_tidy(everything_in(hdfs, &path));
}

#[test]
fn a_restore_goes_on_across_cut_connections() {
    let (s, mock) = (Scratch::new(), Mock::plain());
    s.write("big", Random(2).bytes(1_000_003).repeat(35));
    run(mock.aim(&mut job(&s, "a", "s3://box/run", "cp ../big out"))).assert_success();
    let port = mock.url.rsplit(':').next().unwrap().parse().unwrap();
    let relay = Relay::to(port, |_| Harm::CutAfter(5_000_001));
    let mut second = job(&s, "b", "s3://box/run", "cmp ../big out/big");
    run(mock.aim(&mut second).env("AWS_ENDPOINT_URL", &relay.url)).assert_success();
    assert!(relay.harmed() >= 6);
}

#[test]
fn a_store_that_ignores_ranges_or_garbles_an_answer_is_not_taken_for_damaged() {
    let s = Scratch::new();
    let mock = Mock::start(|asked, bucket| {
        let mut stored = bucket.get(&key(asked)).filter(|_| asked.method == "GET")?;
        if key(asked) == "run/big" && bucket.count("GET", "run/big") % 2 == 1 {
            stored.body[17_000_000] ^= 1;
        }
        Some(Reply::Whole(Answer::new(200, stored.body).with("ETag", stored.tag)))
    });
    s.write("big", Random(2).bytes(1_000_003).repeat(18));
    run(mock.aim(&mut job(&s, "a", "s3://box/run", "cp ../big out"))).assert_success();
    run(mock.aim(&mut job(&s, "b", "s3://box/run", "cmp ../big out/big"))).assert_success();
    run(mock.aim(&mut s.fetching("s3://box/run", "fetched"))).assert_success();
    s.assert_same_files("a/out", "fetched");
    assert_eq!(mock.bucket.count("GET", "run/big"), 4);
}

#[test]
fn a_fetch_gives_the_latest_generation_and_others_files_and_then_only_the_difference() {
    let (s, mock) = (Scratch::new(), Mock::plain().with(&[("run/notes/mine", "kept")]));
    let url = "s3://box/run";
    let fetch = || run(mock.aim(&mut s.fetching(url, "fetched")));
    let first = "echo v >out/vocab; echo 1 >out/last.pt; echo 1 >out/step-1.pt";
    run(mock.aim(&mut job(&s, "a", url, first))).assert_success();
    fetch().assert_success().assert_stderr_has("generation 1");
    assert_eq!(s.contents("fetched"), "last.pt=1 notes/mine=kept step-1.pt=1 vocab=v");

    let second = "echo 2 >out/last.pt; echo 2 >out/step-2.pt; rm out/step-1.pt";
    run(mock.aim(&mut job(&s, "a", url, second))).assert_success();
    assert!(mock.bucket.get("run/step-1.pt").is_some());
    // A job is killed while its next generation is on the way.
    let pending = r#"{"version":1,"number":9,"objects":[{"key":"step-3.pt","size":1}]}"#;
    mock.bucket.put("run/.trainit-checkpoints/pending/9.json", pending.as_bytes(), Vec::new());
    mock.bucket.put("run/step-3.pt", b"3", Vec::new());
    let rescued = "conflict-2027-01-02T120935Z-41bf/step-2.pt";
    mock.bucket.put(&format!("run/{rescued}"), b"a rival's", Vec::new());
    fetch().assert_success().assert_stderr_has("2 files").assert_stderr_has("2 reused");
    assert_eq!(s.contents("fetched"), "last.pt=2 notes/mine=kept step-2.pt=2 vocab=v");
    assert_eq!(mock.bucket.count("GET", "run/vocab"), 1);
    fetch().assert_success().assert_stderr_has("up to date");

    run(mock.aim(&mut s.job(&format!("{{source: '{url}', dest: staged}}"), "true")))
        .assert_success();
    s.assert_same_files("fetched", "staged");
    run(mock.aim(&mut s.fetching("s3://box/run/*", "plain"))).assert_success();
    assert_eq!(
        s.files("plain"),
        format!("{rescued} last.pt notes/mine step-1.pt step-2.pt step-3.pt vocab")
    );
}

#[test]
fn damage_is_named_by_a_fetch_and_by_a_restore() {
    let s = Scratch::new();
    let url = local_url(&s);
    run(&mut job(&s, "a", &url, "echo weights >out/model.pt")).assert_success();
    s.sh("cp -a store sound");
    for (harm, words) in [
        ("rm store/model.pt", "is missing"),
        ("echo short >store/model.pt", "has 6 bytes instead of 8"),
        ("echo wEights >store/model.pt", "does not match its checksum"),
        (&format!("sed -i s/model/modem/ store/{FIRST_MANIFEST}"), "its manifest"),
    ] {
        s.sh(&format!("rm -rf store b; cp -a sound store; {harm}"));
        s.fetch(&url, "fetched")
            .assert_code(65)
            .assert_stderr_has(words)
            .assert_stderr_has("damaged");
        s.assert_nothing_staged("fetched");
        run(&mut job(&s, "b", &url, "true")).assert_code(65).assert_stderr_has(words);
    }
}

#[test]
fn a_url_whose_first_generation_is_not_committed_gives_nothing() {
    let s = Scratch::new();
    s.write("store/model.pt", "1");
    let pending = r#"{"version":1,"number":1,"objects":[{"key":"model.pt","size":1}]}"#;
    s.write("store/.trainit-checkpoints/pending/1.json", pending);
    s.fetch("store", "fetched").assert_code(65).assert_stderr_has("no generation is committed");
    s.assert_nothing_staged("fetched");
}

#[test]
fn a_link_that_leads_out_is_fetched_only_if_asked_for() {
    let s = Scratch::new();
    let script = "echo 1 >out/model.pt; ln -s /nowhere/debug out/link";
    run(&mut job(&s, "a", &local_url(&s), script)).assert_success();
    s.fetch("store", "safe").assert_success().assert_stderr_has("left out the link `link`");
    assert_eq!(s.files("safe"), "model.pt");
    run(s.fetching("store", "all").arg("--unsafe-entries=keep-links")).assert_success();
    s.assert_same_files("a/out", "all");
}
