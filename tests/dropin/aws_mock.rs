//! CodeArtifact and a bucket's region, against a stand-in on loopback.

use std::process::Command;

use serde_json::json;

use crate::base::{Base, Seen, assert_has};
use crate::support::{Process, need, repo, run};

const DOMAIN: &str = "arn:aws:codeartifact:eu-west-1:111122223333:repository/corp";

/// The mock, and `trainit train` with every address pointing at it.
fn mocked(base: &Base) -> (Process, Command) {
    let mut python = Command::new(need("sagemaker-training").join("bin/python"));
    python.arg(repo("tests/dropin/programs/aws_mock.py")).arg(base.wheel("index"));
    let mock = Process::spawn(&mut python);
    let url = mock.wait_for("serving ").replace("serving ", "");
    let mut train = base.train();
    train.env("AWS_ENDPOINT_URL_CODEARTIFACT", &url).env("S3_ENDPOINT_URL", &url);
    train.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{url}/credentials"));
    train.env_remove("PIP_NO_INDEX").env("PIP_INDEX_URL", format!("{url}/another-index"));
    (mock, train)
}

#[test]
fn requirements_come_from_codeartifact_and_its_token_shows_nowhere() {
    let base = Base::empty();
    let (_mock, mut train) = mocked(&base);
    train.env("CA_REPOSITORY_ARN", format!("{DOMAIN}/wheels")).arg("--log-level=debug");
    base.write("code/train.py", "import helper, os; print('answer', helper.ANSWER, os.environ)");
    base.write("code/requirements.txt", "helper\n");
    run(&mut train).assert_success().assert_stdout_has("answer 42").assert_lacks("hunter2");

    base.write("code/requirements.txt", "absent-package\n");
    run(&mut train).assert_code(1).assert_lacks("hunter2");
    assert!(!base.failure().contains("hunter2"));
}

#[test]
fn a_bad_arn_or_a_refused_call_fails_the_job() {
    let base = Base::new();
    let (_mock, mut train) = mocked(&base);
    base.write("code/requirements.txt", "helper\n");
    for (arn, why) in [
        (DOMAIN.into(), "is not of the form"),
        (DOMAIN.replace("eu-west-1", "a/b") + "/wheels", "is not of the form"),
        (format!("{DOMAIN}/misspelt"), "Repository not found"),
        (DOMAIN.replace("eu-west-1", "us-east-2") + "/wheels", "does not match"),
    ] {
        run(train.env("CA_REPOSITORY_ARN", arn)).assert_code(2).assert_lacks("SEEN");
        assert_has(&base.failure(), &["CA_REPOSITORY_ARN", why]);
    }
}

#[test]
fn the_tensorflow_image_learns_the_region_of_the_model_bucket() {
    let base = Base::new();
    let (_mock, mut train) = mocked(&base);
    train.env("SAGEMAKER_TRAINING_MODULE", "sagemaker_tensorflow_container.training:main");
    for (bucket, region) in [("faraway", "S3_REGION=ap-south-1"), ("silent", "S3_REGION=eu-west-1")]
    {
        base.hyperparameters(
            json!({"model_dir": format!("s3://{bucket}/m"), "sagemaker_region": "eu-west-1"}),
        );
        Seen::one(&run(&mut train)).assert_env(&[region]);
    }
}
