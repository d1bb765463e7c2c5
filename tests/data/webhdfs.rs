//! WebHDFS: a real Hadoop, and a mock for what only newer versions and gateways do.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::thread::spawn;

use hdfs_native::WriteOptions;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::generations::{assert_tidy, round_trip};
use crate::hdfs::site;
use crate::hdfs_uploads::{everything_in, open_folder};
use crate::kit::Scratch;
use crate::servers::{Answer, Asked, Web};
use crate::support::{Hdfs, Process, Random, free_port, run};

#[test]
fn files_folders_globs_and_changes() {
    let (s, hdfs) = (Scratch::new(), Hdfs::with_web());
    s.mixed_folder("in", 1);
    // Several ranges, and the name that a DataNode makes of another.
    for folder in ["in", "expected"] {
        s.write(&format!("{folder}/%41"), Random(2).bytes(1_000_003).repeat(20));
        s.write(&format!("{folder}/A"), "other");
    }
    let plain = hdfs.put(&s.path("in"));
    let (url, path) = (hdfs.web(&plain), &plain[hdfs.url.len()..]);
    s.fetch(&url, "out").assert_success().assert_lacks("retrying");
    s.assert_same_files("expected", "out");
    s.fetch(&format!("{url}/"), "out").assert_stderr_has("up to date");
    s.fetch(&format!("{url}/one.tar.gz"), "file").assert_success();
    assert_eq!(s.files("file"), "one/a.bin");
    s.fetch(&format!("{url}/{{d[01]/{{unn*,file ?+?%*}},A}}"), "glob").assert_success();
    assert_eq!(s.sh("cd glob; ls d0 | wc -l; ls d1/two; ls"), "4\nb.bin\nA\nd0\nd1");
    s.fetch(&format!("{url}/absent"), "none").assert_code(65).assert_lacks("org.apache");
    s.fetch(&format!("{url}/absent*"), "none").assert_code(65);

    // What the command has staged stays as it is.
    let mut through_java = s.fetching(&format!("{url}/A"), "java");
    run(through_java.env("TRAINIT_HDFS_CLIENT", "hadoop").envs(hdfs.variables())).assert_success();
    s.fetch(&format!("{url}/A"), "java").assert_success().assert_stderr_has("up to date");

    hdfs.client().delete(&format!("{path}/A"), false).unwrap();
    hdfs.write(&format!("{path}/A"), b"newer");
    // A name service whose first NameNode is down, with a proxy that must not be used.
    let down = format!("127.0.0.1:{}", free_port());
    let pairs = [
        ("dfs.ha.namenodes.ns", "a,b"),
        ("dfs.namenode.http-address.ns.a", &down),
        ("dfs.namenode.http-address.ns.b", &format!("127.0.0.1:{}", hdfs.port() + 1)),
    ];
    s.write("conf/hdfs-site.xml", site(&pairs));
    let mut fetch = s.fetching(&format!("webhdfs://ns{path}/A"), "service");
    run(fetch.env("HADOOP_CONF_DIR", "conf").env("HTTP_PROXY", &down)).assert_success();
    assert_eq!(s.text("service/A"), "newer");
    s.fetch(&url, "out").assert_success();
    assert_eq!(s.text("out/A"), "newer");
}

#[test]
fn open_files_refusals_and_the_wrong_port() {
    let (s, hdfs) = (Scratch::new(), Hdfs::with_web());
    let (plain, path) = open_folder(hdfs);
    let (url, client) = (hdfs.web(&plain), hdfs.client());
    let mut writer = client.create(&format!("{path}/open"), WriteOptions::default()).unwrap();
    writer.write_all(b"begun").unwrap();
    let waiting = Process::spawn(&mut s.fetching(&url, "out"));
    waiting.wait_for("still being written");
    writer.close().unwrap();
    waiting.wait().assert_success();
    assert_eq!(s.text("out/open"), "begun");

    client.set_permission(&format!("{path}/open"), 0o600).unwrap();
    run(s.fetching(&url, "none").env("HADOOP_USER_NAME", "guest"))
        .assert_code(2)
        .assert_stderr_has("user=guest")
        .assert_lacks("retrying");
    s.fetch(&format!("web{plain}"), "none").assert_code(2).assert_stderr_has("the RPC port");
}

#[test]
fn checkpoints() {
    let (s, hdfs) = (Scratch::new(), Hdfs::with_web());
    let (url, path) = open_folder(hdfs);
    round_trip(&s, &hdfs.web(&format!("{url}/new+%41/run")), |_| {});
    assert_tidy(everything_in(hdfs, &path));
}

