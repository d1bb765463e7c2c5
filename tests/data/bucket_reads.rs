//! Patterns, odd keys, encodings and refusals in buckets.

use crate::bucket_mock::{CLOUDS, Mock, Reply, error, key};
use crate::kit::Scratch;
use crate::s3::Minio;
use crate::servers::Answer;
use crate::support::{Finished, Random, run};

fn fetch(s: &Scratch, mock: &Mock, source: &str, dest: &str) -> Finished {
    run(mock.aim(&mut s.fetching(source, dest)))
}

#[test]
fn patterns_match_names_and_folders_unless_a_key_is_called_so() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    for name in
        ["a.csv", "b.csv", "c.txt", "y=1/p", "y=2/deep/q.csv", "odd/a[1]", "odd/a1", "x?/f", "xy/f"]
    {
        s.write(&format!("in/{name}"), name);
    }
    s.write("in/odd/tab\tbell\x07 +%41&<", "odd");
    minio.s5cmd(&s, &["cp", "in/", "s3://bucket/d/"]);
    for (index, (pattern, files)) in [
        ("d/*.csv", "a.csv b.csv"),
        ("d/y=[1-2]", "y=1/p y=2/deep/q.csv"),
        ("*/{c.txt,y=1}", "d/c.txt d/y=1/p"),
        ("d/y=?/*/*.csv", "y=2/deep/q.csv"),
        ("d/odd/a[1]", "a[1]"),
        ("d/x?", "f"),
        ("d/odd", "a1 a[1] tab\tbell\x07 +%41&<"),
    ]
    .into_iter()
    .enumerate()
    {
        let (source, dest) = (format!("s3://bucket/{pattern}"), format!("out{index}"));
        run(minio.aim(&mut s.fetching(&source, &dest))).assert_success();
        assert_eq!(s.files(&dest), files, "{pattern}");
    }
    assert_eq!(s.text("out5/f"), "x?/f");
    for (pattern, why) in [("d/*.json", "no files"), ("d/[a", "no valid pattern")] {
        let source = format!("s3://bucket/{pattern}");
        run(minio.aim(&mut s.fetching(&source, "none"))).assert_code(65).assert_stderr_has(why);
    }
}

#[test]
fn odd_keys_and_markers_with_content_arrive() {
    let s = Scratch::new();
    let mock = Mock::plain().with(&[
        ("d/", "placeholder"),
        ("d//lead", "1"),
        ("d/a//b", "2"),
        ("d/new\nline\x01 ", "3"),
        ("d/same//x", "4"),
        ("d/same/x", "4"),
        ("d/sub/", "placeholder"),
        ("d/sub/f", "5"),
        ("d/void/", "placeholder"),
        ("d/w", "6"),
        ("d/w/", ""),
        ("/rooted", "7"),
    ]);
    for cloud in CLOUDS {
        let done = fetch(&s, &mock, &format!("{cloud}://box/d"), cloud);
        done.assert_success().assert_stderr_has("`d/void/` marks a folder");
        assert_eq!(s.files(cloud), "a/b lead new\nline\x01  same/x sub/f w");
        assert_eq!(
            s.sh(&format!("cd {cloud}; test -d void; cat lead a/b new* same/x sub/f w")),
            "123456"
        );
        fetch(&s, &mock, &format!("{cloud}://box/d"), cloud).assert_stderr_has("up to date");
        for key in ["d/a//b", "/rooted", "/d/w"] {
            fetch(&s, &mock, &format!("{cloud}://box/{key}"), "one").assert_success();
        }
        assert_eq!(s.sh("cat one/b one/rooted one/w; rm -r one"), "276");
    }
}

#[test]
fn keys_that_cannot_become_files_are_named() {
    let s = Scratch::new();
    let mock = Mock::plain().with(&[
        ("twins/a//b", "one"),
        ("twins/a/b", "two"),
        ("up", ""),
        ("up/../../escaped", "x"),
        ("up/fine", "x"),
        ("both/a", "x"),
        ("both/a/b", "x"),
    ]);
    for (folder, why) in [
        ("twins", "`twins/a//b` and `twins/a/b` differ"),
        ("up", "`up/../../escaped` leads outside"),
        ("both", "`a` is both an object and a folder"),
    ] {
        fetch(&s, &mock, &format!("s3://box/{folder}"), "x/out")
            .assert_code(65)
            .assert_stderr_has(why);
    }
    fetch(&s, &mock, "s3://box/up/../twins/a/b", "x/out").assert_code(2);
    assert_eq!(s.files(""), "");
    fetch(&s, &mock, "s3://box/up/f*", "out").assert_success();
}

