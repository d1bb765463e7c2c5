//! Two sources, or two archives, that give one path.

use crate::kit::Scratch;
use crate::support::run;

#[test]
fn different_things_at_one_path_are_an_error_that_names_both() {
    for (first, second) in [
        ("echo 1 >x", "echo 2 >x"),
        ("echo 1 >x", "echo 11 >x"),
        ("echo 1 >x", "mkdir x; touch x/y"),
        ("mkdir x", "touch x"),
        ("echo 1 >x", "ln -s own x"),
        ("ln -s a x", "ln -s b x"),
        ("ln -s own x", "mkdir x; touch x/y"),
    ] {
        let s = Scratch::new();
        s.sh(&format!(
            "mkdir first second tars; (cd first; touch a; {first}); (cd second; touch b; {second})
             tar -C first -czf tars/first.tgz .
             cd second; find . ! -type d | tar -czf ../tars/second.tgz -T -"
        ));
        for data in ["first, second", "tars", "tars/first.tgz, second"] {
            let failed = s.stage(data);
            failed.assert_code(65).assert_stderr_has("`data/x` would be both");
            let line = failed.stderr.lines().find(|line| line.contains("would be")).unwrap();
            assert!(line.contains("first") && line.contains("second"), "{line}");
            s.assert_nothing_staged("data");
        }
        for data in ["first, {source: second, overlay: true}", "{source: tars, overlay: true}"] {
            s.stage(data).assert_success().assert_lacks("aside");
            s.stage(data).assert_stderr_has("up to date");
            s.sh("diff -r --no-dereference -x a second data; test -e data/a");
        }
        s.stage("tars").assert_code(65);
        s.stage("first").assert_success();
        s.assert_same_files("first", "data");
    }
}

#[test]
fn a_rerun_that_adds_a_source_meets_what_is_there() {
    let s = Scratch::new();
    s.sh("mkdir train val; echo 1 >train/part; echo 2 | tee val/part val/more");
    s.stage("train").assert_success();
    for data in ["train, val", "val, train"] {
        s.stage(data).assert_code(65).assert_stderr_has("in train").assert_stderr_has("in val");
    }
    s.fetch("val", "data").assert_code(65).assert_stderr_has("train (staged earlier)");
    s.fetch("train", "data").assert_success();
    s.stage("val").assert_code(65).assert_stderr_has("train (staged earlier)");
    assert_eq!(s.contents("data"), "part=1");

    for _ in 0..2 {
        run(s.fetching("val", "data").arg("--overlay")).assert_success();
        s.fetch("train", "data").assert_stderr_has("up to date");
    }
    assert_eq!(s.contents("data"), "more=2 part=2");
    s.stage("train").assert_code(65);
}

#[test]
fn a_clash_is_found_however_late_in_the_archives_it_comes() {
    let s = Scratch::new();
    s.sh(r#"mkdir in; python3 -c 'import io, tarfile
for name, count in ("a", 100100), ("b", 1):
    with tarfile.open(f"in/{name}.tgz", "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar:
        for index in range(count):
            entry = tarfile.TarInfo(f"{name}/{index}")
            if index % 1000: entry.type, entry.linkname = tarfile.LNKTYPE, f"{name}/{index // 1000 * 1000}"
            tar.addfile(entry)
        entry = tarfile.TarInfo("last"); entry.size = 1; tar.addfile(entry, io.BytesIO(name.encode()))'"#);
    s.fetch("in", "out").assert_code(65).assert_stderr_has("`out/last` would be both");
}

#[test]
fn nested_destinations_clash_too() {
    let s = Scratch::new();
    s.sh("mkdir -p all/val fix; echo 1 >all/val/x; echo 2 >fix/x; tar -C fix -czf fix.tgz x");
    s.stage("all, data/val=fix.tgz").assert_code(65).assert_stderr_has("`data/val/x` would be");
    let patched = "all, {source: fix.tgz, dest: data/val, overlay: true}";
    s.stage(patched).assert_success();
    s.stage(patched).assert_stderr_has("up to date");
    assert_eq!(s.contents("data"), "val/x=2");
    run(s.trainit().args(["plan", "-f"]).args(s.job(patched, "").get_args().skip(1)))
        .assert_stdout_has("fix.tgz -> data/val (overlay)");
}

#[test]
fn paddlecloud_unpacks_one_tarball_over_the_other() {
    let s = Scratch::new();
    s.sh("mkdir in; for n in a b; do echo $n >README; tar -czf in/$n.tgz README; done");
    let folder = format!("file://{}", s.path("in").display());
    let vars =
        [("TRAINING_ROLE", "TRAINER"), ("NEED_CUSTOM_DOWNLOAD", "1"), ("TRAIN_DATA_HDFS", &folder)];
    run(s.trainit().envs(vars).args(["--", "true"])).assert_success();
    assert_eq!(s.contents("data"), "README=b");
}