/// The DataNode's host name leads to a relay, which cuts each connection after 12 MB either way.
#[test]
#[ignore = "heavy: a cluster of its own"]
fn uploads_and_downloads_go_on_where_they_broke() {
    let (s, hdfs) = (Scratch::new(), Hdfs::start(&["dfs.datanode.hostname=127.0.0.2"]));
    let port = hdfs.port() + 4;
    let listener = TcpListener::bind(("127.0.0.2", port)).unwrap();
    let pass = |from: &TcpStream, to: &TcpStream| {
        let (from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        spawn(move || {
            let _ = std::io::copy(&mut (&from).take(12_000_000), &mut to);
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
        });
    };
    spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            pass(&client, &server);
            pass(&server, &client);
        }
    });
    s.write("out/model", Random(1).bytes(1_000_003).repeat(50));
    let url = hdfs.web(&open_folder(&hdfs).0);
    run(s.trainit().args(["--output", &format!("out={url}"), "--", "true"]))
        .assert_success()
        .assert_stderr_has("retrying");
    s.fetch(&url, "back").assert_success().assert_stderr_has("retrying");
    s.assert_same_files("out", "back");
}

/// Each path's time and content; a folder has none.
type Files = BTreeMap<String, (u64, Option<Vec<u8>>)>;

/// Like HttpFS, it carries the bytes itself, never renames over a file, and knows no blocks.
/// Its listings have pages of two.
fn gateway(files: &mut Files, asked: &Asked) -> Answer {
    let (path, query) = asked.target["/webhdfs/v1".len()..].split_once('?').unwrap();
    let path = percent_decode_str(path).decode_utf8().unwrap().into_owned();
    let query: HashMap<_, _> = url::form_urlencoded::parse(query.as_bytes()).collect();
    let number = |name: &str| query[name].parse::<usize>().unwrap();
    let ok = |value: Value| Answer::new(200, value.to_string());
    let thrown = |status, class: &str| {
        let exception = json!({"RemoteException": {"exception": class, "message": null}});
        Answer::new(status, exception.to_string())
    };
    let status = |name: &str, (time, content): &(u64, Option<Vec<u8>>)| {
        let (kind, length) = content.as_ref().map_or(("DIRECTORY", 0), |it| ("FILE", it.len()));
        json!({"pathSuffix": name, "type": kind, "length": length, "modificationTime": time})
    };
    let make_folders = |files: &mut Files, path: &str| {
        for end in path.match_indices('/').map(|(end, _)| end.max(1)) {
            files.entry(path[..end].into()).or_default();
        }
    };
    match &*query["op"] {
        "CREATE" if !query.contains_key("data") => {
            Answer::new(307, "").with("Location", format!("{}&data=true", asked.target))
        }
        "CREATE" => {
            assert_eq!(asked.header("content-type"), "application/octet-stream");
            make_folders(files, &path);
            files.insert(path, (1, Some(asked.body.clone())));
            Answer::new(201, "")
        }
        "MKDIRS" => {
            make_folders(files, &format!("{path}/"));
            ok(json!({"boolean": true}))
        }
        "DELETE" => {
            files.retain(|other, _| !format!("{other}/").starts_with(&format!("{path}/")));
            ok(json!({"boolean": true}))
        }
        "RENAME" => {
            let to = &*query["destination"];
            let can = !files.contains_key(to) && files.contains_key(to.rsplit_once('/').unwrap().0);
            let moved = can.then(|| files.remove(&path)).flatten();
            ok(json!({"boolean": moved.map(|file| files.insert(to.into(), file)).is_some()}))
        }
        _ if !files.contains_key(&path) => thrown(404, "FileNotFoundException"),
        "GETFILESTATUS" => ok(json!({"FileStatus": status("", &files[&path])})),
        "SETTIMES" => {
            files.get_mut(&path).unwrap().0 = number("modificationtime") as u64;
            Answer::new(200, "")
        }
        "OPEN" => {
            let content = files[&path].1.as_ref().unwrap();
            Answer::new(200, &content[number("offset")..][..number("length")])
        }
        "LISTSTATUS_BATCH" => {
            let after = query.get("startAfter").map_or("", |it| it);
            let children = files.iter().filter_map(|(other, file)| {
                let name = other.strip_prefix(&path)?.strip_prefix('/')?;
                (name > after && !name.contains('/')).then(|| status(name, file))
            });
            let mut page: Vec<_> = children.collect();
            let rest = page.split_off(page.len().min(2));
            let page = json!({"FileStatuses": {"FileStatus": page}});
            ok(
                json!({"DirectoryListing": {"partialListing": page, "remainingEntries": rest.len()}}),
            )
        }
        _ => thrown(400, "QueryParamException"),
    }
}

#[test]
fn a_gateway_with_paged_listings() {
    let (s, files) = (Scratch::new(), Mutex::new(Files::from([("/".into(), (0, None))])));
    let web = Web::start(move |asked| gateway(&mut files.lock().unwrap(), asked));
    let url = format!("webhdfs://me@127.0.0.1:{}/run", web.port);
    for round in ["old", "new"] {
        for name in ["a", "b&c", "d", "e", "sub/f"] {
            s.write(&format!("out/{name}"), format!("{round} {name}"));
        }
        run(s.trainit().args(["--output", &format!("out={url}"), "--", "true"])).assert_success();
        s.fetch(&url, "back").assert_success().assert_lacks("retrying");
        s.assert_same_files("out", "back");
    }
    assert!(web.asked().iter().all(|asked| asked.target.contains("user.name=me")));
}
