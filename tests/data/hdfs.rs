//! Real HDFS clusters: plain, and with two NameNodes.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use hdfs_native::WriteOptions;
use nix::unistd::Pid;

use crate::kit::Scratch;
use crate::servers::{Harm, Relay, troubled};
use crate::support::{Hdfs, Process, Random, Signal, free_ports, need, repo, run, unique};

pub fn site(pairs: &[(&str, &str)]) -> String {
    let properties = pairs.iter().map(|(name, value)| {
        format!("<property><name>{name}</name><value>{value}</value></property>")
    });
    format!("<configuration>{}</configuration>", properties.collect::<String>())
}

#[test]
fn files_folders_and_globs() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    s.mixed_folder("in", 1);
    let url = hdfs.put(&s.path("in"));
    s.fetch(&url, "out").assert_success();
    s.assert_same_files("expected", "out");
    s.fetch(&format!("{url}/"), "out").assert_stderr_has("up to date");
    s.fetch(&format!("{url}/one.tar.gz"), "file").assert_success();
    assert_eq!(s.files("file"), "one/a.bin");
    s.fetch(&format!("{url}/d[01]/{{unn*,file ?+*}}"), "glob").assert_success();
    assert_eq!(s.sh("cd glob; ls d0 | wc -l; ls d1/two; ls"), "4\nb.bin\nd0\nd1");
    s.fetch(&format!("{url}/absent"), "none").assert_code(65).assert_lacks("org.apache");
    s.fetch(&format!("{url}/absent*"), "none").assert_code(65);

    // The site configuration, with an include, a substitution and stray blanks.
    s.write("home/etc/hadoop/core-site.xml", "\u{feff}<configuration xmlns:xi='http://www.w3.org/2001/XInclude'><xi:include href='more.xml'/></configuration>");
    s.write(
        "home/etc/hadoop/more.xml",
        site(&[("fs.defaultFS", "\r\n ${ours} "), ("ours", &hdfs.url)]),
    );
    run(s.fetching(&url.replace(&hdfs.url, "hdfs://"), "site").env("HADOOP_HOME", "home"))
        .assert_success();
    s.assert_same_files("expected", "site");

    let mut through_java = s.fetching(&url, "java");
    through_java.env("TRAINIT_HDFS_CLIENT", "hadoop").env("HADOOP_HOME", &hdfs.hadoop);
    s.write("bare/core-site.xml", site(&[]));
    through_java.env("HADOOP_CONF_DIR", "bare");
    run(&mut through_java).assert_success().assert_stderr_has("bin/hadoop");
    s.assert_same_files("expected", "java");
}

#[test]
fn paths_and_name_services_are_read_as_hadoop_reads_them() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    let folder = unique("trainit-paths");
    hdfs.write(&format!("/{folder}/dir/file"), b"x");
    let address = hdfs.url.trim_start_matches("hdfs://");
    s.write(
        "conf/hdfs-site.xml",
        site(&[("dfs.ha.namenodes.ns", "a"), ("dfs.namenode.rpc-address.ns.a", address)]),
    );
    let urls = [
        format!("{}//{folder}/dir//file", hdfs.url),
        format!("{}/{folder}/./other/../dir//", hdfs.url),
        format!("{}/{folder}//dir//f*", hdfs.url),
        format!("hdfs://ns:8020/{folder}/dir"),
    ];
    for (index, url) in urls.iter().enumerate() {
        run(s.fetching(url, &index.to_string()).env("HADOOP_CONF_DIR", "conf")).assert_success();
        assert_eq!(s.files(&index.to_string()), "file", "{url}");
    }
    let mut through_java = s.fetching(&urls[0], "java");
    run(through_java.env("TRAINIT_HDFS_CLIENT", "hadoop").envs(hdfs.variables())).assert_success();
    assert_eq!(s.files("java"), "file");
}

