//! The real SageMaker Python SDK runs `examples/sagemaker` in local mode.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

use crate::base::assert_has;
use crate::support::{
    Finished, Process, binary, docker, free_port, image, need, path_with, repo, run, unique,
};

/// The SDK always uses this name, so checkouts take turns.
const NETWORK: &str = "sagemaker-local";
const PATIENCE: Duration = Duration::from_secs(600);
const NO_TELEMETRY: &str =
    "{SchemaVersion: '1.0', SageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}}";

struct LocalMode {
    sdk: PathBuf,
    /// The binary alone, then the example's image.
    images: [String; 2],
    dir: TempDir,
    made_network: bool,
    _turn: File,
}

impl LocalMode {
    fn new() -> Self {
        let (sdk, base) = (need("sagemaker-sdk"), image("image-mpi-pip"));
        let turn = File::create(sdk.join("network.lock")).unwrap();
        turn.lock().unwrap();
        // Made here so that it is internal: the containers then reach nothing outside.
        let label = format!("--label=com.docker.compose.network={NETWORK}");
        let made_network =
            run(&mut docker(["network", "create", "--internal", &label, NETWORK])).code == 0;
        let images = ["trainit-binary", "trainit-sagemaker"].map(unique);
        let this =
            Self { sdk, images, dir: tempfile::tempdir().unwrap(), made_network, _turn: turn };

        let context = this.dir.path().join("context");
        fs::create_dir_all(context.join("dist")).unwrap();
        fs::copy(binary(), context.join("dist/trainit")).unwrap();
        let mut build = docker(["build", "--tag", &this.images[0], "--file"]);
        run(build.arg(repo("docker/Dockerfile")).arg(context)).assert_success();
        let mut build = docker(["build", "--tag", &this.images[1]]);
        build.arg(format!("--build-arg=BASE_IMAGE={base}"));
        build.arg(format!("--build-arg=TRAINIT_IMAGE={}", this.images[0]));
        build.arg(repo("examples/sagemaker"));
        Process::spawn(&mut build).deadline(PATIENCE).wait().assert_success();
        this
    }

    fn output(&self) -> PathBuf {
        self.dir.path().join("output")
    }

    fn run(&self, example: &str, args: &[&str]) -> Finished {
        if self.output().exists() {
            let earlier = self.dir.path().join(unique("earlier"));
            fs::rename(self.output(), earlier).unwrap();
        }
        let config = self.dir.path().join("config.yaml");
        fs::write(&config, NO_TELEMETRY).unwrap();
        let nowhere = format!("http://127.0.0.1:{}", free_port());
        let mut python = Command::new(self.sdk.join("bin/python"));
        python.arg(repo("examples/sagemaker").join(example));
        python.arg(&self.images[1]).arg(self.output()).args(args).env_clear();
        python.envs(std::env::vars().filter(|(name, _)| name.starts_with("DOCKER_")));
        python.env("PATH", path_with(&self.sdk)).env("HOME", self.dir.path());
        python.env("SAGEMAKER_USER_CONFIG_OVERRIDE", config).env("AWS_DEFAULT_REGION", "us-east-1");
        python.env("AWS_ACCESS_KEY_ID", "dummy").env("AWS_SECRET_ACCESS_KEY", "dummy");
        python.env("AWS_EC2_METADATA_DISABLED", "true");
        python.env("AWS_ENDPOINT_URL", &nowhere).env("https_proxy", &nowhere);
        Process::spawn(&mut python).deadline(PATIENCE).wait()
    }

    /// A file in one of the archives that the SDK packs after the job.
    fn artifact(&self, archive: &str, name: &str) -> String {
        let path = find(&self.output(), archive).unwrap_or_else(|| panic!("no {archive}"));
        let mut tar = tar::Archive::new(flate2::read::GzDecoder::new(File::open(path).unwrap()));
        let mut entries = tar.entries().unwrap().flatten();
        let mut entry = entries.find(|entry| entry.path().unwrap().ends_with(name)).expect(name);
        let mut text = String::new();
        entry.read_to_string(&mut text).unwrap();
        text
    }
}

impl Drop for LocalMode {
    fn drop(&mut self) {
        let ours = format!("--filter=ancestor={}", self.images[1]);
        let containers = run(&mut docker(["ps", "--all", "--quiet", &ours])).stdout;
        run(docker(["rm", "--force"]).args(containers.lines()));
        run(docker(["rmi"]).args(&self.images));
        if self.made_network {
            run(&mut docker(["network", "rm", NETWORK]));
        }
    }
}

fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    let mut paths = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    paths.find_map(|path| if path.ends_with(name) { Some(path) } else { find(&path, name) })
}

/// One test, because the image takes longer to build than a job to run.
#[test]
#[ignore = "heavy: installs the SageMaker SDK and builds an image"]
fn the_sdk_drives_the_image() {
    let sdk = LocalMode::new();
    an_estimator_runs_mpi_on_two_instances(&sdk);
    an_estimator_learns_why_its_job_failed(&sdk);
    a_model_trainer_takes_trainit_as_its_command(&sdk);
}

fn an_estimator_runs_mpi_on_two_instances(sdk: &LocalMode) {
    let finished = sdk.run("estimator.py", &[]);
    finished.assert_success().assert_stdout_has("rank 1 of 4 on algo-1");
    finished.assert_stdout_has("rank 3 of 4 on algo-2");
    assert_eq!(sdk.artifact("model.tar.gz", "weights.txt"), "2.000\n-3.000\n");
    assert_eq!(sdk.artifact("output.tar.gz", "success"), "");
}

fn an_estimator_learns_why_its_job_failed(sdk: &LocalMode) {
    sdk.run("estimator.py", &["--lr=1000"]).assert_code(1).assert_stdout_has("RuntimeError");
    let reason = sdk.artifact("output.tar.gz", "failure");
    assert_has(
        &reason,
        &["ExecuteUserScriptError: rank", "ExitCode 1", "FloatingPointError: diverged"],
    );
}

fn a_model_trainer_takes_trainit_as_its_command(sdk: &LocalMode) {
    sdk.run("model_trainer.py", &[]).assert_success().assert_stdout_has("rank 3 of 4 on algo-2");
    assert_eq!(sdk.artifact("model.tar.gz", "weights.txt"), "2.000\n-3.000\n");
}
