//! HDFS behind a real KDC, with no Java for the client unless a test says so.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use nix::unistd::Pid;

use crate::generations::round_trip;
use crate::hdfs::{cluster, site};
use crate::kit::Scratch;
use crate::servers::{Answer, Web};
use crate::support::{Finished, Process, Signal, need, path_with, run};

/// A cluster in `cluster/`, and a client's view of it.
struct Secure {
    s: Scratch,
    port: u16,
    _servers: Process,
}

impl Secure {
    fn start(script: &str, settings: &[&str]) -> Self {
        let (s, _, _) = (Scratch::new(), need("hadoop"), need("kerberos"));
        let (_servers, port) = cluster(&s, script, settings);
        // All that these jobs run.
        s.sh("mkdir tools; ln -s $(type -P sh true sleep mkdir cp mv rm env ls) tools/");
        Self { s, port, _servers }
    }

    fn file(&self, name: &str) -> String {
        self.s.path(&format!("cluster/{name}")).display().to_string()
    }

    /// As `trainer`, by the ticket cache.
    fn aim<'c>(&self, command: &'c mut Command) -> &'c mut Command {
        command.env("PATH", self.s.path("tools")).env("HADOOP_CONF_DIR", self.file("conf"));
        command.env("KRB5_CONFIG", self.file("krb5.conf")).env("KRB5CCNAME", self.file("ticket"));
        let ca = self.s.path("cluster/ca.pem");
        command.envs(ca.exists().then_some(("SSL_CERT_FILE", ca)))
    }

    fn fetch(&self, url: &str, dest: &str, variables: &[(&str, &str)]) -> Finished {
        run(self.aim(&mut self.s.fetching(url, dest)).envs(variables.iter().copied()))
    }

    fn job(&self, options: &[&str], script: &str) -> Command {
        let mut job = self.s.trainit();
        self.aim(&mut job).args(options).args(["--", "sh", "-ec", script]);
        job
    }

    fn java(&self) -> [(&'static str, String); 3] {
        [
            ("HADOOP_HOME", need("hadoop").display().to_string()),
            ("HADOOP_OPTS", format!("-Djava.security.krb5.conf={}", self.file("krb5.conf"))),
            ("PATH", std::env::var("PATH").unwrap()),
        ]
    }

    fn hadoop(&self, args: &str) -> String {
        let mut hadoop = Command::new(need("hadoop").join("bin/hadoop"));
        self.aim(&mut hadoop).envs(self.java()).current_dir(self.s.path(""));
        run(hadoop.args(args.split(' '))).assert_success().stdout.clone()
    }

    fn kinit(&self, args: &str) {
        let kinit = need("kerberos").join("bin/kinit").display().to_string();
        self.s.sh(&format!(
            "KRB5_CONFIG=cluster/krb5.conf {kinit} -kt cluster/trainer.keytab {args} trainer"
        ));
    }
}

#[track_caller]
fn assert_refused(finished: Finished, cause: &str) {
    finished.assert_code(2).assert_stderr_has(cause).assert_lacks("retrying");
}

/// The cluster has two NameNodes, serves only HTTPS, and encrypts its RPC and its transfers.
#[test]
fn a_strict_cluster_needs_no_java() {
    let k = Secure::start("scripts/hdfs-kerberos -s", &[]);
    results_and_data(&k);
    round_trip(&k.s, "swebhdfs://lab/saves", |command| {
        k.aim(command).env("PATH", std::env::var("PATH").unwrap());
    });
    a_fleet_keeps_its_tokens_to_itself(&k);
    variables_choose_the_user(&k);
    a_given_token_is_used_as_it_is(&k);

    let fetch = |variables: &[_]| k.fetch("hdfs://lab/run", "none", variables);
    assert_refused(fetch(&[("SSL_CERT_FILE", "")]), "SSL_CERT_FILE");
    let keytab = ("KRB5_CLIENT_KTNAME", "stale");
    let mut stale = k.s.read("cluster/guest.keytab");
    // A key's last byte precedes the four of its version.
    let mut end = 2;
    while let Some(length) = stale.get(end..end + 4) {
        end += 4 + u32::from_be_bytes(length.try_into().unwrap()) as usize;
        stale[end - 5] ^= 1;
    }
    k.s.write("stale", stale);
    assert_refused(fetch(&[keytab]), "does not accept the key of guest@LAB");
    assert_refused(fetch(&[keytab, ("KRB5PRINCIPAL", "other")]), "such as guest@LAB");
    k.kinit("-l 1s -c brief");
    assert_refused(fetch(&[("KRB5CCNAME", "FILE:brief")]), "that of trainer@LAB expired at");
}

