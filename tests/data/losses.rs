//! Ways in which files, results or secrets could be lost without a word.

use crate::kit::Scratch;
use crate::support::run;

#[test]
fn a_source_that_overlaps_its_destination_is_not_harmed() {
    let s = Scratch::new();
    s.sh("mkdir -p d/train s; echo precious >d/train/x; echo o >s/o; ln -s $PWD/d/train s/train");
    s.fetch("s", "d").assert_code(2).assert_stderr_has("already");
    s.sh("rm s/train");
    s.fetch("s", "d").assert_success();
    assert_eq!(s.text("d/train/x"), "precious\n");

    s.sh("mkdir -p e/raw/raw; echo outer >e/raw/f; echo inner >e/raw/raw/f");
    s.fetch("e/raw", "e").assert_code(2).assert_stderr_has("into the source");
    s.sh("rm -r e/raw/raw");
    s.fetch("e/raw", "e").assert_success();
    assert_eq!(s.sh("cat e/f e/raw/f"), "outer\nouter");

    s.sh("mkdir -p f/raw t/raw; echo mine >f/raw/x; echo other >t/raw/x; tar -C t -czf f/raw/a.tgz raw");
    s.fetch("f/raw", "f").assert_code(2).assert_stderr_has("into the source");
    s.sh("echo inner >t/b.tgz; tar -C t -czf f/b.tgz b.tgz");
    s.fetch("f/b.tgz", "f").assert_code(2).assert_stderr_has("into the source");
    assert_eq!(s.sh("cat f/raw/x; tar -tzf f/b.tgz"), "mine\nb.tgz");
}

#[test]
fn an_impossible_output_is_refused_before_training() {
    let s = Scratch::new();
    for output in ["o=http://127.0.0.1:1/x", "o=git+file:///absent", "o=o", "o=./o/"] {
        run(s.trainit().args(["--output", output, "--", "touch", "ran"]))
            .assert_code(2)
            .assert_stderr_has("be uploaded to");
        assert!(!s.path("ran").exists(), "{output}");
    }
}

#[test]
fn a_password_that_is_not_encoded_is_still_hidden() {
    let s = Scratch::new();
    for url in [
        "http://u:SEK/RIT@127.0.0.1:1/a",
        "http://u:SEK?RIT@127.0.0.1:1/a?to=a@b&sig=SEK",
        "git+http://u:SEK/RIT@127.0.0.1:1/a",
        "git+http://u:SEK/RIT@127.0.0.1:1/a@main",
    ] {
        s.fetch(url, "d")
            .assert_code(2)
            .assert_stderr_has("%2F")
            .assert_lacks("SEK")
            .assert_lacks("RIT");
    }
}

#[test]
fn backslashes_separate_folders_only_in_zips_from_windows() {
    let s = Scratch::new();
    s.sh(r#"python3 -c 'import zipfile
with zipfile.ZipFile("a.zip", "w") as z:
    for name, system in ("d\\", 0), ("d\\f.txt", 0), ("u\\x", 3):
        entry = zipfile.ZipInfo(name); entry.create_system = system; z.writestr(entry, "")'"#);
    s.fetch("a.zip", "out").assert_success();
    assert_eq!(s.files("out"), r"d/f.txt u\x");
}
