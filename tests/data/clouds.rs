//! What needs a cloud, against mocks on loopback: role credentials, S3's own habits, GCS and Azure.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use crate::kit::Scratch;
use crate::servers::{Answer, Asked, Web};
use crate::support::run;

const OBJECTS: [(&str, &str); 6] = [
    ("d/", ""),
    ("d/a", "first"),
    ("d/empty", ""),
    ("d/hollow/", ""),
    ("d/sub/", ""),
    ("d/sub/b", "second"),
];

/// A store that holds `OBJECTS` in the bucket `box`, and lists one of them a page.
fn store(asked: &Asked) -> Answer {
    let (path, query) = asked.target.split_once('?').unwrap_or((&asked.target, ""));
    let parameter =
        |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    if asked.method == "PUT" {
        return Answer::new(200, "").with("ETag", "\"1\"");
    }
    if parameter("prefix").is_none() {
        let found = OBJECTS
            .iter()
            .find(|(key, _)| path.replace("%2F", "/").ends_with(&format!("/box/{key}")));
        return found.map_or(Answer::new(404, ""), |(_, content)| {
            Answer::file(asked, content.as_bytes(), "1")
        });
    }
    let page: usize =
        parameter("continuation-token").or(parameter("marker")).map_or(0, |n| n.parse().unwrap());
    let (key, size) = (OBJECTS[page].0, OBJECTS[page].1.len());
    let next = |tag: &str| {
        if page + 1 < OBJECTS.len() {
            format!("<{tag}>{}</{tag}>", page + 1)
        } else {
            String::new()
        }
    };
    Answer::new(
        200,
        match parameter("comp") {
            None => format!(
                "<ListBucketResult><Contents><Key>{key}</Key><Size>{size}</Size><ETag>\"1\"</ETag>\
             <LastModified>2020-01-01T00:00:00Z</LastModified></Contents>{}</ListBucketResult>",
                next("NextContinuationToken")
            ),
            Some(_) => format!(
                "<EnumerationResults><Prefix>d/</Prefix><Blobs><Blob><Name>{key}</Name><Properties><Content-Length>{size}</Content-Length>\
             <Etag>1</Etag><Content-Type>x</Content-Type><Last-Modified>Wed, 01 Jan 2020 00:00:00 GMT</Last-Modified>\
             </Properties></Blob></Blobs>{}</EnumerationResults>",
                next("NextMarker")
            ),
        },
    )
}

#[track_caller]
fn fetches_the_folder(s: &Scratch, fetch: &mut Command) {
    run(fetch).assert_success();
    assert_eq!(s.files("out"), "a empty sub/b");
    assert_eq!(s.sh("cat out/a out/sub/b; rmdir out/hollow; rm -r out"), "firstsecond");
}

fn s3(s: &Scratch, web: &Web, source: &str) -> Command {
    let mut fetch = s.fetching(source, "out");
    fetch.env("AWS_ENDPOINT_URL_S3", &web.url);
    fetch
}

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret")];

#[test]
fn a_public_bucket_with_folder_markers_needs_no_keys() {
    let s = Scratch::new();
    let web = Web::start(store);
    fetches_the_folder(&s, &mut s3(&s, &web, "s3://box/d"));
    assert!(web.asked().iter().all(|asked| asked.header("authorization").is_empty()));
}

#[test]
fn one_object_needs_no_listing() {
    let s = Scratch::new();
    let web =
        Web::start(
            |asked| if asked.target.contains('?') { Answer::new(403, "") } else { store(asked) },
        );
    for key in ["a", "empty"] {
        run(s3(&s, &web, &format!("s3://box/d/{key}")).envs(KEYS)).assert_success();
    }
    assert_eq!(s.files("out"), "a empty");
}

#[test]
fn slow_down_is_retried_and_the_buckets_region_is_followed() {
    let s = Scratch::new();
    let count = AtomicUsize::new(0);
    let web = Web::start(move |asked| match count.fetch_add(1, SeqCst) {
        _ if !asked.header("authorization").contains("/eu-west-3/") => {
            Answer::new(301, "").with("x-amz-bucket-region", "eu-west-3")
        }
        3 | 14 => Answer::new(503, "<Error><Code>SlowDown</Code></Error>"),
        _ => store(asked),
    });
    fetches_the_folder(&s, s3(&s, &web, "s3://box/d").envs(KEYS));
}

/// Each answer has new keys, which last for `life`.
fn credential_service(life: Duration) -> Web {
    let count = AtomicUsize::new(0);
    Web::start(move |asked| {
        let (id, end) = (
            count.fetch_add(1, SeqCst),
            humantime::format_rfc3339_millis(SystemTime::now() + life),
        );
        Answer::new(
            200,
            match asked.target.as_str() {
                "/latest/api/token" => "ticket".into(),
                "/latest/meta-data/iam/security-credentials/" => "role".into(),
                "/" => format!(
                    "<R><AccessKeyId>key{id}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>\
                 <SessionToken>session</SessionToken><Expiration>{end}</Expiration></R>"
                ),
                _ => format!(
                    r#"{{"AccessKeyId": "key{id}", "SecretAccessKey": "s", "Token": "session", "Expiration": "{end}"}}"#
                ),
            },
        )
    })
}

