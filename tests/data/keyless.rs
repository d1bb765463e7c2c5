//! Buckets that are reached without keys of their own, against mocks that follow the makers' docs.

use std::collections::HashMap;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::bucket_mock::{Mock, Reply, error, parameter};
use crate::kit::Scratch;
use crate::servers::{Answer, Asked, Web};
use crate::support::{free_port, run, write_program};

const AUDIENCE: &str =
    "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/q";
const JWT: &str = "urn:ietf:params:oauth:token-type:jwt";
const IMPERSONATE: &str = "/v1/projects/-/serviceAccounts/sa@lab.test:generateAccessToken";
const ALLOW: &str = "GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES";

/// Takes only tokens that start so.
fn private_bucket(token: &'static str) -> Mock {
    let bucket = Mock::start(move |asked, _| {
        let is_known = asked.header("authorization").starts_with(&format!("Bearer {token}"));
        (!is_known).then(|| Reply::Whole(error(401, "AccessDenied")))
    });
    bucket.with(&[("d/f", "content"), ("d/g", "more")])
}

/// Points the buckets, the proxy and the metadata services at loopback.
fn aim<'a>(command: &'a mut Command, bucket: &Mock, metadata: &str) -> &'a mut Command {
    let (url, host) = (&*bucket.url, metadata.trim_start_matches("http://"));
    command.envs([("GOOGLE_BASE_URL", url), ("AZURE_STORAGE_ENDPOINT", url), ("HTTPS_PROXY", url)]);
    command.envs([("GCE_METADATA_HOST", host), ("GCE_METADATA_IP", host)])
}

fn form(asked: &Asked) -> HashMap<String, String> {
    url::form_urlencoded::parse(&asked.body).into_owned().collect()
}

