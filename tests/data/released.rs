//! Destinations that trainit 0.1.0 staged, as `released/make.sh` made them.

use std::process::Command;

use crate::kit::{Scratch, sha256};
use crate::support::{binary, need, released, repo, run};

fn unpack(s: &Scratch) {
    unpack_fixture(s, "staged");
}

fn unpack_fixture(s: &Scratch, name: &str) {
    let fixture = repo(&format!("tests/data/released/{name}.tar.gz"));
    s.sh(&format!("rm -rf -- * .trainit-*; tar --no-same-owner -xzf {}", fixture.display()));
}

fn source(s: &Scratch, name: &str, dest: &str) -> String {
    format!("{{source: /proc/self/cwd/{name}, dest: {dest}, sha256: '{}'}}", sha256(&s.read(name)))
}

#[test]
fn its_data_is_migrated_without_a_download() {
    let s = Scratch::new();
    unpack(&s);
    // Its records have no times.
    s.sh("touch one/both");
    let one = source(&s, "v1.tgz", "one");
    let both = [source(&s, "v1.tgz", "both"), source(&s, "v2.tgz", "both")].join(",");
    for data in [&one, &both, &one, &both] {
        s.stage(data).assert_success().assert_stderr_has("up to date");
    }
    assert_eq!(s.contents("one"), "both=1 sub/one=1");
    assert_eq!(s.contents("both"), "both=2 sub/one=1 two=2");

    s.sh("echo 3 >one/both");
    s.stage(&one).assert_success();
    assert_eq!((s.text("one/both"), s.set_aside("one")), ("1\n".into(), "both=3".into()));
}

/// The id of `local.txt`, given what `stat` says of its size and times.
fn local_id(stat: &str) -> String {
    let numbers = stat.split([' ', '.']).map(|number| number.trim().parse().unwrap());
    let [size, modified, m_nanos, changed, c_nanos]: [u64; 5] =
        numbers.collect::<Vec<_>>().try_into().unwrap();
    let version = format!("{size:x} {modified:x}.{m_nanos:x} {changed:x}.{c_nanos:x} Some({size})");
    let source = released::digest(16, &["/proc/self/cwd/local.txt"]);
    released::digest(16, &[&format!("{source} Auto Refuse true"), "local.txt", &version])
}

#[test]
fn no_kind_of_source_is_fetched_again() {
    let s = Scratch::new();
    unpack_fixture(&s, "kinds");
    let then = local_id(&s.text("local.stat"));
    let now = local_id(&s.sh("stat -c '%s %.9Y %.9Z' local.txt"));
    s.sh(&format!("sed -i s/{then}/{now}/ $(grep -l {then} */.trainit-manifest)"));
    let files = "find kind-* ! -type d ! -name '.trainit-*' -printf '%p %i %s\\n' | sort";
    let (before, kinds) = (s.sh(files), s.sh("ls -d kind-*").lines().count());

    let mut fetch_all = Command::new(repo("tests/data/released/stores.py"));
    fetch_all.arg(repo("tests/data/released/kinds.sh")).arg(binary()).current_dir(s.path(""));
    let fetched = run(&mut fetch_all);
    let current = fetched.assert_success().stderr.matches("is up to date").count();
    assert_eq!((kinds, current), (34, 34), "{fetched}");
    assert_eq!(s.sh(files), before);
}

#[test]
fn its_setup_steps_do_not_run_again() {
    let s = Scratch::new();
    unpack_fixture(&s, "set-up");
    let machine = s.sh("cd .trainit-setup; basename -s .lock ????????????????????????.lock");
    let [old, new] =
        [machine, released::machine()].map(|machine| released::setup_record(&machine, "worker 0"));
    s.sh(&format!("cd .trainit-setup; [ {old} = {new} ] || mv {old} {new}"));
    let job = || run(s.trainit().args(["-f", "job.yaml"]));
    for _ in 0..2 {
        job().assert_success().assert_stderr_has("up to date").assert_lacks("running setup");
        assert_eq!(s.sh("xargs <steps"), "plain plain inputs");
    }
    s.sh("echo 2 >lib/src/deep/file");
    job().assert_success();
    assert_eq!(s.sh("xargs <steps"), "plain plain inputs inputs");
}