#[test]
fn role_credentials_are_found_and_renewed() {
    let s = Scratch::new();
    s.write("token", "proof\n");
    for (life, renewed) in [(Duration::from_secs(3600), false), (Duration::from_millis(40), true)] {
        for kind in ["container", "web identity", "instance"] {
            let roles = credential_service(life);
            let web =
                Web::start(|asked| (std::thread::sleep(Duration::from_millis(10)), store(asked)).1);
            let mut fetch = s3(&s, &web, "s3://box/d");
            let url = roles.url.as_str();
            match kind {
                "container" => fetch
                    .env("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("{url}/task"))
                    .env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token"),
                "web identity" => fetch.envs([
                    ("AWS_ENDPOINT_URL_STS", url),
                    ("AWS_WEB_IDENTITY_TOKEN_FILE", "token"),
                    ("AWS_ROLE_ARN", "arn"),
                ]),
                _ => fetch.envs([
                    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", url),
                    ("AWS_EC2_METADATA_DISABLED", "false"),
                ]),
            };
            fetches_the_folder(&s, &mut fetch);
            let (asked, proof) = (web.asked(), roles.asked().pop().unwrap());
            assert!(asked.iter().all(|asked| asked.header("x-amz-security-token") == "session"));
            let key =
                |asked: &Asked| asked.header("authorization").split('/').next().unwrap().to_owned();
            assert_eq!(key(&asked[0]) != key(asked.last().unwrap()), renewed, "{kind}");
            assert!(match kind {
                "container" => proof.header("authorization") == "proof",
                "web identity" => proof.body.ends_with(b"WebIdentityToken=proof"),
                _ => proof.header("x-aws-ec2-metadata-token") == "ticket",
            });
        }
    }
}

#[test]
fn google_cloud_storage() {
    let s = Scratch::new();
    let web = Web::start(store);
    let metadata =
        Web::start(|_| Answer::new(200, r#"{"access_token": "granted", "expires_in": 3600}"#));
    let host = format!("127.0.0.1:{}", metadata.port);
    let env =
        [("GOOGLE_BASE_URL", &web.url), ("GCE_METADATA_HOST", &host), ("GCE_METADATA_IP", &host)];
    fetches_the_folder(&s, s.fetching("gs://box/d", "out").envs(env));
    assert!(web.asked().iter().all(|asked| asked.header("authorization") == "Bearer granted"));

    s.write("model/w", "weights");
    let mut job = s.trainit();
    job.args(["--output=model=gs://box/run", "--", "true"])
        .envs(env)
        .env("GOOGLE_OAUTH_ACCESS_TOKEN", "given");
    run(&mut job).assert_success();
    let put = web.asked().pop().unwrap();
    assert_eq!(
        (&*put.target, put.header("authorization"), &*put.body),
        ("/box/run%2Fw", "Bearer given", &b"weights"[..])
    );
}

#[test]
fn azure_blob_storage() {
    let s = Scratch::new();
    let web = Web::start(store);
    // Should a key be overlooked, the managed identity that is tried next is on loopback too.
    let identity = Web::start(|_| {
        Answer::new(200, r#"{"access_token": "granted", "expires_on": "9999999999"}"#)
    });
    let base = [
        ("IDENTITY_ENDPOINT", &*identity.url),
        ("AZURE_STORAGE_ENDPOINT", &web.url),
        ("AZURE_STORAGE_ACCOUNT", "lab"),
    ];
    let last = || web.asked().pop().unwrap();

    let connection = format!("AccountName=lab;AccountKey=a2V5;BlobEndpoint={};", web.url);
    let mut with_key = s.fetching("az://box/d", "out");
    fetches_the_folder(
        &s,
        with_key.envs([base[0], ("AZURE_STORAGE_CONNECTION_STRING", &connection)]),
    );
    assert!(last().header("authorization").starts_with("SharedKey lab:"));
    fetches_the_folder(
        &s,
        s.fetching("abfss://box@lab.dfs.core.windows.net/d?sv=1&sig=hidden", "out").envs(base),
    );
    assert!(last().target.contains("sig=hidden"));
    fetches_the_folder(&s, s.fetching("az://box/d/", "out").envs(base));
    assert_eq!(last().header("authorization"), "Bearer granted");

    s.write("model/w", "weights");
    run(s.trainit().args(["--output=model=az://box/run", "--", "true"]).envs(base))
        .assert_success();
    assert_eq!((&*last().target, &*last().body), ("/box/run/w", &b"weights"[..]));
}
