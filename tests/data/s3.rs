//! A real S3 server: MinIO.

use std::path::PathBuf;
use std::process::Command;

use crate::kit::Scratch;
use crate::servers::{Answer, Harm, Relay, Web, troubled};
use crate::support::{Process, Random, Signal, free_port, minio_server, need, run};

const KEY: &str = "minio-test-key";

pub struct Minio {
    port: u16,
    url: String,
    prefix: PathBuf,
    _server: Process,
}

impl Minio {
    /// With the bucket `bucket`. It serves HTTPS if the folder holds `certs/`.
    pub fn start(s: &Scratch) -> Self {
        let (prefix, port) = (need("minio"), free_port());
        std::fs::create_dir_all(s.path("minio/bucket")).unwrap();
        let mut server = minio_server(&format!("127.0.0.1:{port}"), &s.path(""), KEY, KEY);
        server.current_dir(s.path("")).args(["--certs-dir=certs", "minio"]);
        let scheme = if s.path("certs").exists() { "https" } else { "http" };
        let server = Process::spawn(&mut server);
        server.wait_for("API:");
        Self { port, url: format!("{scheme}://127.0.0.1:{port}"), prefix, _server: server }
    }

    pub fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs([
            ("AWS_ACCESS_KEY_ID", KEY),
            ("AWS_SECRET_ACCESS_KEY", KEY),
            ("AWS_ENDPOINT_URL", &self.url),
        ])
    }

    /// An independent client.
    pub fn s5cmd(&self, s: &Scratch, args: &[&str]) {
        let mut command = Command::new(self.prefix.join("bin/s5cmd"));
        command
            .env_clear()
            .envs([("AWS_REGION", "us-east-1"), ("AWS_EC2_METADATA_DISABLED", "true")]);
        command.current_dir(s.path("")).args(["--endpoint-url", &self.url]).args(args);
        run(self.aim(&mut command)).assert_success();
    }
}

#[test]
fn exactly_the_folder_arrives_and_follows_its_changes() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    s.mixed_folder("in", 1);
    minio.s5cmd(&s, &["cp", "in/", "s3://bucket/train/"]);
    minio.s5cmd(&s, &["cp", "in/table.csv.gz", "s3://bucket/train-old/sibling"]);
    let fetch = |source: &str, dest: &str| run(minio.aim(&mut s.fetching(source, dest)));
    fetch("s3://bucket/train", "out").assert_success();
    s.assert_same_files("expected", "out");
    fetch("s3://bucket/train/", "out").assert_stderr_has("up to date");

    s.sh("echo new >expected/table.csv.gz; rm -r expected/one");
    minio.s5cmd(&s, &["cp", "expected/table.csv.gz", "s3://bucket/train/"]);
    minio.s5cmd(&s, &["rm", "s3://bucket/train/one.tar.gz"]);
    fetch("s3://bucket/train", "out").assert_stderr_has("1 file,");
    s.assert_same_files("expected", "out");

    fetch("s3://bucket/tra", "none").assert_code(65).assert_stderr_has("no files");
    fetch("s3://absent/train", "none").assert_code(65).assert_stderr_has("NoSuchBucket");
    let mut wrong = s.fetching("s3://bucket/train", "none");
    run(minio.aim(&mut wrong).env("AWS_SECRET_ACCESS_KEY", "wrong"))
        .assert_code(2)
        .assert_stderr_has("SignatureDoesNotMatch");
    let mut anonymous = s.fetching("s3://bucket/train", "none");
    run(anonymous.env("AWS_ENDPOINT_URL", &minio.url))
        .assert_code(2)
        .assert_stderr_has("no AWS credentials");
}

#[test]
fn bad_connections_kills_and_a_replaced_object_all_end_in_the_exact_tree() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    s.mixed_folder("in", 2);
    minio.s5cmd(&s, &["cp", "in/", "s3://bucket/in/"]);
    let through = |relay: &Relay, dest: &str| {
        let mut fetch = s.fetching("s3://bucket/in", dest);
        Process::spawn(
            minio
                .aim(&mut fetch)
                .env("AWS_ENDPOINT_URL", &relay.url)
                .args(["--connections=2", "--idle-timeout=2s"]),
        )
    };
    let relay = Relay::to(minio.port, troubled);
    through(&relay, "troubled").wait().assert_success();
    s.assert_same_files("expected", "troubled");
    assert!(relay.harmed() >= 3);

    let (relay, mut random) = (Relay::to(minio.port, |_| Harm::None), Random(5));
    for round in 0..6 {
        let dest = format!("killed{round}");
        relay.hold_after(100_000 + random.below(1_900_000) as u64);
        let doomed = through(&relay, &dest);
        relay.wait_until_held();
        doomed.signal(Signal::SIGKILL);
        doomed.wait();
        s.assert_nothing_staged(&dest);
        relay.release();
        through(&relay, &dest).wait().assert_success().assert_stderr_has("reused");
        s.assert_same_files("expected", &dest);
    }

    relay.hold_after(50_000);
    let overtaken = through(&relay, "overtaken");
    relay.wait_until_held();
    s.sh("echo new >expected/one/a.bin; tar -C expected -czf one.tar.gz one");
    minio.s5cmd(&s, &["cp", "one.tar.gz", "s3://bucket/in/"]);
    relay.release();
    overtaken.wait().assert_success().assert_stderr_has("changed while it was read");
    s.assert_same_files("expected", "overtaken");
}

