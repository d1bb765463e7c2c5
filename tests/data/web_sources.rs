//! What web servers put in place of a file, or around it: pages, names and encodings.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::kit::{Scratch, sha256};
use crate::servers::{Answer, Harm, Relay, Web};
use crate::support::{Random, run};

const PAGE: &str = "<!DOCTYPE html><html>Sign in</html>";

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn html(body: impl Into<Vec<u8>>) -> Answer {
    Answer::new(200, body).with("Content-Type", "text/html; charset=utf-8")
}

#[test]
fn a_page_is_never_staged_in_place_of_data() {
    let s = Scratch::new();
    let web = Web::start(|asked| match asked.target.split('/').nth(1).unwrap() {
        "redirected" => Answer::new(302, "").with("Location", "/auth/login?state=hidden"),
        "auth" => html("Please sign in"),
        "unlabelled" => Answer::new(200, format!("\u{feff}\r\n <!-- a -->\n{PAGE}")),
        "xhtml" => Answer::new(200, "<?xml version='1.0'?>\n<HTML xmlns='x'>"),
        "ranged" => Answer::file(asked, PAGE.repeat(999).as_bytes(), "1"),
        "encoded" => Answer::new(200, gzip(PAGE.as_bytes())).with("Content-Encoding", "gzip"),
        "script" => html("<script>location = '/sso'</script>"),
        "worded" => html("Please <a href=/login>sign in</a>"),
        "empty" => html(""),
        "warned" => html(format!("Notice: no session\n{PAGE}")),
        _ => html(PAGE),
    });
    let kinds = "redirected unlabelled xhtml ranged encoded script warned labelled";
    for kind in kinds.split(' ') {
        for name in ["train.parquet", "a.txt", "a.csv.gz", "download?id=7", "get.php", ""] {
            s.fetch(&format!("{}/{kind}/{name}", web.url), "out")
                .assert_code(65)
                .assert_stderr_has("a web page")
                .assert_lacks("hidden");
        }
    }
    for link in ["worded/train.parquet", "empty/model.safetensors"] {
        s.fetch(&format!("{}/{link}", web.url), "out").assert_stderr_has("a web page");
    }
    s.fetch(&format!("{}/redirected/index.html", web.url), "out").assert_code(65);
    s.assert_nothing_staged("out");

    s.fetch(&format!("{}/labelled/index.html", web.url), "page").assert_success();
    run(s
        .fetching(&format!("{}/labelled/a", web.url), "page")
        .args(["--sha256", &sha256(PAGE.as_bytes())]))
    .assert_success();
    assert_eq!([s.text("page/index.html"), s.text("page/a")], [PAGE; 2]);
}

#[test]
fn data_that_only_resembles_a_page_is_staged() {
    let s = Scratch::new();
    for (name, labelled, content) in [
        ("a.csv", true, "id,page\n1,<html>a</html>\n"),
        ("a.xml", true, "<?xml version='1.0'?><!DOCTYPE rows><rows/>"),
        ("wiki", true, "<doc id='1'>text</doc>"),
        ("README.md", false, "<!-- logo -->\n<p align='center'>"),
        ("empty", true, ""),
    ] {
        let web =
            Web::start(move |_| if labelled { html(content) } else { Answer::new(200, content) });
        s.fetch(&format!("{}/{name}", web.url), "out").assert_success();
        assert_eq!(s.text(&format!("out/{name}")), content);
    }
}

#[test]
fn a_session_that_ends_in_mid_transfer_leaves_nothing() {
    let s = Scratch::new();
    let count = AtomicUsize::new(0);
    let web = Web::start(move |asked| match count.fetch_add(1, SeqCst) {
        0 | 1 => Answer::file(asked, &[7; 3 << 20], "1"),
        _ => html(PAGE),
    });
    s.fetch(&format!("{}/a.bin", web.url), "out").assert_code(65).assert_stderr_has("a web page");
    s.assert_nothing_staged("out");
}

