//! Code from, and intermediate output to, a real S3 server.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::base::{Base, SHOW, Seen, assert_has};
use crate::support::{Finished, Process, Signal, free_port, minio_server, need, run, wait_until};

const KEYS: [(&str, &str); 3] = [
    ("AWS_ACCESS_KEY_ID", "trainit"),
    ("AWS_SECRET_ACCESS_KEY", "not-a-real-secret"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
];
/// MinIO refuses a request that is signed for any other.
const REGION: &str = "eu-west-3";

/// A server with the bucket `jobs`.
struct Minio {
    url: String,
    prefix: PathBuf,
    _server: Process,
    _dir: TempDir,
}

impl Minio {
    fn start() -> Self {
        let (prefix, dir) = (need("minio"), tempfile::tempdir().unwrap());
        let address = format!("127.0.0.1:{}", free_port());
        let mut server = minio_server(&address, dir.path(), KEYS[0].1, KEYS[1].1);
        server.env("MINIO_SITE_REGION", REGION).arg(dir.path().join("disk"));
        let _server = Process::spawn(&mut server);
        let minio = Self { url: format!("http://{address}"), prefix, _server, _dir: dir };
        wait_until("MinIO has made the bucket", || minio.client(&["mb", "s3://jobs"]).code == 0);
        minio
    }

    fn client(&self, args: &[&str]) -> Finished {
        let mut client = Command::new(self.prefix.join("bin/s5cmd"));
        client.env_clear().envs(KEYS).env("AWS_REGION", REGION);
        run(client.args(["--retry-count=0", "--endpoint-url", &self.url]).args(args))
    }

    fn intermediate(&self, name: &str) -> String {
        let url = format!("s3://jobs/out/job-1/output/intermediate/{name}");
        self.client(&["cat", "--raw", &url]).stdout
    }

    fn train(&self, base: &Base) -> Command {
        let mut train = base.train();
        train.envs(KEYS).env("S3_ENDPOINT_URL", &self.url).env("TRAINING_JOB_NAME", "job-1");
        train
    }
}

#[test]
fn code_is_downloaded_in_the_jobs_region() {
    let (base, minio) = (Base::empty(), Minio::start());
    let tarball = base.tarball("code.tar.gz", &[("train.py", SHOW), ("lib/util.py", "")]);
    let url = "s3://jobs/job-1/source/sourcedir.tar.gz";
    minio.client(&["cp", tarball.to_str().unwrap(), url]).assert_success();
    let submit = |url: &str| {
        let directory = json!(url).to_string();
        base.hyperparameters(
            json!({"sagemaker_submit_directory": directory, "sagemaker_region": REGION}),
        );
        minio.train(&base)
    };

    run(&mut submit("s3://jobs/absent.tar.gz")).assert_code(65);
    assert_has(&base.failure(), &["sagemaker_submit_directory", "s3://jobs/absent.tar.gz"]);
    run(submit(url).env("AWS_SECRET_ACCESS_KEY", "hunter2")).assert_code(2).assert_lacks("hunter2");
    assert_has(&base.failure(), &["refused"]);
    Seen::one(&run(&mut submit(url))).assert_env(&[&format!("SM_MODULE_DIR={url}")]);
    assert!(base.path("code/lib/util.py").exists());
}

#[test]
fn intermediate_output_is_synced_during_the_job_and_after_a_stop() {
    let (base, minio) = (Base::empty(), Minio::start());
    base.write("code/train.py", include_str!("programs/intermediate.py"));
    base.write("output/intermediate/earlier.txt", "earlier");
    base.hyperparameters(
        json!({"sagemaker_s3_output": "s3://jobs/out/", "sagemaker_region": REGION}),
    );
    let job = Process::spawn(&mut minio.train(&base));
    job.wait_for("training");
    for (name, text) in
        [("earlier.txt", "earlier"), ("a/b/é #1%41*.txt", "deep"), ("moved/in.txt", "moved")]
    {
        wait_until(&format!("{name} is uploaded"), || minio.intermediate(name) == text);
    }

    job.signal(Signal::SIGTERM);
    job.wait().assert_code(3).assert_lacks("cannot");
    for (name, text) in [("step.txt", "199"), ("renamed.txt", "whole"), ("moved/late.txt", "late")]
    {
        assert_eq!(minio.intermediate(name), text);
    }
    assert_eq!(minio.client(&["ls", "s3://jobs/*/many/*"]).stdout.lines().count(), 50);
    let mut left: Vec<_> =
        base.path("output").read_dir().unwrap().map(|e| e.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(left, ["failure", "intermediate"]);
}

#[test]
fn a_failed_upload_is_only_logged() {
    let base = Base::empty();
    base.write(
        "code/train.py",
        "import os; open(os.environ['SM_OUTPUT_INTERMEDIATE_DIR'] + '/a', 'w')",
    );
    for (url, logged) in
        [("file:///mounted", ""), ("s3://jobs/out", "cannot upload the intermediate file a")]
    {
        let mut train = base.hyperparameters(json!({"sagemaker_s3_output": url})).train();
        train.envs(KEYS).env("S3_ENDPOINT_URL", format!("http://127.0.0.1:{}", free_port()));
        let finished = run(train.arg("--retry-timeout=1s"));
        finished.assert_success().assert_stderr_has(logged);
        assert_eq!(finished.stderr.contains("upload"), !logged.is_empty(), "{finished}");
    }
}
