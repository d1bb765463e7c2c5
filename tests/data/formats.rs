//! The less usual archives, against the programs that make them; and those that cannot be unpacked.

use crate::kit::Scratch;
use crate::servers::Web;
use crate::support::{Random, run};

/// `t`, which is partly text and partly noise.
fn sample() -> Scratch {
    let s = Scratch::new();
    s.write("t/noise", Random(1).bytes(150_000));
    s.sh("mkdir t/d; seq 30000 >t/d/text; touch t/empty; touch -d @1600000002 t/* t/d/*");
    s
}

#[test]
fn a_volume_label_is_no_file() {
    let s = sample();
    for format in ["gnu", "oldgnu", "posix"] {
        s.sh(&format!("tar -C t --format={format} -V 'my label' -czf {format}.tgz ."));
        s.fetch(&format!("{format}.tgz"), format).assert_success();
        s.assert_same_tree("t", format);
    }
}

#[test]
fn an_entry_without_content_swallows_nothing_whatever_its_size() {
    let s = Scratch::new();
    s.sh(r#"python3 -c 'import io, tarfile
with tarfile.open("a.tar", "w", format=tarfile.GNU_FORMAT) as t:
    for n, (kind, name) in enumerate([(b"\0", "old/"), (b"0", "plain/"), (b"7", "whole/"), (b"5", "new/"),
                                      (b"0", "long" * 40 + "/"), (b"2", "link"), (b"1", "hard")]):
        entry = tarfile.TarInfo(name)
        entry.type, entry.size, entry.mode, entry.linkname = kind, 1024, 0o755, "0" * (kind in b"12")
        t.fileobj.write(entry.tobuf(t.format))
        entry = tarfile.TarInfo(str(n)); entry.size = 4
        t.addfile(entry, io.BytesIO(b"kept"))'
        mkdir gnu; tar -C gnu -xf a.tar"#);
    s.fetch("a.tar", "ours").assert_success();
    assert_eq!(s.files("ours"), "0 1 2 3 4 5 6 hard link");
    s.assert_same_tree("gnu", "ours");
}

#[test]
fn every_compressor_may_be_padded_and_have_several_members() {
    let s = sample();
    let programs =
        ["gzip", "zstd", "pzstd", "bzip2", "xz", "xz -F lzma", "lz4", "lz4 -l", "lz4 -BD -BX -B4"];
    for (number, program) in programs.iter().enumerate() {
        s.sh(&format!(
            "mkdir {number}; cd {number}; tar -C ../t -c . >tar; {program} -c <tar >one
             cp one block; truncate -s %10240 block; cp one odd; truncate -s +3 odd
             split -b 100001 --filter='{program} -c' tar >members; truncate -s +777 members
             cp one followed; echo not an archive >>followed; head -c -9 one >cut"
        ));
        for name in ["one", "block", "odd", "members"] {
            let dest = format!("{number}/{name}-out");
            s.fetch(&format!("{number}/{name}"), &dest).assert_success();
            s.assert_same_files("t", &dest);
        }
        for name in ["followed", "cut"] {
            let args = ["--unpack", "always"];
            run(s.fetching(&format!("{number}/{name}"), "out").args(args)).assert_code(65);
            s.assert_nothing_staged("out");
        }
    }
}

#[test]
fn lz4_is_known_by_its_content_though_its_blocks_are_large() {
    let s = Scratch::new();
    s.write("t/noise", Random(2).bytes(9 << 20));
    s.sh(r"seq 9999 >t/text; tar -C t -cf tar text noise; lz4 -q --content-size tar frame; lz4 -ql tar legacy
        (printf 'P*M\x18\x02\0\0\0hi'; head -c 5000 tar | lz4 -l; tail -c +5001 tar | lz4) >mixed");
    for name in ["frame", "legacy", "mixed"] {
        let web = Web::serving(s.read(name));
        s.fetch(&format!("{}/download", web.url), &format!("{name}-out")).assert_success();
        s.assert_same_files("t", &format!("{name}-out"));
    }
    s.sh("mkdir in; lz4 -q t/noise in/noise.lz4; lz4 -q t/text in/text.lz4; xz -F lzma <t/text >in/text.lzma");
    s.fetch("in", "copied").assert_success();
    s.assert_same_files("in", "copied");
}

#[test]
fn zips_of_every_common_method_and_with_leading_bytes() {
    let s = sample();
    s.sh(r#"cd t; for m in Deflate64 BZip2 LZMA XZ; do 7z a -tzip -mm=$m ../$m.zip . >/dev/null
          7z l -slt ../$m.zip | grep -i "Method = $m" >/dev/null; done
        zip -qr -Z bzip2 ../infozip.zip .; zip -qr ../plain.zip .; zip -qr -fz ../wide.zip .; cd ..
        cat /bin/true plain.zip >program.zip; cp program.zip adjusted.zip; zip -qA adjusted.zip
        (echo '#!/bin/sh'; cat wide.zip) >script.zip; (head -c 4096 /dev/zero; cat plain.zip) >zeros.zip
        cp plain.zip padded.zip; truncate -s %10240 padded.zip; cp program.zip setup.exe
        mkdir unzipped; unzip -qd unzipped Deflate64.zip"#);
    // Python writes this method only from 3.14 on.
    s.sh(r#"cd t; python3 -c 'import subprocess, zipfile
class Zstd:
    held = b""
    def compress(self, data): self.held += data; return b""
    def flush(self): return subprocess.check_output("zstd", input=self.held)
zipfile._check_compression, zipfile._get_compressor = id, lambda *_: Zstd()
with zipfile.ZipFile("../zstd.zip", "w", 93) as z: [z.write(name) for name in ("noise", "empty", "d/text")]'"#);
    for name in
        "zstd Deflate64 BZip2 LZMA XZ infozip program adjusted script zeros padded".split(' ')
    {
        s.fetch(&format!("{name}.zip"), name).assert_success();
        s.assert_same_files("unzipped", name);
    }
    s.fetch("setup.exe", "auto").assert_success();
    assert_eq!(s.files("auto"), "setup.exe");
    run(s.fetching("setup.exe", "always").arg("--unpack=always")).assert_success();
    s.assert_same_files("t", "always");
}

#[test]
fn a_zip_that_is_cut_short_is_not_mistaken_for_one_inside_it() {
    let s = sample();
    s.sh("zip -q inner.zip t/d/text; zip -q0 whole.zip inner.zip t/noise; head -c -140000 whole.zip >cut.zip");
    s.fetch("cut.zip", "out").assert_code(65).assert_stderr_has("cut short");
    s.sh("echo '<html>Sign in</html>' >page.zip");
    s.fetch("page.zip", "out").assert_code(65).assert_stderr_has("error page");
}

#[test]
fn what_cannot_be_unpacked_is_called_by_its_kind() {
    let s = sample();
    s.sh(r"7z a a.7z t >/dev/null; cp a.7z nameless; cp a.7z misnamed.tar.gz; tar -c t | compress -f >a.tar.Z; cp a.tar.Z download
        tar -caf a.tar.lz t; tar -caf a.tar.lzo t; bsdtar --format=newc -cf a.cpio t; printf 'Rar!\x1a\x07\x01\0' >a.rar
        zip -qr -s 64k volumes.zip t; zip -qr -P secret locked.zip t; 7z a -tzip -mm=PPMd ppmd.zip t >/dev/null
        for f in gnu posix; do tar --format=$f -M -L 200 -c -f first.tar -f $f.tar t; done");
    for (name, kind) in [
        ("a.7z", "7z archive"),
        ("nameless", "7z archive"),
        ("misnamed.tar.gz", "7z archive"),
        ("a.tar.Z", "compress (.Z)"),
        ("download", "compress (.Z)"),
        ("a.tar.lz", "lzip"),
        ("a.tar.lzo", "lzop"),
        ("a.cpio", "cpio archive"),
        ("a.rar", "RAR archive"),
        ("volumes.zip", "split zip"),
        ("locked.zip", "password"),
        ("ppmd.zip", "method"),
        ("gnu.tar", "multi-volume"),
        ("posix.tar", "multi-volume"),
    ] {
        for unpack in ["--unpack=auto", "--unpack=always"] {
            run(s.fetching(name, "out").arg(unpack))
                .assert_code(65)
                .assert_stderr_has(kind)
                .assert_stderr_has("cannot unpack")
                .assert_stderr_has("`unpack: never`")
                .assert_lacks("corrupt");
            s.assert_nothing_staged("out");
        }
        run(s.fetching(name, &format!("{name}-copy")).arg("--unpack=never")).assert_success();
        assert_eq!(s.read(&format!("{name}-copy/{name}")), s.read(name));
    }
}

#[test]
fn in_a_folder_it_fails_where_a_tar_or_zip_would_have_been_unpacked() {
    let s = sample();
    s.sh("mkdir in; lzop <t/d/text >in/table.csv.lzo; compress <t/d/text >in/table.csv.Z");
    run(s.fetching("in", "quiet").arg("--unpack=always")).assert_success().assert_lacks("unpack");
    s.sh("7z a in/a.7z t >/dev/null");
    s.fetch("in", "auto")
        .assert_success()
        .assert_stderr_has("`a.7z`")
        .assert_stderr_has("7z archive");
    s.assert_same_files("in", "auto");
    run(s.fetching("in", "out").arg("--unpack=always")).assert_code(65).assert_stderr_has("a.7z");
    s.sh("tar -c t | compress -f >in/b.tar.Z");
    s.fetch("in", "out").assert_code(65).assert_stderr_has("b.tar.Z").assert_lacks("corrupt");
}