#[test]
fn a_refused_read_is_called_that() {
    let s = Scratch::new();
    let mock = Mock::start(|asked, _| {
        let refused = ["d/f", "open"].contains(&&*key(asked));
        refused.then(|| Reply::Whole(error(403, "AccessDenied")))
    });
    let mock = mock.with(&[("d/f", "x"), ("open/g", "x")]);
    for cloud in CLOUDS {
        for key in ["d/f", "d", "d/*"] {
            fetch(&s, &mock, &format!("{cloud}://box/{key}"), "out")
                .assert_code(2)
                .assert_stderr_has("access was refused: 403 AccessDenied");
        }
        fetch(&s, &mock, &format!("{cloud}://box/open"), cloud).assert_success();
    }
}

/// Stores gzip-encoded objects, and writes what they stage as to `expected`.
fn put_encoded(s: &Scratch, mock: &Mock) {
    s.write("expected/large.bin", Random(1).bytes(17 << 20));
    s.sh("seq 9000 >expected/t.csv; : >expected/empty; mkdir stored
          for f in large.bin t.csv empty; do gzip -1 <expected/$f >stored/$f; done
          cp stored/large.bin stored/kept.gz; cp stored/kept.gz expected/");
    for name in ["large.bin", "t.csv", "empty", "kept.gz"] {
        let headers = ["content-encoding", "x-goog-stored-content-encoding"];
        let headers = headers.map(|name| (name.into(), "gzip".into())).into();
        mock.bucket.put(&format!("d/{name}"), &s.read(&format!("stored/{name}")), headers);
    }
}

fn assert_decoded(s: &Scratch, mock: &Mock, cloud: &str, names: &[&str]) {
    fetch(s, mock, &format!("{cloud}://box/d"), "folder").assert_success();
    fetch(s, mock, &format!("{cloud}://box/d"), "folder").assert_stderr_has("up to date");
    for name in names {
        fetch(s, mock, &format!("{cloud}://box/d/{name}"), "single").assert_success();
    }
    s.assert_same_files("expected", "folder");
    s.assert_same_files("expected", "single");
    s.sh("rm -r folder single");
}

#[test]
fn gzip_encoding_is_undone_unless_the_name_says_gzip() {
    let s = Scratch::new();
    let names = ["large.bin", "t.csv", "empty", "kept.gz"];
    let mock = Mock::plain();
    put_encoded(&s, &mock);
    assert_decoded(&s, &mock, "az", &names);

    // As Google's does: it decodes for those that do not accept gzip, and ignores ranges.
    let expected = s.path("expected");
    let google = Mock::start(move |asked, bucket| {
        let stored = bucket.get(&key(asked))?;
        let answer = |body| Answer::new(200, body).with("ETag", format!("W/\"{}\"", stored.tag));
        if asked.header("accept-encoding") == "gzip" {
            return Some(Reply::Whole(
                answer(stored.body.clone()).with("Content-Encoding", "gzip"),
            ));
        }
        let name = key(asked).replace("d/", "").replace("kept.gz", "large.bin");
        Some(Reply::Trickled(answer(std::fs::read(expected.join(name)).unwrap()), 0))
    });
    *google.bucket.objects.lock().unwrap() = mock.bucket.objects.lock().unwrap().clone();
    for cloud in ["gs", "s3"] {
        assert_decoded(&s, &google, cloud, &names);
    }
    assert!(google.bucket.count("GET", "large") < 12, "each range began again");
}

#[test]
fn what_arrives_decoded_and_without_a_length_is_whole_even_after_a_cut() {
    let s = Scratch::new();
    let plain = Random(2).bytes(3 << 20);
    s.write("expected/t.csv", &plain);
    let mock = Mock::start(move |asked, bucket| {
        let answer = Answer::new(200, &*plain)
            .with("ETag", bucket.get(&key(asked))?.tag)
            .with("x-goog-stored-content-encoding", "gzip");
        Some(match bucket.count("GET", "csv") {
            2 => {
                let cut = Answer { body: plain[..2 << 20].into(), ..answer };
                Reply::Whole(cut.with("Content-Length", plain.len()))
            }
            _ => Reply::Trickled(answer, 0),
        })
    });
    assert_decoded(&s, &mock.with(&[("d/t.csv", "stands for the gzip")]), "gs", &["t.csv"]);
}

#[test]
fn a_split_archive_is_joined_where_ranges_are_ignored() {
    let s = Scratch::new();
    s.write("expected/f", Random(3).bytes(19 << 20));
    s.sh("tar -C expected -c f | zstd -1 | split -b 9M - all.tar.zst.");
    let mock = Mock::start(|asked, bucket| {
        let stored = bucket.get(&key(asked))?;
        Some(Reply::Whole(Answer::new(200, stored.body).with("ETag", stored.tag)))
    });
    for name in ["aa", "ab", "ac"].map(|part| format!("all.tar.zst.{part}")) {
        mock.bucket.put(&format!("d/{name}"), &s.read(&name), Vec::new());
    }
    fetch(&s, &mock, "gs://box/d", "out").assert_success();
    s.assert_same_files("expected", "out");
}

#[test]
fn minio_keeps_an_encoding_and_it_is_undone() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    s.sh("mkdir expected; seq 300000 >expected/t.csv; gzip <expected/t.csv >t.csv");
    minio.s5cmd(&s, &["cp", "--content-encoding=gzip", "t.csv", "s3://bucket/d/"]);
    for (source, dest) in [("s3://bucket/d", "folder"), ("s3://bucket/d/t.csv", "single")] {
        run(minio.aim(&mut s.fetching(source, dest))).assert_success();
        s.assert_same_files("expected", dest);
    }
}

