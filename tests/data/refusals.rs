//! Damaged and unsafe archives, limits, and mistakes in the request.

use crate::kit::{Scratch, sha256};
use crate::support::{Random, Rig, run};

/// Makes `a.tar` of entries written `KIND NAME [TARGET]`.
fn craft(s: &Scratch, entries: &[&str]) {
    s.write("entries", entries.join("\n").replace("$PWD", s.path("").to_str().unwrap()));
    s.sh(r#"python3 -c 'import io, tarfile
with tarfile.open("a.tar", "w") as t:
    for kind, name, *target in map(str.split, open("entries")):
        entry = tarfile.TarInfo(name)
        entry.type = dict(file=b"0", hard=b"1", link=b"2", device=b"3", folder=b"5", pipe=b"6")[kind]
        entry.linkname, entry.size = "".join(target), 3 * (kind == "file")
        t.addfile(entry, io.BytesIO(b"new"))'"#);
}

const UNSAFE: [&[&str]; 12] = [
    &["file ../outside/kept"],
    &["file a/../../../../outside/kept"],
    &["file $PWD/outside/kept"],
    &["link door $PWD/outside", "file door/kept"],
    &["link door ../outside", "file door/kept"],
    &["link kept $PWD/outside/kept"],
    &["link here .", "link up here/..", "file up/outside/kept"],
    &["folder d", "link up d/..", "link d ."],
    &["hard kept $PWD/outside/kept", "file kept"],
    &["hard kept ../outside/kept"],
    &["device null"],
    &["pipe fifo"],
];

#[test]
fn nothing_is_written_outside() {
    for entries in UNSAFE {
        let s = Scratch::new();
        s.write("outside/kept", "old");
        craft(&s, &[&["file fine"], entries].concat());
        s.fetch("a.tar", "out").assert_code(65).assert_stderr_has("a.tar");
        s.assert_nothing_staged("out");
        for policy in ["skip", "keep-links"] {
            let done = run(s.fetching("a.tar", policy).args(["--unsafe-entries", policy]));
            assert!([0, 65].contains(&done.code), "{entries:?}: {}", done.stderr);
        }
        assert_eq!(s.sh("cat outside/*; stat -c ' %h' outside/kept"), "old 1", "{entries:?}");
    }
}

#[test]
fn the_lenient_policies() {
    let s = Scratch::new();
    craft(&s, &["file /abs", "file ../x/../up", "device null", "link out /etc", "link in abs"]);
    run(s.fetching("a.tar", "skip").arg("--unsafe-entries=skip"))
        .assert_success()
        .assert_stderr_has("skipped");
    assert_eq!(s.files("skip"), "abs in x/up");
    craft(&s, &["link python /usr/bin/python3"]);
    run(s.fetching("a.tar", "keep").arg("--unsafe-entries=keep-links")).assert_success();
    assert_eq!(s.sh("readlink keep/python"), "/usr/bin/python3");
}

#[test]
fn zips_and_links_in_the_destination_do_not_lead_outside() {
    let s = Scratch::new();
    s.write("outside/kept", "old");
    s.sh(r#"python3 -c 'import zipfile; zipfile.ZipFile("a.zip", "w").writestr("../outside/kept", "new")'
        mkdir out; ln -s ../outside out/door; ln -s ../outside/kept out/name"#);
    s.fetch("a.zip", "zip").assert_code(65).assert_stderr_has("outside the destination");
    craft(&s, &["file door/kept"]);
    s.fetch("a.tar", "out").assert_success().assert_stderr_has("`out/door` is in the way");
    craft(&s, &["file name", "file .trainit-record"]);
    s.fetch("a.tar", "out").assert_success();
    s.fetch("a.tar", "out").assert_stderr_has("up to date");
    assert_eq!(s.sh("cat outside/kept out/name"), "oldnew");
}

#[test]
fn a_damaged_archive_fails_by_name_and_stages_nothing() {
    let s = Scratch::new();
    let mut random = Random(3);
    s.write("t/a", random.bytes(40_000));
    s.sh("seq 20000 >t/b; for e in gz zst bz2 xz; do tar -C t -caf a.tar.$e a b; done; tar -C t -c a b | lz4 >a.tar.lz4; cd t; zip -q ../a.zip a b");
    for name in ["a.tar.gz", "a.tar.zst", "a.tar.bz2", "a.tar.xz", "a.tar.lz4", "a.zip"] {
        let whole = s.read(name);
        let cuts =
            [0, 1, 20, whole.len() / 2, whole.len() - 4].map(|length| whole[..length].to_vec());
        let flips = (0..3).map(|_| {
            let mut bytes = whole.clone();
            bytes[200 + random.below(30_000)] ^= 0x10;
            bytes
        });
        for bytes in cuts.into_iter().chain(flips) {
            s.write(name, bytes);
            s.fetch(name, "out").assert_code(65).assert_stderr_has(name);
            s.assert_nothing_staged("out");
        }
    }
    // Only the checksum, after the tar's end, is wrong; and a tar that stops between two entries.
    let mut bytes = (
        s.sh("tar -C t -czf a.tgz a; tar -C t -cf whole a b; head -c 40960 whole >a.tar"),
        s.read("a.tgz"),
    )
        .1;
    *bytes.iter_mut().nth_back(6).unwrap() ^= 1;
    s.write("a.tgz", bytes);
    s.fetch("a.tgz", "out").assert_code(65).assert_stderr_has("corrupt");
    s.fetch("a.tar", "out").assert_code(65).assert_stderr_has("cut short");
}

#[test]
fn mutated_headers_never_crash_it() {
    let s = Scratch::new();
    s.sh("mkdir -p t/d; truncate -s 1M t/d/s; echo x >>t/d/s; ln t/d/s t/h; ln -s d t/l
        tar -C t --posix -Scf posix .; tar -C t -Scf gnu .");
    let mut random = Random(9);
    for round in 0..80 {
        let mut bytes = s.read(["posix", "gnu"][round % 2]);
        let used: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at] != 0).collect();
        for _ in 0..3 {
            bytes[random.pick(&used)] = random.pick(b"0179\x00\xff\x80\n /.=xLS");
        }
        for block in bytes.chunks_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
            block[148..156].fill(b' ');
            let sum: u32 = block.iter().map(|&byte| u32::from(byte)).sum();
            block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        }
        s.write("a.tar", bytes);
        let done = s.fetch("a.tar", &format!("out{round}"));
        assert!([0, 65].contains(&done.code), "round {round}: {}", done.stderr);
    }
    s.sh("chmod -R u+rwX .");
}

