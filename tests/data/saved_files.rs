//! Other tools' configuration, as editors save it.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::bucket_mock::Mock;
use crate::support::{run, trainit};

fn fetching(home: &Path, bucket: &Mock) -> Command {
    let mut fetch = trainit();
    fetch.current_dir(home).args(["fetch", "--no-flush", "s3://box/f", "out"]);
    fetch.env("HOME", home).env("AWS_CONFIG_FILE", "config").env("AWS_ENDPOINT_URL", &bucket.url);
    fetch
}

#[test]
fn aws_profiles_give_the_same_keys_in_every_encoding() {
    let plain = "# café\n[default]\naws_access_key_id = mine\naws_secret_access_key = a#b\n";
    let marked = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    let latin1 = plain.chars().map(|c| c as u8).collect();
    let saved: [Vec<u8>; 5] = [
        plain.into(),
        latin1,
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        marked.clone().into(),
    ];
    for content in saved {
        let (home, bucket) = (tempfile::tempdir().unwrap(), Mock::plain().with(&[("f", "x")]));
        fs::write(home.path().join("config"), &content).unwrap();
        run(&mut fetching(home.path(), &bucket)).assert_success();
        let signature = bucket.bucket.asked()[0].header("authorization").to_owned();
        assert!(signature.contains("Credential=mine/"), "{content:?}");
    }
}

#[test]
fn a_broken_aws_profile_is_named_with_its_line() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("config"), "\n[default\naws_secret_access_key = hush").unwrap();
    run(&mut fetching(home.path(), &Mock::plain()))
        .assert_code(2)
        .assert_stderr_has("cannot read config: line 2")
        .assert_lacks("hush");
}