#[test]
fn an_azure_url_never_reaches_another_account() {
    let s = Scratch::new();
    let mock = Mock::plain().with(&[("f", "content")]);
    let url = &mock.url;
    let aimed = |settings: &[(&str, &str)], args: &[&str]| {
        let mut command = s.trainit();
        // The mock is the proxy too, and the identity service, so nothing leaves the machine.
        command.envs([("HTTPS_PROXY", url), ("AZURE_MSI_ENDPOINT", &format!("{url}/none"))]);
        run(command.envs(settings.to_owned()).env("TRAINIT_RETRY_TIMEOUT", "0s").args(args))
    };
    let connection = "AZURE_STORAGE_CONNECTION_STRING";
    let (in_path, named) = (format!("{url}/one"), format!("AccountName=one;BlobEndpoint={url}"));
    let (sas, lying) = (
        format!("BlobEndpoint={in_path};SharedAccessSignature=sv=1&sig=x"),
        format!("AccountName=two;AccountKey=a2V5;BlobEndpoint={in_path}"),
    );
    s.write("model/w", "weights");
    for settings in [
        &[(connection, &*sas)][..],
        &[(connection, &named)],
        &[(connection, &lying)],
        &[("AZURE_STORAGE_ENDPOINT", &in_path)],
        &[("AZURE_STORAGE_ENDPOINT", url), ("AZURE_STORAGE_ACCOUNT", "one")],
    ] {
        let source = "abfss://box@two.dfs.core.windows.net/f?sv=1&sig=own";
        let output = format!("--output=model={source}");
        for args in [&["fetch", source, "out"][..], &[&output, "--", "true"]] {
            let before = mock.bucket.asked().len();
            assert_ne!(aimed(settings, args).code, 0, "{settings:?}");
            let asked = &mock.bucket.asked()[before..];
            let right = asked.iter().all(|it| it.target == "two.blob.core.windows.net:443");
            assert!(right && !asked.is_empty(), "{settings:?} {asked:?}");
        }
    }
    aimed(&[(connection, &sas)], &["fetch", "wasbs://box@one.blob.core.windows.net/f", "out"])
        .assert_success();
    aimed(
        &[(connection, "BlobEndpoint=https://files.example")],
        &["fetch", "az://box@two/f", "out"],
    )
    .assert_code(2)
    .assert_stderr_has("names none");
}
