//! The parts that `split` makes, and files that only look like them.

use crate::kit::Scratch;
use crate::s3::Minio;
use crate::support::{Hdfs, Random, run};

/// `t`, and beside it `x.tar`, `x.tgz` and `x.zip`.
fn sample() -> Scratch {
    let s = Scratch::new();
    s.write("t/d/noise", Random(1).bytes(250_000));
    s.sh("seq 9000 >t/text; tar -C t -cf x.tar .; gzip <x.tar >x.tgz; cd t; zip -qr ../x.zip .");
    s
}

/// Runs the script in a new folder, and returns that folder's name.
fn folder(s: &Scratch, number: usize, script: &str) -> String {
    println!("{script}");
    s.sh(&format!("mkdir in{number}; cd in{number}; {script}"));
    format!("in{number}")
}

#[test]
fn parts_are_joined_however_they_are_named() {
    let s = sample();
    for (number, script) in [
        "split -db 100k ../x.tgz x.tar.gz.",
        "split -b 100k ../x.tgz x.tar.gz.",
        "split -b 100k ../x.tgz x.tar.gz",
        "split -b 100k ../x.tgz x.tgz.part-",
        "split -b 100k ../x.tgz X.TGZ_part",
        "split -b 100k -a3 --numeric-suffixes=1 ../x.tgz x.tar.gz.",
        "split -b 100k --numeric-suffixes=1 ../x.tar x.tar.",
        "split -xb 10k ../x.tgz x.tar.gz.",
        "split -db 2k ../x.tgz x.tar.gz.; test -e x.tar.gz.9000",
        "split -b 300 ../x.tgz x.tar.gz.; test -e x.tar.gz.zaaa",
        "split -b 1k ../x.tar x.tar.; test -e x.tar.gz",
        "split -dn 13 ../x.tgz; for n in $(seq 0 12); do mv x$(printf %02d $n) x.tgz.$((n + 1)); done",
        "split -b 100k ../x.tgz",
        "split -n 2 ../x.tgz corpus_",
        "split -b 100k ../x.tar",
        "split -db 100k --additional-suffix=.part ../x.tgz x.tar.gz.",
        "split -db 100k --additional-suffix=.part ../x.tgz x_",
        "split -db 100k --additional-suffix=.tar.gz ../x.tgz corpus-",
        "split -db 100k --filter='gzip >$FILE' ../x.tar x.tar.gz.",
        "bzip2 <../x.tar | split -db 100k - x.tar.bz2",
        "lz4 <../x.tar | split -db 100k - x.tar.lz4.",
        "split -db 1G ../x.tar x.tar.",
        "split -b 100k ../x.zip x.zip.",
        "cat /bin/true ../x.zip | split -db 100k - x.zip.",
        "cd ../t; 7z a -tzip -v100k $OLDPWD/x.zip . >/dev/null",
        "cd ../t; 7z a -tzip -v1g $OLDPWD/x.zip . >/dev/null",
    ]
    .into_iter()
    .enumerate()
    {
        let dest = format!("out{number}");
        s.fetch(&folder(&s, number, script), &dest).assert_success();
        s.assert_same_files("t", &dest);
    }
}