#[test]
fn a_file_that_is_still_being_written_never_arrives_short() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    let (folder, client) = (format!("/{}", unique("trainit-open")), hdfs.client());
    let (url, content) = (format!("{}{folder}", hdfs.url), Random(7).bytes(1_000_000));
    for index in 0..150 {
        let path = format!("{folder}/done{index}");
        client.create(&path, WriteOptions::default()).unwrap().close().unwrap();
    }
    let mut writer = client.create(&format!("{folder}/open"), WriteOptions::default()).unwrap();
    writer.write_all(&content[..900_000]).unwrap();
    let impatient = |url: &str, client: &str| {
        let mut fetch = s.fetching(url, "none");
        fetch.env("TRAINIT_HDFS_CLIENT", client).env("HADOOP_HOME", &hdfs.hadoop);
        fetch.env("HADOOP_CONF_DIR", "conf").arg("--retry-timeout=100ms");
        run(&mut fetch)
    };
    s.write("conf/core-site.xml", site(&[]));
    for client in ["auto", "hadoop"] {
        impatient(&url, client).assert_code(75).assert_stderr_has("open` is still being written");
    }
    // With no ticket only the command can be asked. This one reads the plain configuration.
    s.write("secure/core-site.xml", site(&[("hadoop.security.authentication", "kerberos")]));
    let real = hdfs.hadoop.join("bin/hadoop");
    s.write("bin/hadoop", format!("#!/bin/sh\nHADOOP_CONF_DIR=conf exec {real:?} \"$@\"\n"));
    s.sh("chmod +x bin/hadoop");
    let mut secured = s.fetching(&format!("{url}/open"), "none");
    run(secured
        .env("KRB5CCNAME", "absent")
        .env("HADOOP_CONF_DIR", "secure")
        .env("HADOOP_HOME", s.path("")))
    .assert_code(75)
    .assert_stderr_has("whatever writes it");
    s.assert_nothing_staged("none");

    let waiting = Process::spawn(&mut s.fetching(&url, "out"));
    waiting.wait_for("still being written");
    writer.write_all(&content[900_000..]).unwrap();
    writer.close().unwrap();
    waiting.wait().assert_success();
    assert!(s.read("out/open") == content);
}

#[test]
fn a_refused_read_is_not_missing_data() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    let folder = format!("/{}", unique("trainit-private"));
    for (file, private) in [("a/file", "a/file"), ("b/sub/file", "b/sub")] {
        hdfs.write(&format!("{folder}/{file}"), b"x");
        hdfs.client().set_permission(&format!("{folder}/{private}"), 0o700).unwrap();
    }
    // A logger that cannot open its file says so with the exception for missing data.
    let noise = "echo 'java.io.FileNotFoundException: /var/log/hadoop.log (No such file)' >&2";
    s.write(
        "bin/hadoop",
        format!("#!/bin/sh\n{noise}\nexec {:?} \"$@\"\n", hdfs.hadoop.join("bin/hadoop")),
    );
    s.sh("chmod +x bin/hadoop");
    for (client, paths) in
        [("auto", "a a/file b b/sub/file b/*/file b/sub/*"), ("hadoop", "a b/*/file")]
    {
        for path in paths.split(' ') {
            let mut fetch = s.fetching(&format!("{}{folder}/{path}", hdfs.url), "none");
            fetch
                .env("TRAINIT_HDFS_CLIENT", client)
                .envs(hdfs.variables())
                .env("HADOOP_HOME", s.path(""));
            run(fetch.env("HADOOP_USER_NAME", "guest"))
                .assert_code(2)
                .assert_stderr_has("access was refused")
                .assert_lacks("retrying");
        }
    }
}

#[test]
fn outputs_are_uploaded_and_replaced_and_a_refusal_names_the_user() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    s.write("model/sub/weights é.bin", Random(2).bytes(3_000_000));
    s.write("model/empty", "");
    let url = format!("{}/{}", hdfs.url, unique("trainit-output"));
    let job = |script| {
        let mut job = s.trainit();
        job.args(["--output", &format!("model={url}"), "--", "sh", "-c", script]);
        job
    };
    run(&mut job("echo 1 >model/state")).assert_success();
    run(&mut job("echo 2 >model/state; exit 3")).assert_code(3);
    run(hdfs.fs().env("LC_ALL", "C.UTF-8").args(["-get", &url]).arg(s.path("back")))
        .assert_success();
    s.assert_same_files("model", "back");
    run(job("true").env("HADOOP_USER_NAME", "guest"))
        .assert_code(2)
        .assert_stderr_has("user=guest")
        .assert_lacks("org.apache");
}