fn results_and_data(k: &Secure) {
    let s = &k.s;
    s.write("model/sub/weights é", "weights");
    s.write("model/empty", "");
    let options = ["--output=model=hdfs://lab/run", "--checkpoint=kept=hdfs://lab/kept"];
    // The image's Kerberos library is never opened, which would wait for ever on this one.
    s.sh("mkdir lib; mkfifo lib/libgssapi_krb5.so.2");
    let mut job = k.job(&options, "mkdir -p kept; echo 1 >kept/last.pt; env; ls -l /proc/self/fd/");
    run(job.env("LD_LIBRARY_PATH", s.path("lib")))
        .assert_success()
        .assert_stderr_has("with Kerberos, as trainer@LAB")
        .assert_stdout_has("KRB5CCNAME=")
        .assert_lacks("HADOOP_TOKEN")
        .assert_lacks("memfd")
        .assert_lacks("warning");
    k.fetch("hdfs:///kept", "newest", &[]).assert_success();
    assert_eq!(s.text("newest/last.pt"), "1\n");

    k.fetch("hdfs://lab/run", "rpc", &[]).assert_success().assert_lacks("warning");
    s.assert_same_files("model", "rpc");
    // Only the server says that it wants Kerberos. The user is of another realm.
    let url = format!("swebhdfs://localhost:{}/run", k.port + 1);
    let visitor = [("HADOOP_CONF_DIR", "none"), ("KRB5KEYTAB", &k.file("visitor.keytab"))];
    k.fetch(&url, "web", &visitor).assert_success().assert_stderr_has("as visitor@CORP");
    s.assert_same_files("model", "web");
}

/// The agent stages in its own process, and then starts the step and the run.
fn a_fleet_keeps_its_tokens_to_itself(k: &Secure) {
    let job = "data: ['in=hdfs://lab/run']\nsetup: ['env >step']\n\
               output: ['out=hdfs://lab/fleet']\ncommand: [sh, -c, 'mkdir -p out; env >out/rank']";
    let mut fleet = k.s.fleet(job, &["run"]);
    run(k.aim(&mut fleet).env("PATH", path_with(&k.s.path("login")))).assert_success();
    k.fetch("hdfs://lab/fleet", "fleet", &[]).assert_success();
    for seen in ["host/step", "fleet/rank"].map(|file| k.s.text(file)) {
        assert!(seen.contains("KRB5CCNAME=") && !seen.contains("HADOOP_TOKEN"), "{seen}");
    }
}

/// The ticket cache is there each time.
fn variables_choose_the_user(k: &Secure) {
    k.s.write("owned/file", "");
    for (name, variable, value) in [
        ("guest", "KRB5_CLIENT_KTNAME", &*k.file("guest.keytab")),
        ("proxied", "HADOOP_PROXY_USER", "proxied"),
        ("trainer", "HADOOP_USER_NAME", "ignored"),
    ] {
        let output = format!("--output=owned=hdfs://lab/by/{name}");
        run(k.job(&[&output], "true").env(variable, value)).assert_success();
    }
    assert_eq!(k.hadoop("fs -stat %u /by/*/file"), "guest\nproxied\ntrainer\n");
}

fn a_given_token_is_used_as_it_is(k: &Secure) {
    k.hadoop("org.apache.hadoop.hdfs.tools.DelegationTokenFetcher --renewer trainer tokens");
    let given = [("KRB5CCNAME", "absent"), ("HADOOP_TOKEN_FILE_LOCATION", "tokens")];
    let urls = ["hdfs://lab/run".into(), format!("swebhdfs://localhost:{}/run", k.port + 1)];
    for (url, dest) in urls.iter().zip(["given-rpc", "given-web"]) {
        k.fetch(url, dest, &given).assert_success().assert_lacks("Kerberos");
        k.s.assert_same_files("model", dest);
    }
    // Without the CA, WebHDFS is out of reach.
    k.fetch(&urls[0], "given-only", &[given[0], given[1], ("SSL_CERT_FILE", "")])
        .assert_success()
        .assert_stderr_has("cannot ask whether files are still being written");
    assert_refused(k.fetch("hdfs://127.0.0.9/run", "none", &given), "has no token for it");
    k.hadoop("org.apache.hadoop.hdfs.tools.DelegationTokenFetcher --cancel tokens");
    for url in &urls {
        assert_refused(k.fetch(url, "none", &given), "HADOOP_TOKEN_FILE_LOCATION is not valid");
    }
}