/// Google's two services, a provider of tokens, and EC2's metadata service.
fn services(life: u32) -> Web {
    let count = AtomicUsize::new(0);
    Web::start(move |asked| {
        let has_ticket = asked.header("x-aws-ec2-metadata-token") == "ticket";
        let body = match (&*asked.method, &*asked.target) {
            ("POST", "/v1/token") if form(asked)["subject_token"] == "forged" => {
                let why = json!({"error": "invalid_grant", "error_description": "wrong audience"});
                return Answer::new(400, why.to_string());
            }
            ("POST", "/v1/token") => {
                let token = format!("federated{}", count.fetch_add(1, SeqCst));
                json!({"access_token": token, "expires_in": life}).to_string()
            }
            ("POST", IMPERSONATE) if asked.header("authorization") == "Bearer federated0" => {
                json!({"accessToken": "impersonated", "expireTime": "2999-01-01T00:00:00Z"})
                    .to_string()
            }
            ("GET", "/id") if asked.header("metadata") == "True" => r#"{"id": "proof"}"#.into(),
            ("PUT", "/ticket") => "ticket".into(),
            ("GET", "/zone") if has_ticket => "eu-west-1b".into(),
            ("GET", "/roles") if has_ticket => "trainer\n".into(),
            ("GET", "/roles/trainer") if has_ticket => {
                json!({"AccessKeyId": "role", "SecretAccessKey": "s", "Token": "t"}).to_string()
            }
            _ => return Answer::new(403, r#"{"error": {"message": "lacks a permission"}}"#),
        };
        Answer::new(200, body)
    })
}

/// A fetch as an external account with these fields.
fn federated(s: &Scratch, services: &Web, bucket: &Mock, fields: Value) -> Command {
    let mut account = json!({
        "type": "external_account", "audience": AUDIENCE, "subject_token_type": JWT,
        "token_url": format!("{}/v1/token", services.url),
    });
    account.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    s.write("account.json", account.to_string());
    let mut fetch = s.fetching("gs://box/d", &format!("out{}", services.port));
    aim(&mut fetch, bucket, &services.url).env("GOOGLE_APPLICATION_CREDENTIALS", "account.json");
    fetch
}

fn exchanges(services: &Web) -> Vec<HashMap<String, String>> {
    services.asked().iter().filter(|asked| asked.target == "/v1/token").map(form).collect()
}

fn program_output(token: &str, expires: u64) -> String {
    json!({"version": 1, "success": true, "token_type": JWT, "id_token": token, "expiration_time": expires})
        .to_string()
}

#[test]
fn an_external_account_takes_its_proof_from_a_file_a_url_or_a_program() {
    let s = Scratch::new();
    s.write("text", "proof\n");
    s.write("json", r#"{"id": "proof"}"#);
    s.write("fresh", program_output("proof", 1 << 40));
    s.write("stale", program_output("old", 1));
    let script = r#"test "$1 $GOOGLE_EXTERNAL_ACCOUNT_AUDIENCE" = "a b AUD" && cat fresh"#;
    write_program(
        &s.path("prove"),
        format!("#!/bin/sh\n{}", script.replace("AUD\"", &format!("{AUDIENCE}\""))),
        0o755,
    );
    let format = json!({"type": "json", "subject_token_field_name": "id"});
    for number in 0..5 {
        let (services, bucket) = (services(3600), private_bucket("federated"));
        let (url, command) =
            (format!("{}/id", services.url), format!("{} 'a b'", s.path("prove").display()));
        let source = &json!([
            {"file": "text"},
            {"file": "json", "format": format},
            {"url": url, "headers": {"Metadata": "True"}, "format": format},
            {"executable": {"command": command, "output_file": "stale"}},
            {"executable": {"command": "/bin/false", "output_file": "fresh"}},
        ])[number];
        let mut fetch = federated(&s, &services, &bucket, json!({"credential_source": source}));
        run(fetch.env(ALLOW, "1")).assert_success().assert_lacks("proof");
        let expected = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("scope", "https://www.googleapis.com/auth/cloud-platform"),
            ("audience", AUDIENCE),
            ("subject_token_type", JWT),
            ("subject_token", "proof"),
        ];
        assert_eq!(
            exchanges(&services),
            [expected.map(|(name, it)| (name.into(), it.into())).into()]
        );
    }
}

#[test]
fn an_external_account_impersonates_and_is_renewed() {
    let s = Scratch::new();
    s.write("text", "proof");
    let (web, bucket) = (services(3600), private_bucket("impersonated"));
    let fields = json!({
        "credential_source": {"file": "text"},
        "service_account_impersonation_url": format!("{}{IMPERSONATE}", web.url),
        "service_account_impersonation": {"token_lifetime_seconds": 2800},
        "workforce_pool_user_project": "billed",
    });
    run(federated(&s, &web, &bucket, fields).env("GOOGLE_CLOUD_QUOTA_PROJECT", "payer"))
        .assert_success();
    let asked: Value = serde_json::from_slice(&web.asked().pop().unwrap().body).unwrap();
    assert_eq!(
        asked,
        json!({"scope": ["https://www.googleapis.com/auth/cloud-platform"], "lifetime": "2800s"})
    );
    assert_eq!(exchanges(&web)[0]["options"], r#"{"userProject":"billed"}"#);
    assert!(
        bucket.bucket.asked().iter().all(|asked| asked.header("x-goog-user-project") == "payer")
    );

    let (web, bucket) = (services(0), private_bucket("federated"));
    run(&mut federated(&s, &web, &bucket, json!({"credential_source": {"file": "text"}})))
        .assert_success();
    assert_eq!(exchanges(&web).len(), bucket.bucket.asked().len());
}

#[test]
fn an_external_account_on_aws_proves_its_role_or_its_keys() {
    let s = Scratch::new();
    s.write(
        ".aws/credentials",
        "[default]\naws_access_key_id = profile\naws_secret_access_key = s",
    );
    let keys = [
        ("AWS_ACCESS_KEY_ID", "given"),
        ("AWS_SECRET_ACCESS_KEY", "s"),
        ("AWS_REGION", "eu-west-1"),
    ];
    for (env, id) in [(&[][..], "role"), (&keys[..], "given"), (&keys[2..], "profile")] {
        let (web, bucket) = (services(3600), private_bucket("federated"));
        let at = |path: &str| format!("{}/{path}", web.url);
        let url = "https://sts.{region}.amazonaws.com?Action=GetCallerIdentity&Version=2011-06-15";
        let source = json!({
            "environment_id": "aws1", "regional_cred_verification_url": url, "region_url": at("zone"),
            "url": (id != "profile").then(|| at("roles")), "imdsv2_session_token_url": at("ticket"),
        });
        let mut fetch = federated(&s, &web, &bucket, json!({"credential_source": source}));
        run(fetch.envs(env.to_vec())).assert_success();
        assert_eq!(web.asked().len(), if id == "role" { 5 } else { 1 });
        let proof = Vec::from_iter(percent_decode_str(&exchanges(&web)[0]["subject_token"]));
        let proof: Value = serde_json::from_slice(&proof).unwrap();
        assert_eq!(
            [&proof["url"], &proof["method"]],
            [&*url.replace("{region}", "eu-west-1"), "POST"]
        );
        let header = |name: &str| {
            let found = proof["headers"].as_array().unwrap().iter().find(|it| it["key"] == name);
            found.map_or("", |it| it["value"].as_str().unwrap())
        };
        assert!(header("Authorization").starts_with(&format!("AWS4-HMAC-SHA256 Credential={id}/")));
        assert_eq!(header("x-goog-cloud-target-resource"), AUDIENCE);
        assert_eq!(header("x-amz-security-token"), if id == "role" { "t" } else { "" });
    }
}

#[test]
fn an_external_account_that_cannot_work_says_why_at_once() {
    let (s, web, bucket) = (Scratch::new(), services(3600), private_bucket("federated"));
    s.write("forged", "forged");
    s.write("text", "proof");
    s.write("stale", program_output("proof", 1));
    s.write("denied", r#"{"version": 1, "success": false, "code": "401", "message": "not you"}"#);
    let from = |source: Value| json!({"credential_source": source});
    let running = |command: &str| from(json!({"executable": {"command": command}}));
    let other = format!("{}/other", web.url);
    for (fields, allows, why) in [
        (from(json!({"file": "forged"})), "", "wrong audience"),
        (from(json!({"file": "missing"})), "", "cannot read missing"),
        (from(json!({"file": "text", "format": {"type": "json"}})), "", "subject_token_field_name"),
        (from(json!({"url": "nowhere"})), "", "no URL"),
        (from(json!({"environment_id": "aws2"})), "", "does not know"),
        (from(json!({"certificate": {}})), "", "does not know"),
        (json!({"token_url": null}), "", "no `token_url`"),
        (
            json!({"credential_source": {"file": "text"}, "service_account_impersonation_url": other}),
            "",
            "lacks a permission",
        ),
        (running("/bin/touch ran"), "", ALLOW),
        (running("/bin/cat stale"), "1", "expired"),
        (running("/bin/sh -c 'cat denied; exit 1'"), "1", "not you"),
        (running("/no/program"), "1", "cannot run"),
    ] {
        let done = run(federated(&s, &web, &bucket, fields).env(ALLOW, allows));
        done.assert_code(2).assert_stderr_has(why).assert_lacks("retrying").assert_lacks("proof");
    }
    assert!(!s.path("ran").exists() && bucket.bucket.asked().is_empty());
    let slow = from(json!({"executable": {"command": "/bin/sleep 99", "timeout_millis": 50}}));
    let mut fetch = federated(&s, &web, &bucket, slow);
    run(fetch.envs([(ALLOW, "1"), ("TRAINIT_RETRY_TIMEOUT", "100ms")]))
        .assert_code(75)
        .assert_stderr_has("no answer");
}

#[test]
fn a_public_google_bucket_needs_no_variable_and_a_private_one_says_why() {
    let s = Scratch::new();
    let fetch = |metadata: &str, bucket: &Mock| {
        let mut fetch = s.fetching("gs://box/d", "out");
        run(aim(&mut fetch, bucket, metadata).env("TRAINIT_RETRY_TIMEOUT", "200ms"))
    };
    let closed = format!("http://127.0.0.1:{}", free_port());
    let other_cloud = Web::start(|_| Answer::new(404, ""));
    let mesh = Web::start(|_| Answer::new(503, "").with("Server", "envoy"));
    let silent = Mock::start(|_, _| Some(Reply::Silence));
    for metadata in [&closed, &other_cloud.url, &mesh.url, &silent.url] {
        let public = Mock::plain().with(&[("d/f", metadata)]);
        fetch(metadata, &public).assert_success().assert_lacks("retrying");
        assert_eq!(s.text("out/f"), *metadata);
    }
    assert_eq!(silent.bucket.asked().len(), 1);
    fetch(&other_cloud.url, &private_bucket("x")).assert_code(2).assert_stderr_has("not public");
    fetch(&closed, &private_bucket("x"))
        .assert_code(75)
        .assert_stderr_has("not public: no credentials");

    let late = Mock::start(|_, own| {
        let token = Answer::new(200, r#"{"access_token": "granted", "expires_in": 3600}"#);
        Some(if own.asked().len() <= 2 { Reply::HangUp } else { Reply::Whole(token) })
    });
    fetch(&late.url, &private_bucket("granted")).assert_success();
}

#[test]
fn azure_ml_gives_its_identity_unless_other_credentials_are_set() {
    let s = Scratch::new();
    let service = Web::start(|asked| match asked.header("secret") {
        "shibboleth" => {
            let token = format!("for-{}", parameter(asked, "clientid").unwrap());
            Answer::new(200, json!({"access_token": token, "expires_on": 1u64 << 35}).to_string())
        }
        other => Answer::new(401, json!({"error": format!("{other} is wrong")}).to_string()),
    });
    let job = |bucket: &Mock, env: &[(&str, &str)]| {
        s.write("model/w", &bucket.url);
        let mut job = s.trainit();
        job.args(["--data=az://box/d", "--output=model=az://box/run", "--", "true"]);
        aim(&mut job, bucket, &service.url).envs([
            ("AZURE_STORAGE_ACCOUNT", "lab"),
            ("MSI_ENDPOINT", &format!("{}/MSI/auth", service.url)),
            ("MSI_SECRET", "shibboleth"),
            ("DEFAULT_IDENTITY_CLIENT_ID", "default"),
        ]);
        run(job.envs(env.to_vec()))
    };
    let bucket = private_bucket("for-default");
    job(&bucket, &[]).assert_success();
    assert_eq!((&*s.text("data/f"), bucket.bucket.keys().pop()), ("content", Some("run/w".into())));
    let asked = service.asked().pop().unwrap();
    assert_eq!(parameter(&asked, "api-version").unwrap(), "2017-09-01");
    assert_eq!(parameter(&asked, "resource").unwrap(), "https://storage.azure.com/");
    assert!(service.asked().len() < bucket.bucket.asked().len());

    job(&private_bucket("for-own"), &[("AZURE_CLIENT_ID", "own")]).assert_success();
    job(&private_bucket("given"), &[("AZURE_STORAGE_TOKEN", "given")]).assert_success();
    let refused = job(&bucket, &[("MSI_SECRET", "sibboleth")]);
    refused.assert_code(2).assert_stderr_has("MSI_ENDPOINT").assert_lacks("sibboleth");
}

#[test]
fn a_bucket_is_named_in_the_host_where_the_settings_say_so() {
    let s = Scratch::new();
    s.write(".aws/config", "[profile hosted]\ns3 =\n  addressing_style = virtual");
    let (style, hosted) = ("AWS_S3_ADDRESSING_STYLE", ("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "true"));
    let (profile, in_host) = (("AWS_PROFILE", "hosted"), "http://box.store.test/f");
    for (endpoint, env, url) in [
        ("store.test", &[][..], "http://store.test/box/f"),
        ("store.test", &[(style, "virtual")], in_host),
        ("store.test", &[profile], in_host),
        ("store.test", &[profile, (style, "path")], "http://store.test/box/f"),
        ("store.test", &[hosted], in_host),
        ("box.store.test", &[hosted], in_host),
    ] {
        // As the proxy, it is asked for the whole URL and no name is looked up.
        let proxy = Web::serving(b"content".into());
        let mut fetch = s.fetching("s3://box/f", &proxy.port.to_string());
        fetch.envs([("HTTP_PROXY", &proxy.url), ("HTTPS_PROXY", &proxy.url)]);
        fetch.envs([("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret")]);
        run(fetch.env("AWS_ENDPOINT_URL", format!("http://{endpoint}")).envs(env.to_vec()))
            .assert_success();
        assert!(proxy.asked().iter().all(|asked| asked.target == url), "{env:?}");
    }
}
