//! Every format, from every archiver, against what GNU tar makes of it.

use std::os::unix::fs::MetadataExt;

use crate::kit::{Scratch, random_tree};
use crate::support::{Random, run};

const PYTHON: &str = r#"python3 -c 'import sys, tarfile
with tarfile.open("a", "w:" + sys.argv[2], format=getattr(tarfile, sys.argv[1])) as t: t.add("tree", ".")'"#;

fn matches_gnu_tar(first_seed: u64, packers: &[&str]) {
    for (seed, pack) in (first_seed..).zip(packers) {
        let s = Scratch::new();
        println!("seed {seed}: {pack}");
        random_tree(seed, &s.path("tree"));
        s.sh(&format!("{pack}\nmkdir gnu; tar -C gnu --delay-directory-restore -xf a"));
        s.fetch("a", "ours").assert_success();
        s.assert_same_tree("gnu", "ours");
        s.assert_same_files("tree", "ours");
    }
}

#[test]
fn archives_of_gnu_tar() {
    matches_gnu_tar(
        1,
        &[
            "tar -C tree -cf a .",
            "tar -C tree -Sczf a .",
            "tar -C tree --format=oldgnu -Scjf a .",
            "tar -C tree --posix -ScJf a .",
            "tar -C tree --posix -S --sparse-version=0.0 --zstd -cf a .",
            "tar -C tree --posix -S --sparse-version=0.1 --label=volume -czf a .",
            "tar -C tree -g snapshot -czf a .",
        ],
    );
}

#[test]
fn archives_of_bsdtar() {
    matches_gnu_tar(
        11,
        &[
            "bsdtar -C tree -czf a .",
            "bsdtar -C tree --format=pax -cf a .",
            "bsdtar -C tree --format=gnutar -czf - . >a",
        ],
    );
}

#[test]
fn archives_of_python() {
    let packers =
        ["PAX_FORMAT gz", "GNU_FORMAT bz2", "PAX_FORMAT ''"].map(|how| format!("{PYTHON} {how}"));
    matches_gnu_tar(21, &packers.each_ref().map(String::as_str));
}

#[test]
fn every_member_of_a_compressed_file_is_read() {
    let split =
        |program| format!("tar -C tree -Sc . | split -b 100001 --filter='{program} -1c' >a");
    let packers = ["gzip", "zstd", "bzip2", "xz"].map(split);
    matches_gnu_tar(31, &packers.each_ref().map(String::as_str));

    let s = Scratch::new();
    s.sh("touch x y; tar -cz x >both.tgz; tar -cz y >>both.tgz");
    s.fetch("both.tgz", "out").assert_success();
    assert_eq!(s.files("out"), "x y");
}

