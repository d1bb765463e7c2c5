//! `TRAINIT_CHECKPOINT` under `trainit train`.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::base::Base;
use crate::support::run;

/// Makes the save after the one that it is given.
const TRAIN: &str = r#"
import os, sys
print("given", sys.argv[1:])
step = int(open(sys.argv[-1] + "/model.pt").read()) + 1 if "--from" in sys.argv else 1
os.makedirs(f"{os.environ['OUT']}/step-{step}")
open(f"{os.environ['OUT']}/step-{step}/model.pt", "w").write(str(step))
"#;

/// Runs on a machine that has yet to fetch the code. Returns the output.
fn train(base: &Base, out: &str, url: &str) -> String {
    let code = base.tarball("source.tar.gz", &[("train.py", TRAIN)]);
    base.hyperparameters(json!({"sagemaker_submit_directory": code, "epochs": "3"}));
    let mut job = base.train();
    job.env("OUT", out).env("TRAINIT_CHECKPOINT", format!("{out}{url}"));
    job.env("TRAINIT_FLAGS_FROM_ENV", "TRAINIT_RESUME_FROM=--from");
    run(&mut job).assert_success().stdout.replace(base.root().to_str().unwrap(), "")
}

#[test]
fn a_new_machine_goes_on_from_the_url() {
    let store = tempfile::tempdir().unwrap();
    let url = format!("={}", store.path().display());
    assert_eq!(train(&Base::empty(), "out", &url), "given ['--epochs', '3']\n");
    let second = train(&Base::empty(), "out", &url);
    assert_eq!(second, "given ['--epochs', '3', '--from', '/code/out/step-1']\n");
}

#[test]
fn a_folder_that_sagemaker_has_synced_back_is_taken_as_whole() {
    let base = Base::empty();
    let (volume, synced) = (base.path("volume"), base.path("synced"));
    let out = volume.join("checkpoints").display().to_string();
    train(&base, &out, "");
    // The files and the ledger come back with other times and inodes.
    run(Command::new("cp").arg("-r").arg(&volume).arg(&synced)).assert_success();
    fs::remove_dir_all(&volume).unwrap();
    fs::rename(&synced, &volume).unwrap();
    let second = train(&base, &out, "");
    assert_eq!(second, "given ['--epochs', '3', '--from', '/volume/checkpoints/step-1']\n");
}

#[test]
fn hosts_that_run_alone_cannot_share_a_url() {
    let base = Base::new();
    base.resources(json!({"hosts": ["localhost", "127.0.0.2"]}));
    let plan = |checkpoint: &str| {
        run(base.trainit().args(["plan", "train"]).env("TRAINIT_CHECKPOINT", checkpoint))
    };
    plan("out=/store").assert_code(2).assert_stderr_has("each host would be a job of its own");
    plan("/out").assert_success().assert_stdout_has("/out (no URL");
    base.hyperparameters(json!({"sagemaker_torch_distributed_enabled": "true"}));
    plan("out=/store").assert_success().assert_stdout_has("out -> /store");
}