/// A token lasts 8 s from each renewal, and can be used for 18 s in all. A ticket lasts 12 s.
#[test]
#[ignore = "heavy: outwaits several tokens"]
fn a_job_outlives_its_tokens_and_its_ticket() {
    let lifetimes = [
        "dfs.namenode.delegation.token.renew-interval=8000",
        "dfs.namenode.delegation.token.max-lifetime=80000",
    ];
    let k = Secure::start("scripts/hdfs-kerberos", &lifetimes);
    let job = |name: &str, scheme: &str, variable: (&str, &str)| {
        let url = format!("{scheme}://localhost:{}/{name}", k.port + u16::from(scheme != "hdfs"));
        let options = [
            &*format!("--output={name}={url}/out"),
            &format!("--checkpoint={name}-kept={url}/kept"),
        ];
        let script = format!(
            "mkdir -p {name} {name}-kept; echo 1 >{name}-kept/last.pt; sleep 45
             echo 2 >{name}-kept/last.pt; echo done >{name}/result"
        );
        Process::spawn(k.job(&options, &script).env(variable.0, variable.1))
    };
    k.kinit("-l 12s -r 1h -c renewable");
    k.kinit("-l 12s -r 12s -c final");
    let lasting = [
        ("cache", job("cache", "hdfs", ("KRB5CCNAME", "renewable"))),
        ("web", job("web", "webhdfs", ("KRB5CCNAME", "renewable"))),
        ("keytab", job("keytab", "hdfs", ("KRB5_CLIENT_KTNAME", "cluster/guest.keytab"))),
    ];
    let doomed = job("doomed", "hdfs", ("KRB5CCNAME", "final"));
    for (name, job) in lasting {
        job.wait().assert_success().assert_lacks("warning");
        for (folder, file, content) in [("out", "result", "done\n"), ("kept", "last.pt", "2\n")] {
            k.fetch(&format!("hdfs:///{name}/{folder}"), folder, &[]).assert_success();
            assert_eq!(k.s.text(&format!("{folder}/{file}")), content);
        }
    }
    let log = k.s.text("cluster/namenode.log");
    let count =
        |what: &str| log.lines().filter(|it| it.contains(what) && it.contains("guest")).count();
    assert!(count("Creating password") >= 3 && count("Token renewal") > count("Creating password"));
    doomed
        .wait()
        .assert_code(2)
        .assert_stderr_has("cannot renew the HDFS token, which lasts until")
        .assert_stderr_has("expired at");
}

#[test]
#[ignore = "heavy: a strict cluster of its own"]
fn a_token_survives_a_failover() {
    let k = Secure::start("scripts/hdfs-kerberos -s", &[]);
    let options = ["--output=a=hdfs://lab/a", "--output=b=swebhdfs://lab/b"];
    let script =
        "echo training; until [ -e go ]; do sleep 0.1; done; mkdir a b; echo 1 >a/f; echo 1 >b/f";
    let job = Process::spawn(&mut k.job(&options, script));
    job.wait_for("training");
    let active = k.s.text("cluster/nn2.pid").trim().parse().unwrap();
    nix::sys::signal::kill(Pid::from_raw(active), Signal::SIGKILL).unwrap();
    k.s.write("go", "");
    job.wait_for("retrying");
    k.hadoop("org.apache.hadoop.hdfs.tools.DFSHAAdmin -transitionToActive --forceactive nn1");
    job.wait().assert_success().assert_lacks("delegation=");
    assert_eq!(k.hadoop("fs -cat /a/f /b/f"), "1\n1\n");
}

#[test]
#[ignore = "heavy: a KDC and many JVMs"]
fn the_command_takes_over_where_webhdfs_is_off() {
    let k = Secure::start("scripts/hdfs-kerberos", &["dfs.webhdfs.enabled=false"]);
    let (s, url) = (&k.s, format!("hdfs://localhost:{}/a folder", k.port));
    s.mixed_folder("in", 6);
    run(k.job(&["--output", &format!("in={url}")], "true").envs(k.java())).assert_success();
    let java = k.java();
    let java = Vec::from_iter(java.iter().map(|(name, value)| (*name, value.as_str())));
    k.fetch(&url, "out", &java).assert_success().assert_stderr_has("bin/hadoop, because");
    s.assert_same_files("expected", "out");

    assert_refused(k.fetch(&url, "none", &[]), "WebHDFS is off");
    let absent = ("KRB5CCNAME", "absent");
    assert_refused(k.fetch(&url, "none", &[&java[..], &[absent]].concat()), "no valid ticket");
    s.write("bare/core-site.xml", site(&[]));
    let bare = [("HADOOP_CONF_DIR", "bare"), absent];
    assert_refused(k.fetch(&url, "none", &bare), "requires Kerberos");
    assert_refused(k.fetch(&url, "none", &[&java[..], &bare].concat()), "HADOOP_CONF_DIR");
}

