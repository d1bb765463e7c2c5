//! Mount tables over a real HDFS, and over a mock of a bucket.

use crate::bucket_mock::{Mock, Reply, key};
use crate::hdfs::site;
use crate::kit::Scratch;
use crate::servers::Answer;
use crate::support::{Hdfs, Random, run};

#[test]
fn a_view_is_followed_into_every_mount() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    for name in
        ["in/a/x/1", "in/b/x/2", "in/b/y", "in/rest/all/own", "in/rest/all/a/hidden", "disk/x/3"]
    {
        s.write(name, name);
    }
    let url = hdfs.put(&s.path("in"));
    let (_, address) = hdfs.url.split_once("://").unwrap();
    let table = |more: &[(&str, String)]| {
        let links = [
            ("link./all/a", format!("{url}/a")),
            ("link./all/deep/b", format!("{}/b/", url.replace(address, "other"))),
            ("link./all/disk", format!("file:{}", s.path("disk").display())),
            ("link./all/z", format!("{url}/b/y")),
            ("link./foreign", "afs://127.0.0.1:1/unused".into()),
            ("link./dangling/gone", format!("{url}/gone")),
        ];
        let links = links.iter().chain(more);
        let links: Vec<_> =
            links.map(|(key, to)| (format!("fs.viewfs.mounttable.t.{key}"), to)).collect();
        let mut pairs: Vec<_> = links.iter().map(|(key, to)| (&**key, to.as_str())).collect();
        pairs
            .extend([("fs.defaultFS", "viewfs://t/"), ("dfs.namenode.rpc-address.other", address)]);
        s.write("conf/core-site.xml", site(&pairs));
    };
    let fetch = |url: &str, dest: &str| run(s.fetching(url, dest).env("HADOOP_CONF_DIR", "conf"));
    table(&[]);
    for (index, (url, files)) in [
        ("viewfs://t/all", "a/x/1 deep/b/x/2 deep/b/y disk/x/3 z"),
        ("viewfs://t/all/a", "x/1"),
        ("viewfs:///all//deep/b/x/2", "2"),
        ("viewfs://t/all/z", "z"),
        ("viewfs://t/all/disk/x", "3"),
        ("viewfs://t/all/*/x", "a/x/1 disk/x/3"),
        ("viewfs://t/all/d*/b/x/*", "deep/b/x/2"),
    ]
    .into_iter()
    .enumerate()
    {
        let dest = format!("out{index}");
        fetch(url, &dest).assert_success();
        assert_eq!(s.files(&dest), files, "{url}");
        fetch(url, &dest).assert_stderr_has("up to date");
    }
    assert_eq!(s.sh("cd out0; cat a/x/1 deep/b/x/2 disk/x/3 z"), "in/a/x/1in/b/x/2disk/x/3in/b/y");
    fetch("viewfs://t/elsewhere", "none").assert_code(65).assert_stderr_has("/all/a");
    fetch("viewfs://t/dangling", "none").assert_code(65).assert_stderr_has("/dangling/gone");
    fetch("viewfs://u/all", "none").assert_code(2).assert_stderr_has("no mount table");

    let upload = |url: &str| {
        let mut job = s.trainit();
        run(job.args(["--output", &format!("disk={url}"), "true"]).env("HADOOP_CONF_DIR", "conf"))
    };
    upload("viewfs://t/all/a/new").assert_success();
    upload("viewfs://t/all").assert_code(2).assert_stderr_has("one mount");

    table(&[("linkFallback", format!("{url}/rest"))]);
    fetch("viewfs://t/all", "merged").assert_success();
    assert_eq!(s.files("merged"), "a/new/x/3 a/x/1 deep/b/x/2 deep/b/y disk/x/3 own z");
}

#[test]
fn a_mounted_bucket_may_ignore_ranges_and_keeps_its_times() {
    let s = Scratch::new();
    let mock = Mock::start(|asked, bucket| {
        let stored = bucket.get(&key(asked))?;
        let answer = Answer::new(200, stored.body).with("ETag", stored.tag);
        Some(Reply::Whole(answer.with("x-amz-meta-mtime", 1_700_000_000)))
    });
    let content = Random(1).bytes(17 << 20);
    mock.bucket.put("d/f", &content, Vec::new());
    s.write("conf/core-site.xml", site(&[("fs.viewfs.mounttable.t.link./all/b", "s3a://box/d")]));
    let mut fetch = s.fetching("viewfs://t/all", "out");
    run(mock.aim(&mut fetch).env("HADOOP_CONF_DIR", "conf")).assert_success();
    assert!(s.read("out/b/f") == content);
    assert_eq!(s.sh("stat -c %Y out/b/f"), "1700000000");
}