#[test]
fn the_server_names_a_file_whose_link_does_not() {
    let s = Scratch::new();
    s.sh("echo packed >inner; zip -q a.zip inner");
    let zip = s.read("a.zip");
    let web = Web::start(move |asked| {
        let (content, name) = match asked.target.rsplit('=').next().unwrap() {
            "zip" => (&zip[..], "filename=set.zip"),
            "page" => (PAGE.as_bytes(), "filename=page.html"),
            "star" => (&b"1"[..], "filename=e.csv; filename*=UTF-8''%C3%A9.csv"),
            "path" => (&b"2"[..], "filename=\"../../up.csv\""),
            _ => (&b"3"[..], "filename=offered.csv"),
        };
        Answer::file(asked, content, "1").with("Content-Disposition", format!("attachment; {name}"))
    });
    for link in ["get?id=zip", "get?id=page", "get?id=star", "get.php?id=path", "own.csv"] {
        s.fetch(&format!("{}/{link}", web.url), "out").assert_success();
    }
    assert_eq!(s.files("out"), "inner own.csv page.html up.csv é.csv");
}

#[test]
fn gzip_encoding_is_undone_unless_the_name_says_gzip() {
    let s = Scratch::new();
    let table = hex::encode(Random(1).bytes(1_500_000)).into_bytes();
    let (sent, served) = (gzip(&table), table.clone());
    let packed = sent.clone();
    let web = Web::start(move |asked| {
        let mut answer = match asked.target.split('/').nth(1).unwrap() {
            "ranged" => Answer::file(asked, &packed, "1"),
            "whole" => Answer::new(200, &packed[..]),
            "cut" => Answer::new(200, &packed[..packed.len() - 4]),
            "br" => return Answer::new(200, "x").with("Content-Encoding", "br"),
            _ => Answer::file(asked, &served, "1"),
        };
        if asked.target.starts_with("/proxied") {
            answer.body = gzip(&answer.body);
        }
        answer.with("Content-Encoding", "gzip")
    });
    for kind in ["ranged", "whole", "proxied", "mislabelled"] {
        let relay = Relay::to(web.port, |number| match number {
            0..3 => Harm::CutAfter(200_000 * (number as u64 + 1)),
            _ => Harm::None,
        });
        s.fetch(&format!("{}/{kind}/a.csv", relay.url), kind)
            .assert_success()
            .assert_lacks("changed");
        assert!(s.read(&format!("{kind}/a.csv")) == table, "{kind}");
        assert!(relay.harmed() > 0);
    }
    let link = |path: &str| format!("{}/{path}", web.url);
    s.fetch(&link("ranged/a.csv.gz"), "kept").assert_success();
    assert!(s.read("kept/a.csv.gz") == sent);
    s.fetch(&link("cut/a.csv"), "none").assert_code(65).assert_stderr_has("cut short");
    s.fetch(&link("br/a.csv"), "none").assert_code(65).assert_stderr_has("Content-Encoding");

    // A browser and `curl -O` save different bytes, and people take their digests from both.
    let check = |dest, digest: &str| {
        run(s.fetching(&link("ranged/a.csv"), dest).args(["--sha256", digest]))
    };
    for (dest, bytes) in [("decoded", &table), ("sent", &sent)] {
        check(dest, &sha256(bytes)).assert_success();
        assert!(s.read(&format!("{dest}/a.csv")) == table);
    }
    check("none", &sha256(b"other")).assert_code(65).assert_stderr_has(&sha256(&table));
    s.assert_nothing_staged("none");
}

#[test]
fn without_a_length_a_dropped_connection_is_not_the_end_of_gzip() {
    let s = Scratch::new();
    let table = Random(2).bytes(300_000);
    let (sent, listener) = (gzip(&table), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}/a.bin", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (number, mut connection) in listener.incoming().flatten().enumerate() {
            BufReader::new(&connection).lines().map_while(Result::ok).find(String::is_empty);
            let length = [100_000, sent.len() - 3].get(number).copied().unwrap_or(sent.len());
            let head = b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n";
            connection.write_all(&[head, &sent[..length]].concat()).unwrap();
        }
    });
    s.fetch(&url, "out").assert_success().assert_stderr_has("closed early");
    assert!(s.read("out/a.bin") == table);
}