#[test]
fn a_plain_tar_may_be_cut_right_before_its_headers() {
    let s = Scratch::new();
    s.sh("mkdir t in; seq 30 | split -l1 - t/; cd t; tar -c * | split -db 10k - ../in/x.tar.; test ! -e ../in/x.tar.04
          rm -f ../in/x.tar.03; head -c 1024 /dev/zero >>../in/x.tar.02");
    s.fetch("in", "out").assert_success();
    s.assert_same_files("t", "out");
}

#[test]
fn a_set_is_one_file_among_others_and_follows_each_part() {
    let s = sample();
    s.sh("mkdir -p in/sub; split -b 100k x.tar in/sub/x.tar.; touch in/sub/x.tar.{md5,sig,sh,ab.crc} in/z");
    s.fetch("in", "out").assert_success();
    let beside = "sub/x.tar.ab.crc sub/x.tar.md5 sub/x.tar.sh sub/x.tar.sig z";
    assert_eq!(s.files("out"), format!("sub/d/noise sub/text {beside}"));
    s.fetch("in", "out").assert_stderr_has("up to date");
    s.sh("printf new | dd of=in/sub/x.tar.ab bs=1 seek=9 conv=notrunc status=none
          mkdir gnu; cat in/sub/x.tar.a? | tar -C gnu -x");
    s.fetch("in", "out").assert_success();
    assert_ne!(s.read("gnu/d/noise"), s.read("t/d/noise"));
    assert_eq!(s.read("out/sub/d/noise"), s.read("gnu/d/noise"));

    run(s.fetching("in", "copied").arg("--unpack=never")).assert_success();
    s.assert_same_files("in", "copied");

    s.sh("mkdir two; split -db 100k x.tgz two/x.tgz.; echo rows >two/table");
    for (shard, files) in [("0/2", "d/noise text"), ("1/2", "table")] {
        let dest = shard.replace('/', "of");
        run(s.fetching("two", &dest).args(["--shard", shard])).assert_success();
        assert_eq!(s.files(&dest), files);
    }
    run(s.fetching("two", "0of3").arg("--shard=0/3")).assert_code(65).assert_stderr_has("2 files");
}

#[test]
fn a_missing_part_is_named() {
    let s = sample();
    for (number, (script, message)) in [
        ("split -db 70k ../x.tgz x.tgz.; rm *.01", "`x.tgz.01` is missing"),
        ("split -db 70k ../x.tgz x.tgz.; rm *.00", "`x.tgz.00` is missing"),
        ("split -b 70k ../x.tar x.tar.; rm *.ab *.ac", "`x.tar.ab` is missing"),
        ("split -b 70k ../x.zip x.zip.; rm *.aa", "`x.zip.aa` is missing"),
        ("split -b 70k ../x.tgz; rm xab", "`xab` is missing"),
        (
            "split -db 512 ../x.tar x.tar.; tar -C ../t -cf x.tar.01 text; rm *.00",
            "`x.tar.00` is missing",
        ),
        ("split -db 70k ../x.tgz x.tgz.; rm *.03", "last part is missing"),
        ("split -db 70k ../x.tgz x.tgz.; rm *.0[123]", "last part is missing"),
        ("split -db 70k ../x.tar x.tar.; rm *.0[34]", "last part is missing"),
        ("split -db 70k ../x.zip x.zip.; rm *.03", "last part is missing"),
        ("bzip2 <../x.tar | split -db 200k - x.tbz.; rm *.01", "last part is missing"),
        ("cp ../x.tar x.tar.00; seq 999 >x.tar.01", "not the parts of one archive"),
    ]
    .into_iter()
    .enumerate()
    {
        s.fetch(&folder(&s, number, script), "out").assert_code(65).assert_stderr_has(message);
        s.assert_nothing_staged("out");
    }
}

#[test]
fn one_part_alone_is_not_a_source() {
    let s = sample();
    s.sh("for x in x.tar x.tgz x.zip; do split -db 100k $x $x.; done");
    for name in ["x.tar.00", "x.tgz.00", "x.zip.00", "x.tgz.01"] {
        s.fetch(name, "out").assert_code(65).assert_stderr_has("name the folder");
    }
    run(s.fetching("x.tgz.00", "out").arg("--unpack=never")).assert_success();
    assert_eq!(s.files("out"), "x.tgz.00");
}

#[test]
fn files_that_only_look_like_parts_are_left_as_they_are() {
    let s = sample();
    for (number, script) in [
        "split -db 10k ../t/text rows.csv.",
        "split -b 10k ../t/text notes.tar.",
        "split -db 100k ../t/d/noise part-",
        "gzip <../t/d/noise | split -db 100k - noise.gz.",
        "split -db 100k ../x.zip model.pth.tar.",
        "split -db 100k ../x.zip model.pt.",
        "for n in 00 01 05; do cp ../x.tar x.tar.$n; cp ../x.zip x.zip.$n; cp ../x.tar shard-$n.tar; done",
        "for e in sha1 sha256 asc sig 1; do seq 999 >x.tar.gz.$e; done",
    ]
    .into_iter()
    .enumerate()
    {
        let (source, dest) = (folder(&s, number, script), format!("out{number}"));
        s.fetch(&source, &dest).assert_success();
        s.assert_same_files(&source, &dest);
    }
}

#[test]
fn numbered_archives_that_stand_alone_are_unpacked_and_dealt_one_by_one() {
    let s = Scratch::new();
    s.sh("mkdir in; for n in 00 01 03; do echo $n >$n; tar -czf in/x.tar.gz.$n $n; done");
    s.fetch("in", "all").assert_success();
    assert_eq!(s.files("all"), "00 01 03");
    run(s.fetching("in", "share").arg("--shard=2/3")).assert_success();
    assert_eq!(s.files("share").len(), 2);
}

/// In `in`, three sets whose parts take several ranges, and tars that stand alone.
fn remote_sample(s: &Scratch) {
    let mut random = Random(2);
    for name in ["a", "b", "c"] {
        s.write(&format!("expected/{name}"), random.bytes(2_600_000));
    }
    s.sh("mkdir in; cd expected; tar -c a | zstd -1 | split -db 1200k - ../in/a.tar.zst.
          tar -c b | split -b 1200k - ../in/b.tar.; zip -q0 - c | split -b 1200k - ../in/c.zip.part-
          touch ../in/b.tar.ad; for n in 00 01; do tar -cf d.tar.$n a; cp d.tar.$n ../in; done");
}

#[test]
fn parts_in_a_bucket() {
    let s = Scratch::new();
    let minio = Minio::start(&s);
    remote_sample(&s);
    minio.s5cmd(&s, &["cp", "in/", "s3://bucket/in/"]);
    let fetch = || run(minio.aim(&mut s.fetching("s3://bucket/in", "out")));
    fetch().assert_success();
    s.assert_same_files("expected", "out");
    fetch().assert_stderr_has("up to date");
    minio.s5cmd(&s, &["rm", "s3://bucket/in/b.tar.ab"]);
    fetch().assert_code(65).assert_stderr_has("`b.tar.ab` is missing");
    s.assert_same_files("expected", "out");
}

#[test]
fn parts_in_hdfs_by_a_glob_and_through_the_hadoop_command() {
    let (s, hdfs) = (Scratch::new(), Hdfs::shared());
    remote_sample(&s);
    let url = hdfs.put(&s.path("in"));
    s.fetch(&url, "out").assert_success();
    s.assert_same_files("expected", "out");

    s.fetch(&format!("{url}/a.tar.zst.*"), "glob").assert_success();
    assert_eq!((s.files("glob"), s.read("glob/a")), ("a".into(), s.read("expected/a")));

    s.write("bare/core-site.xml", "<configuration/>");
    let mut through_java = s.fetching(&format!("{url}/b.*"), "java");
    through_java.env("TRAINIT_HDFS_CLIENT", "hadoop").env("HADOOP_HOME", &hdfs.hadoop);
    run(through_java.env("HADOOP_CONF_DIR", "bare")).assert_success();
    assert_eq!((s.files("java"), s.read("java/b")), ("b".into(), s.read("expected/b")));
}
