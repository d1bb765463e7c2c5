//! Credential services that fail for a while, against mocks on loopback.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use crate::bucket_mock::{Mock, Reply, error};
use crate::kit::Scratch;
use crate::servers::{Answer, Asked};
use crate::support::{free_port, run};

const KEYS: &str = r#"{"AccessKeyId": "granted", "SecretAccessKey": "s", "Token": "t",
    "access_token": "granted", "expires_in": 3600, "expires_on": "9999999999"}"#;

/// Every kind of credential service. `fault` is asked with the number of each request, from 0.
fn service(fault: impl Fn(usize, &Asked) -> Option<Reply> + Send + Sync + 'static) -> Mock {
    let count = AtomicUsize::new(0);
    Mock::start(move |asked, _| {
        let has_ticket = asked.header("x-aws-ec2-metadata-token") == "ticket";
        let usual = match asked.target.as_str() {
            "/latest/api/token" => Answer::new(200, "ticket"),
            path if path.starts_with("/latest") && !has_ticket => Answer::new(401, ""),
            path if path.ends_with("credentials/") => Answer::new(200, "role\n"),
            "/" => Answer::new(
                200,
                "<AccessKeyId>granted</AccessKeyId><SecretAccessKey>s</SecretAccessKey>",
            ),
            _ => Answer::new(200, KEYS),
        };
        fault(count.fetch_add(1, SeqCst), asked).or(Some(Reply::Whole(usual)))
    })
}

fn private_bucket() -> Mock {
    let bucket = Mock::start(|asked, _| {
        let known = asked.header("authorization").contains("granted");
        (!known).then(|| Reply::Whole(error(403, "AccessDenied")))
    });
    bucket.with(&[("f", "content")])
}

fn fetching(s: &Scratch, kind: &str, service: &str, bucket: &Mock) -> Command {
    let scheme = if ["gs", "az"].contains(&kind) { kind } else { "s3" };
    let mut fetch = s.fetching(&format!("{scheme}://box/f"), "out");
    let (url, host) = (&*bucket.url, service.trim_start_matches("http://"));
    fetch.envs([("AWS_ENDPOINT_URL_S3", url), ("GOOGLE_BASE_URL", url), ("HTTPS_PROXY", url)]);
    fetch.envs([("AZURE_STORAGE_ENDPOINT", url), ("AZURE_STORAGE_ACCOUNT", "lab")]);
    fetch.envs([("GCE_METADATA_HOST", host), ("GCE_METADATA_IP", host)]);
    fetch.env("IDENTITY_ENDPOINT", format!("{service}/identity"));
    fetch.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", service);
    s.write("token", "proof");
    match kind {
        "instance" => fetch.env("AWS_EC2_METADATA_DISABLED", "false"),
        "container" => fetch.env("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{service}/task")),
        "sts" => fetch.envs([
            ("AWS_ENDPOINT_URL_STS", service),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "token"),
            ("AWS_ROLE_ARN", "arn"),
        ]),
        _ => &mut fetch,
    };
    fetch
}

fn was_never_anonymous(bucket: &Mock) -> bool {
    bucket.bucket.asked().iter().all(|asked| !asked.header("authorization").is_empty())
}

#[test]
fn a_hiccup_is_retried_and_no_request_goes_without_credentials() {
    let s = Scratch::new();
    let kinds = ["instance", "container", "sts", "gs", "az"];
    let busy = kinds.into_iter().flat_map(|kind| [(kind, 429, ""), (kind, 503, "")]);
    let own = [("sts", 400, "IDPCommunicationError"), ("sts", 400, "Throttling"), ("az", 410, "")];
    for (kind, status, code) in busy.chain(own) {
        let service =
            service(move |number, _| (number < 4).then(|| Reply::Whole(error(status, code))));
        let bucket = private_bucket();
        run(&mut fetching(&s, kind, &service.url, &bucket)).assert_success();
        assert!(was_never_anonymous(&bucket), "{kind} {status}");
    }
    for step in 0..3 {
        for fault in [|| Reply::HangUp, || Reply::Whole(error(429, ""))] {
            let (service, bucket) =
                (service(move |n, _| (n == step).then(fault)), private_bucket());
            run(&mut fetching(&s, "instance", &service.url, &bucket)).assert_success();
            assert!(was_never_anonymous(&bucket), "{step}");
        }
    }
}