#[test]
fn odd_entries_end_as_with_gnu_tar() {
    let s = Scratch::new();
    s.sh(r#"mkdir -p t/real t/locked; cd t; echo 1 >twice; ln twice first; ln -s real via; ln -s twice swap
        touch -d 1960-01-01 old; printf x >$'latin\xe9'; echo in >locked/f; chmod 555 locked
        ln -s real/../twice around; ln -s nowhere dangling
        tar -cf ../a.tar twice first real via swap old latin* locked around dangling
        rm twice swap; echo 22 >twice; echo file >swap; echo through >via/f
        tar -rf ../a.tar twice swap via/f; chmod 755 locked
        cd ..; mkdir gnu; tar -C gnu --delay-directory-restore -xf a.tar 2>/dev/null"#);
    s.fetch("a.tar", "ours").assert_success();
    s.assert_same_tree("gnu", "ours");
    assert_eq!((s.text("ours/first"), s.text("ours/twice")), ("1\n".into(), "22\n".into()));
    s.sh("chmod 755 */locked");
}

#[test]
fn setuid_is_dropped_and_the_destination_keeps_its_own_mode() {
    let s = Scratch::new();
    s.sh("mkdir -m 700 t; mkdir -m 755 out; touch t/x; chmod 6755 t/x; tar -C t -cf a.tar .");
    s.fetch("a.tar", "out").assert_success();
    assert_eq!(s.sh("stat -c %a out out/x"), "755\n755");
}

#[test]
fn a_sparse_file_over_8_gib_keeps_its_holes() {
    let s = Scratch::new();
    s.sh("truncate -s 9G huge; echo end >>huge; tar -Scf gnu huge; tar --posix -Scf posix huge; bsdtar -cf bsd huge");
    for archive in ["gnu", "posix", "bsd"] {
        s.fetch(archive, &format!("{archive}-out")).assert_success();
        let found = s.path(&format!("{archive}-out/huge")).metadata().unwrap();
        assert_eq!(found.len(), (9 << 30) + 4);
        assert!(found.blocks() < 1000);
        assert_eq!(s.sh(&format!("tail -c 4 {archive}-out/huge")), "end");
    }
}

#[test]
#[ignore = "heavy: writes 8 GiB twice"]
fn an_entry_of_over_8_gib() {
    let s = Scratch::new();
    s.sh("truncate -s 8G huge; echo end >>huge; echo next >after");
    for format in ["gnu", "posix"] {
        let binary = crate::support::binary().display();
        s.sh(&format!(
            "tar --format={format} -c huge after | {binary} fetch --no-flush /dev/stdin out"
        ));
        assert_eq!(s.path("out/huge").metadata().unwrap().len(), (8 << 30) + 4);
        assert_eq!(s.sh("tail -c 4 out/huge; cat out/after; rm -r out"), "end\nnext");
    }
}

#[test]
fn zips_keep_modes_links_and_times() {
    let s = Scratch::new();
    s.write("t/d/big.bin", Random(1).bytes(1_200_000));
    s.sh("cd t; mkdir empty; seq 50000 >d/数据.txt; echo x >run; chmod 755 run; ln -s d/big.bin link
        find . -exec touch -hd @1600000001 {} +
        zip -qry ../zip.zip .; zip -qry -fz ../zip64.zip .; bsdtar --format=zip -cf - . >../streamed.zip
        rm link; python3 -m zipfile -c ../python.zip *; ln -s d/big.bin link; touch -hd @1600000001 link");
    for name in ["zip", "zip64", "streamed"] {
        s.fetch(&format!("{name}.zip"), name).assert_success();
        s.assert_same_tree("t", name);
    }
    s.sh("rm t/link");
    s.fetch("python.zip", "python").assert_success();
    s.assert_same_files("t", "python");
}

#[test]
fn what_is_unpacked_follows_the_setting() {
    let s = Scratch::new();
    s.sh("mkdir -p in/sub; touch a b c d e; tar -czf in/sub/a.tgz a; tar -cf in/b.tar b; zip -q in/c.zip c
        zip -q d.zip d; mv d.zip in/d.npz; seq 999 | gzip >in/e.csv.gz; cp in/d.npz in/f.pth.tar");
    for (number, (source, unpack, files)) in [
        ("in", "auto", "b.tar c.zip d.npz e.csv.gz f.pth.tar sub/a"),
        ("in", "always", "b c d.npz e.csv.gz f.pth.tar sub/a"),
        ("in", "never", "b.tar c.zip d.npz e.csv.gz f.pth.tar sub/a.tgz"),
        ("in/b.tar", "auto", "b"),
        ("in/c.zip", "auto", "c"),
        ("in/d.npz", "auto", "d.npz"),
        ("in/d.npz", "always", "d"),
        ("in/e.csv.gz", "auto", "e.csv.gz"),
        ("in/f.pth.tar", "auto", "f.pth.tar"),
        ("in/sub/a.tgz", "never", "a.tgz"),
    ]
    .into_iter()
    .enumerate()
    {
        let dest = format!("out{number}");
        run(s.fetching(source, &dest).args(["--unpack", unpack])).assert_success();
        assert_eq!(s.files(&dest), files, "{source} with {unpack}");
    }
}

#[test]
fn a_local_folder_arrives_exactly_and_outer_links_as_their_content() {
    let s = Scratch::new();
    random_tree(5, &s.path("tree"));
    s.write("tree/large", Random(6).bytes(17 << 20));
    s.sh("cp -R --preserve=mode,timestamps tree unlinked");
    run(s.trainit().args(["fetch", "unlinked", "out"])).assert_success();
    s.assert_same_tree("unlinked", "out");

    s.sh("mkdir cache; echo weights >blob; ln -s ../blob cache/model");
    s.fetch("cache", "cache/copy").assert_success();
    s.fetch("cache", "cache/copy").assert_stderr_has("up to date");
    assert_eq!(s.sh("rm blob; cat cache/copy/*"), "weights");
}