#[test]
fn one_bad_archive_keeps_the_whole_folder_back() {
    let s = Scratch::new();
    s.mixed_folder("in", 1);
    s.write("in/d2/page.tar.gz", "<html>Sign in</html>");
    s.fetch("in", "out").assert_code(65).assert_stderr_has("d2/page.tar.gz");
    s.assert_nothing_staged("out");
}

#[test]
fn limits_are_enforced_and_adjustable() {
    let s = Scratch::new();
    s.sh("mkdir t; touch t/{1..9}; truncate -s 2M t/zeros; tar -czf a.tgz t; zip -qr a.zip t");
    for archive in ["a.tgz", "a.zip"] {
        run(s.fetching(archive, "out").arg("--max-entries=10"))
            .assert_code(65)
            .assert_stderr_has("TRAINIT_MAX_ENTRIES");
        run(s.fetching(archive, "out").env("TRAINIT_MAX_UNPACKED_SIZE", "1MiB"))
            .assert_code(65)
            .assert_stderr_has("1.0 MiB");
        s.assert_nothing_staged("out");
        run(s.fetching(archive, "fits").args(["--max-entries=11", "--max-unpacked-size=3MB"]))
            .assert_success();
    }
    run(s.trainit().args(["--max-entries=10", "--data=a.tgz", "--", "true"])).assert_code(65);
    run(s.fetching("a.tgz", "out").arg("--max-entries=many")).assert_code(2);
}

#[test]
fn a_digest_is_checked() {
    let s = Scratch::new();
    s.sh("seq 999 >plain; tar -czf a.tgz plain; zip -q a.zip plain");
    for name in ["plain", "a.tgz", "a.zip"] {
        let (right, dest) = (sha256(&s.read(name)), format!("{name}-out"));
        run(s.fetching(name, &dest).args(["--sha256", &sha256(b"")]))
            .assert_code(65)
            .assert_stderr_has(&right);
        s.assert_nothing_staged(&dest);
        run(s.fetching(name, &dest).args(["--sha256", &right.to_uppercase()])).assert_success();
        assert_eq!(s.files(&dest), "plain");
    }
    run(s.fetching("plain", "out").arg("--sha256=abc")).assert_code(2);
}

#[test]
fn mistakes_are_named() {
    let s = Scratch::new();
    s.sh("mkdir empty in; touch in/x");
    s.fetch("absent", "out").assert_code(65).assert_stderr_has("absent");
    s.fetch("empty", "out").assert_code(65).assert_stderr_has("no files");
    s.fetch("in", "in").assert_code(2).assert_stderr_has("same folder");
    s.fetch("in/x", "in").assert_code(2).assert_stderr_has("already");
    s.fetch("s3://key:secret@bucket/x", "out").assert_code(2).assert_lacks("secret");
    run(s.fetching("afs://127.0.0.1:1/x", "out").env("PATH", s.path("empty")))
        .assert_code(2)
        .assert_stderr_has("`hadoop` command");
    assert!(!s.path("out").exists());
}

#[test]
fn a_full_disk_and_a_mount_of_another_owner() {
    let (s, rig) = (Scratch::new(), Rig::new("image-busybox"));
    s.write("t/sub/big", Random(1).bytes(3 << 20));
    s.sh("echo x >t/small; chmod 555 t/sub; tar -C t -czf a.tgz .; chmod 755 . t/sub");
    let node = |name: &str, size: &str| {
        let mounts = format!("--tmpfs=/data:size={size},mode=777");
        rig.node(name).mount(s.path("a.tgz"), "/a.tgz").option("--user=12345").option(&mounts)
    };
    let full = node("full", "1m").args(["fetch", "/a.tgz", "/data"]).start();
    full.wait().assert_code(75).assert_stderr_has("the disk is full");

    // The second fetch replaces files in a read-only folder.
    let script = "trainit fetch /a.tgz /data && rm /data/small && trainit fetch /a.tgz /data && wc -c /data/sub/big";
    let foreign = node("foreign", "16m").args(["sh", "-c", script]).start();
    foreign.wait().assert_success().assert_stdout_has("3145728");
    let nested = node("nested", "16m")
        .option("--tmpfs=/data/sub:mode=777")
        .args(["sh", "-c", script])
        .start();
    nested.wait().assert_success().assert_stdout_has("3145728");
}