#[test]
fn outputs_are_uploaded_after_success_failure_and_a_stop() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    s.write("model/sub/weights é.bin", Random(3).bytes(1_000_003).repeat(18));
    let job = |url: &str, script: &str| {
        let mut job = s.trainit();
        job.args(["--output", &format!("model={url}"), "--", "sh", "-c", script]);
        Process::spawn(minio.aim(&mut job))
    };
    for (name, script, code) in [
        ("good", "echo good >model/state", 0),
        ("bad", "echo bad >model/state; rm -r model/sub; exit 3", 3),
        (
            "stopped",
            "trap 'echo saved >model/state; exit 7' TERM; echo running; while :; do sleep 0.05; done",
            7,
        ),
    ] {
        let job = job(&format!("s3://bucket/{name}"), script);
        if name == "stopped" {
            job.wait_for("running");
            job.signal(Signal::SIGTERM);
        }
        job.wait().assert_code(code);
        minio.s5cmd(&s, &["cp", &format!("s3://bucket/{name}/*"), &format!("{name}/")]);
        s.assert_same_files("model", name);
    }
    let failed = job("s3://absent/x", "true").wait();
    assert_ne!(failed.code, 0);
    failed.assert_stderr_has("cannot upload").assert_stderr_has("NoSuchBucket");
}

#[test]
fn a_private_ca_is_trusted_only_when_named() {
    let (s, openssl) = (Scratch::new(), need("openssl"));
    s.sh(&format!(
        "mkdir certs; new='{}/bin/openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
         $new -subj /CN=ca -keyout ca.key -out ca.pem
         $new -subj /CN=store -keyout certs/private.key -out certs/public.crt -CA ca.pem -CAkey ca.key \
           -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        openssl.display()
    ));
    let minio = Minio::start(&s);
    s.write("in/x", "content");
    minio.s5cmd(&s, &["--no-verify-ssl", "cp", "in/x", "s3://bucket/x"]);
    run(minio.aim(&mut s.fetching("s3://bucket/x", "out")))
        .assert_code(2)
        .assert_stderr_has("SSL_CERT_FILE");
    run(minio.aim(&mut s.fetching("s3://bucket/x", "out")).env("AWS_CA_BUNDLE", "ca.pem"))
        .assert_success();
    s.assert_same_files("in", "out");
    let link = format!("{}/minio/health/live", minio.url);
    s.fetch(&link, "link").assert_code(2).assert_stderr_has("certificate");
    run(s.fetching(&link, "link").env("SSL_CERT_FILE", "ca.pem")).assert_success();
}

#[test]
fn profiles_give_keys_an_endpoint_a_process_and_a_role() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    s.write("in/x", "content");
    minio.s5cmd(&s, &["cp", "in/x", "s3://bucket/x"]);
    let keys = format!("<AccessKeyId>{KEY}</AccessKeyId><SecretAccessKey>{KEY}</SecretAccessKey>");
    let sts = Web::start(move |_| Answer::new(200, &*keys));
    s.write(".aws/credentials", format!(
        "\u{feff}[default]\r\naws_access_key_id = {KEY} \r\naws_secret_access_key={KEY}\r\n\r\n[base]\naws_access_key_id=base\naws_secret_access_key=base"
    ));
    s.write(
        "keys.json",
        format!(r#"{{"Version": 1, "AccessKeyId": "{KEY}", "SecretAccessKey": "{KEY}"}}"#),
    );
    s.write(".aws/config", format!(
        "[default]\nendpoint_url = {0}\n# a comment\n[profile helper]\nendpoint_url = {0}\ncredential_process = cat keys.json\n\
         [profile role]\nservices = lab\nrole_arn = arn:role\nsource_profile = base\n\
         [services lab]\ns3 =\n  endpoint_url = {0}\nsts =\n  endpoint_url = {1}\n",
        minio.url, sts.url
    ));
    for profile in ["default", "helper", "role"] {
        run(s.fetching("s3://bucket/x", profile).env("AWS_PROFILE", profile)).assert_success();
        s.assert_same_files("in", profile);
    }
    let assumed = &sts.asked()[0];
    assert!(
        assumed.target.contains("Action=AssumeRole&")
            && assumed.header("authorization").contains("Credential=base/")
    );
    run(minio.aim(&mut s.fetching("s3://bucket/x", "out")).env("AWS_PROFILE", "typo"))
        .assert_code(2)
        .assert_stderr_has("`typo`");
}