#[test]
#[ignore = "heavy: a KDC and many JVMs"]
fn the_command_takes_over_in_an_encryption_zone() {
    let keys = Scratch::new();
    let provider = format!("jceks://file{}", keys.path("keys.jceks").display());
    let mut create = Command::new(need("hadoop").join("bin/hadoop"));
    create.args(["org.apache.hadoop.crypto.key.KeyShell", "create", "key", "-provider", &provider]);
    run(&mut create).assert_success();
    let setting = format!("dfs.encryption.key.provider.uri={provider}");
    let k = Secure::start("scripts/hdfs-kerberos", &[&setting]);
    k.hadoop("fs -mkdir /zone");
    k.hadoop("org.apache.hadoop.hdfs.tools.CryptoAdmin -createZone -keyName key -path /zone");

    // As where the NameNode names the key server, trainit's configuration does not.
    let (s, real) = (&k.s, need("hadoop").join("bin/hadoop"));
    s.sh("cp -r cluster/conf conf; sed -i /key.provider/d conf/hdfs-site.xml");
    s.write(
        "home/bin/hadoop",
        format!("#!/bin/sh\nHADOOP_CONF_DIR=cluster/conf exec {real:?} \"$@\"\n"),
    );
    s.sh("chmod +x home/bin/hadoop");
    s.write("out/file", "secret");
    let with_command = |command: &mut Command| {
        let command = k.aim(command).envs(k.java()).env("HADOOP_HOME", s.path("home"));
        run(command.env("HADOOP_CONF_DIR", "conf"))
            .assert_success()
            .assert_stderr_has("encryption zone");
    };
    with_command(&mut k.job(&["--output=out=hdfs:///zone/run"], "true"));
    with_command(&mut s.fetching("hdfs:///zone/run", "back"));
    s.assert_same_files("out", "back");
    assert_refused(k.fetch("hdfs:///zone/run", "none", &[]), "TRAINIT_HDFS_CLIENT=hadoop");
}

/// A KDC that answers each request with KRB_AP_ERR_SKEW, and the year 2020 as its time.
fn kdc_with_another_time() -> u16 {
    let der = |tag: u8, content: &[u8]| [&[tag, content.len() as u8], content].concat();
    let number = |field: u8, value| der(0xa0 + field, &der(2, &[value]));
    let name = [number(0, 2), der(0xa1, &der(0x30, &der(0x1b, b"krbtgt")))].concat();
    let fields = [
        number(0, 5),
        number(1, 30),
        der(0xa4, &der(0x18, b"20200101000000Z")),
        number(5, 0),
        number(6, 37),
        der(0xa9, &der(0x1b, b"LAB")),
        der(0xaa, &der(0x30, &name)),
    ];
    let error = der(0x7e, &der(0x30, &fields.concat()));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = client.read(&mut [0; 4096]);
            let _ = client.write_all(&[&[0, 0, 0, error.len() as u8], &error[..]].concat());
        }
    });
    port
}

#[test]
fn what_is_wrong_with_the_credentials_is_named_at_once() {
    let (s, ktutil) = (Scratch::new(), need("kerberos").join("bin/ktutil"));
    let web = Web::start(|_| Answer::new(401, "").with("WWW-Authenticate", "Negotiate"));
    let kdc = format!("[realms]\nLAB = {{\nkdc = 127.0.0.1:{}\n}}", kdc_with_another_time());
    s.write("krb5.conf", kdc);
    s.write("empty", "");
    s.write("text", "HDTS is how it begins");
    s.sh(&format!(
        "printf 'addent -password -p me@LAB -k 1 -e aes256-cts\\nthrowaway\\nwkt keytab\\n' |
         KRB5_CONFIG=empty {ktutil:?}; mkfifo pipe"
    ));
    let refused = |variables: &str, cause: &str| {
        let mut fetch = s.fetching(&format!("webhdfs://127.0.0.1:{}/set", web.port), "none");
        fetch.env("KRB5_CONFIG", "krb5.conf").env("KRB5CCNAME", "absent").env("PATH", "");
        fetch.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
        assert_refused(run(&mut fetch), cause);
    };
    refused("", "run kinit");
    refused("KRB5CCNAME=KCM:", "a KCM cache");
    refused("KRB5CCNAME=KEYRING:persistent:0", "a KEYRING cache");
    refused("KRB5CCNAME=DIR:absent", "`absent/tkt`");
    for file in ["absent", "empty", "text", "pipe"] {
        refused(&format!("KRB5CCNAME={file}"), "no valid ticket");
        refused(&format!("KRB5_CLIENT_KTNAME={file}"), "cannot read the keytab");
        refused(&format!("HADOOP_TOKEN_FILE_LOCATION={file}"), "hdfs fetchdt");
    }
    refused("KRB5_CLIENT_KTNAME=keytab KRB5_CONFIG=empty", "names no KDC for the realm LAB");
    refused("KRB5_CLIENT_KTNAME=FILE:keytab", "ahead of that of the KDC");
}