#[test]
fn its_files_stay_when_a_job_names_other_sources() {
    let s = Scratch::new();
    unpack(&s);
    s.stage(&source(&s, "v1.tgz", "one")).assert_success();
    s.stage("one=parts").assert_success().assert_stderr_has("v1.tgz; they stay");
    s.stage("one=v2.tgz").assert_code(65).assert_stderr_has("v1.tgz").assert_stderr_has("v2.tgz");
    assert_eq!(s.contents("one"), "a=1 b=2 both=1 sub/one=1");
    run(s.fetching("parts", "share").arg("--shard=1/2"))
        .assert_code(2)
        .assert_stderr_has("holds shard 0/2");
}

#[test]
fn a_file_whose_size_changed_under_its_record_is_set_aside() {
    let s = Scratch::new();
    unpack(&s);
    s.sh("echo longer >one/both");
    s.stage(&source(&s, "v1.tgz", "one")).assert_success();
    assert_eq!((s.text("one/both"), s.set_aside("one")), ("1\n".into(), "both=longer".into()));
}

#[test]
fn its_checkout_is_migrated_and_stays() {
    let s = Scratch::new();
    unpack(&s);
    let before = s.sh("stat -c %i code/version code/.git");
    s.stage("code=git+origin").assert_success();
    assert_eq!(s.sh("stat -c %i code/version code/.git"), before);
    assert_eq!(s.sh("ls -A code | xargs; git -C code status --porcelain"), ".git version");
    s.stage("code=parts").assert_success();
    assert_eq!(s.sh("ls -A code | xargs"), ".git a b version");
}

#[test]
fn its_checkout_of_a_tag_is_migrated() {
    let s = Scratch::new();
    unpack(&s);
    let before = s.sh("stat -c %i tagged/version tagged/.git");
    s.stage("tagged=git+origin@v1").assert_success();
    assert_eq!(s.sh("stat -c %i tagged/version tagged/.git"), before);
    assert_eq!(s.sh("ls -A tagged | xargs; git -C tagged describe --tags"), ".git version\nv1");
}

#[test]
fn its_nested_destinations_are_migrated() {
    let s = Scratch::new();
    unpack(&s);
    s.sh("mv one both/inner");
    let data = [("v1.tgz", "both"), ("v2.tgz", "both"), ("v1.tgz", "both/inner")];
    let data = data.map(|(name, dest)| source(&s, name, dest)).join(",");
    s.stage(&data).assert_stderr_has("up to date");
    assert_eq!(s.sh("find both -name '.trainit*'"), "");
}

#[test]
fn a_migration_that_is_killed_at_any_step_loses_nothing() {
    let (s, strace) = (Scratch::new(), need("strace"));
    for call in ["renameat", "unlinkat"] {
        let killed = (1..).take_while(|count| {
            unpack(&s);
            let mut fetch = s.fetching("/proc/self/cwd/v1.tgz", "one");
            fetch.args(["--sha256", &sha256(&s.read("v1.tgz"))]);
            let mut traced = Command::new(strace.join("bin/strace"));
            traced.args(["-o/dev/null", &format!("--inject={call}:signal=KILL:when={count}")]);
            traced.arg(fetch.get_program()).args(fetch.get_args()).current_dir(s.path(""));
            let code = run(traced.env_clear()).code;
            run(&mut fetch).assert_success().assert_stderr_has("up to date");
            assert_eq!(s.contents("one"), "both=1 sub/one=1", "{call} number {count}");
            code == 137
        });
        assert!(killed.count() > 1, "the migration made no {call} call");
    }
}

#[test]
fn files_that_it_let_clash_need_an_overlay() {
    let s = Scratch::new();
    unpack(&s);
    let sources = [source(&s, "v1.tgz", "mixed"), source(&s, "v3.tgz", "mixed")].join(",");
    s.stage(&sources).assert_code(65).assert_stderr_has("and they differ");
    let overlaid = format!("{}, overlay: true}}", sources.trim_end_matches('}'));
    s.stage(&overlaid).assert_success().assert_stderr_has("up to date");
}