#[test]
fn a_slow_metadata_service_is_waited_for() {
    let s = Scratch::new();
    let slow = |millis| {
        service(move |_, asked| {
            sleep(Duration::from_millis(if asked.method == "PUT" { millis } else { 0 }));
            None
        })
    };
    let (service, bucket) = (slow(1200), private_bucket());
    run(&mut fetching(&s, "instance", &service.url, &bucket)).assert_success();
    assert!(was_never_anonymous(&bucket));

    let service = slow(1200);
    run(fetching(&s, "instance", &service.url, &bucket).env("AWS_METADATA_SERVICE_TIMEOUT", "20"))
        .assert_success();
    assert_eq!(service.bucket.count("PUT", "token"), 1);
}

#[test]
fn a_service_that_seemed_absent_is_asked_again_when_the_bucket_refuses() {
    let s = Scratch::new();
    for (attempts, stays_signed) in [("1", false), ("2", true)] {
        let (service, bucket) =
            (service(|n, _| (n < 3).then_some(Reply::HangUp)), private_bucket());
        let mut fetch = fetching(&s, "instance", &service.url, &bucket);
        run(fetch.env("AWS_METADATA_SERVICE_NUM_ATTEMPTS", attempts)).assert_success();
        assert_eq!(was_never_anonymous(&bucket), stays_signed);
    }
}

#[test]
fn with_no_metadata_service_a_public_bucket_is_read_and_a_private_one_says_why() {
    let s = Scratch::new();
    let public = Mock::plain().with(&[("f", "content")]);
    let silent = service(|_, _| Some(Reply::Silence));
    let other_cloud = service(|_, _| Some(Reply::Whole(Answer::new(404, ""))));
    let too_far = service(|_, asked| (asked.method == "PUT").then_some(Reply::Silence));
    let closed = format!("http://127.0.0.1:{}", free_port());
    let fetch = |url: &str, bucket: &Mock| {
        run(fetching(&s, "instance", url, bucket).env("AWS_METADATA_SERVICE_TIMEOUT", "0.5"))
    };
    for url in [&silent.url, &other_cloud.url, &too_far.url, &closed] {
        assert!(!fetch(url, &public).assert_success().stderr.contains("retrying"));
    }
    fetch(&closed, &private_bucket()).assert_code(2).assert_stderr_has("no AWS credentials");
    fetch(&too_far.url, &private_bucket()).assert_code(2).assert_stderr_has("hop limit");
}

#[test]
fn a_refusal_of_the_credential_service_is_not_retried() {
    let s = Scratch::new();
    for kind in ["container", "sts", "gs", "az"] {
        let service = service(|_, _| Some(Reply::Whole(error(403, "AccessDenied"))));
        let done = run(&mut fetching(&s, kind, &service.url, &private_bucket()));
        assert!(!done.assert_code(2).stderr.contains("retrying"), "{kind}");
    }
}

#[test]
fn keys_from_before_the_command_are_replaced_once_they_are_refused() {
    let s = Scratch::new();
    let bucket = Mock::start(|asked, _| {
        let is_revoked = asked.header("authorization").contains("=granted/");
        let is_result = asked.target.contains("weights");
        (is_revoked && is_result).then(|| Reply::Whole(error(403, "AccessDenied")))
    });
    s.write("keys", KEYS.replacen('{', r#"{"Expiration": "2999-01-01T00:00:00Z", "#, 1));
    s.write(".aws/config", "[default]\ncredential_process = cat keys");
    s.write("model/weights", "1");
    let mut job = s.trainit();
    job.args(["--output", "model=s3://box/run", "sed", "-i", "s/granted/renewed/", "keys"]);
    bucket.aim(&mut job).env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY");
    run(&mut job).assert_success();
    assert_eq!(bucket.bucket.keys(), ["run/weights"]);
}