/// The DataNode's host name leads to a relay, and its address directly to it.
#[test]
fn a_datanode_that_resets_or_stalls_is_resumed_and_kills_end_in_the_exact_tree() {
    let s = Scratch::new();
    let hdfs = Hdfs::start(&["dfs.datanode.hostname=127.0.0.2", "dfs.blocksize=524288"]);
    s.mixed_folder("in", 3);
    let url = hdfs.put(&s.path("in"));
    let port = hdfs.port() + 2;
    let relay = Relay::at(&format!("127.0.0.2:{port}"), port, |number| {
        if number < 8 { troubled(number) } else { Harm::None }
    });
    s.write("conf/hdfs-site.xml", site(&[("dfs.client.use.datanode.hostname", "true")]));
    let fetch = |dest: &str| {
        Process::spawn(
            s.fetching(&url, dest)
                .env("HADOOP_CONF_DIR", "conf")
                .args(["--idle-timeout=2s", "--connections=2"]),
        )
    };
    fetch("out").wait().assert_success();
    s.assert_same_files("expected", "out");
    assert!(relay.harmed() >= 2);

    let mut random = Random(4);
    for round in 0..5 {
        let dest = format!("killed{round}");
        relay.hold_after(random.below(2_000_000) as u64);
        let doomed = fetch(&dest);
        relay.wait_until_held();
        doomed.signal(Signal::SIGKILL);
        doomed.wait();
        s.assert_nothing_staged(&dest);
        relay.release();
        fetch(&dest).wait().assert_success();
        s.assert_same_files("expected", &dest);
    }

    relay.hold_after(1);
    let overtaken = fetch("overtaken");
    relay.wait_until_held();
    s.sh("echo short >expected/one/a.bin; tar -C expected -czf one.tar.gz one");
    run(hdfs.fs().args(["-put", "-f"]).arg(s.path("one.tar.gz")).arg(&url)).assert_success();
    relay.release();
    overtaken.wait().assert_success().assert_stderr_has("changed while it was read");
    s.assert_same_files("expected", "overtaken");
}

/// Starts a cluster script in `cluster/`, and returns it with its first port.
pub fn cluster(s: &Scratch, script: &str, settings: &[&str]) -> (Process, u16) {
    let port = free_ports(10);
    let mut words = script.split(' ');
    let mut command = Command::new(repo(words.next().unwrap()));
    command.args(words).arg(port.to_string()).arg(s.path("cluster")).args(settings);
    let servers =
        Process::spawn_with_stdin(&mut command, Stdio::piped()).deadline(Duration::from_secs(400));
    servers.wait_for("ready hdfs://");
    (servers, port)
}

#[test]
#[ignore = "heavy: four Hadoop servers"]
fn namenodes_and_datanodes_fail_over_in_mid_transfer() {
    let (s, prefix) = (Scratch::new(), need("hadoop"));
    let (_servers, port) = cluster(&s, "scripts/hdfs-ha", &[]);
    let hadoop = |args: &str| {
        s.sh(&format!("HADOOP_CONF_DIR=$PWD/cluster/conf {}/bin/hadoop {args}", prefix.display()))
    };
    let signal = |name: &str, signal: Signal| {
        let pid = s.text(&format!("cluster/{name}.pid")).trim().parse().unwrap();
        nix::sys::signal::kill(Pid::from_raw(pid), signal).unwrap();
    };
    s.mixed_folder("in", 5);
    hadoop("fs -put in /in");
    let relay = Relay::to(port, |_| Harm::None);
    s.sh(&format!(
        "cp -r cluster/conf conf; sed -i 's/127.0.0.1:{port}</{}</' conf/hdfs-site.xml",
        relay.address
    ));
    let fetch = |dest: &str| {
        Process::spawn(
            s.fetching("hdfs://lab/in", dest)
                .env("HADOOP_CONF_DIR", "conf")
                .args(["--idle-timeout=1s", "--connections=2"]),
        )
    };
    fetch("plain").wait().assert_success();
    let conversation = relay.passed();

    s.sh("cp -r cluster/conf swapped; grep -q nn1,nn2 swapped/hdfs-site.xml; sed -i s/nn1,nn2/nn2,nn1/ swapped/hdfs-site.xml");
    run(s.fetching("hdfs://lab/in", "standby-first").env("HADOOP_CONF_DIR", "swapped"))
        .assert_success();
    s.assert_same_files("expected", "standby-first");

    for silent in ["dn1", "dn2"] {
        signal(silent, Signal::SIGSTOP);
        fetch(silent).wait().assert_success();
        signal(silent, Signal::SIGCONT);
        s.assert_same_files("expected", silent);
    }

    // Halfway through, the active NameNode falls silent; it dies, and the standby takes over.
    relay.hold_after(conversation / 2);
    let under_way = fetch("failover");
    relay.wait_until_held();
    under_way.wait_for("retrying");
    signal("nn1", Signal::SIGKILL);
    assert!(under_way.is_running());
    hadoop(
        "org.apache.hadoop.hdfs.tools.DFSHAAdmin -Dha.failover-controller.cli-check.rpc-timeout.ms=1000 -transitionToActive --forceactive nn2",
    );
    under_way.wait().assert_success();
    s.assert_same_files("expected", "failover");

    relay.release();
    signal("dn1", Signal::SIGKILL);
    fetch("survivors").wait().assert_success().assert_lacks("retrying");
    s.assert_same_files("expected", "survivors");
}
