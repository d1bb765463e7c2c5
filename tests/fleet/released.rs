//! A host and a project that trainit 0.1.0 worked in, as `released/make.sh` made them.

use std::fs;

use crate::site::{Site, assert_rows};
use crate::support::{released, repo};

const DIR: &str = "/home/ada/trainit-fleet";
const STATE: &str = "/home/ada/trainit-fleet/.trainit-fleet/node1";
const STAGED: &str = "all/a all/b packed/all.tar.gz share/a code/version wheels/wheel";

fn restore() -> Site {
    let site = Site::new(1);
    site.rig.write("state.tar.gz", fs::read(repo("tests/fleet/released/state.tar.gz")).unwrap());
    site.on(0, "tar -C / --no-overwrite-dir -xzf /shared/state.tar.gz");
    adopt_setup_record(|script| site.on(0, script), DIR, STATE);
    adopt_setup_record(|script| site.shell(script), "/shared/work", "build 1 in /shared/work/lib");
    site
}

/// A set-up record is named after its machine, and every container is a new one.
fn adopt_setup_record(sh: impl Fn(&str) -> String, dir: &str, scope: &str) {
    let machine_of = |dir: &str| {
        let name =
            sh(&format!("basename -s .lock {dir}/.trainit-setup/????????????????????????.lock"));
        released::setup_record(name.trim(), scope)
    };
    sh(
        "mkdir /tmp/probe; cd /tmp/probe; echo 'setup: [exit]' >job.yaml; trainit -f job.yaml -- true",
    );
    sh(&format!("cd {dir}/.trainit-setup; mv {} {}", machine_of(dir), machine_of("/tmp/probe")));
}

#[test]
fn nothing_that_it_prepared_is_done_again() {
    let site = restore();
    let staged = || site.on(0, &format!("cd {DIR}; stat -c '%n %i %y' {STAGED} trainit.env"));
    let before = staged();
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["changed copied trainit"]);
    assert_rows(site.fleet("init -f job.yaml").assert_success(), &["unchanged nothing to do"]);

    let results = site.read("results.csv");
    site.fleet("run -f job.yaml").assert_success().assert_stdout_has("loss 0.5");
    assert_eq!(staged(), before);
    let steps = site.on(0, &format!("cd {DIR}; cat steps code/build/steps"));
    assert_eq!((&*steps, &*site.read("lib/wheel")), ("installed\nplain\ninputs\n", "built\n"));
    assert!(site.read("results.csv").starts_with(&results));
    assert_eq!(site.results().iter().map(|row| &row["loss"]).collect::<Vec<_>>(), ["0.5", "0.5"]);
}

#[test]
fn its_runs_are_shown_and_collected() {
    let site = restore();
    let collected = site.results()[0]["run"].clone();
    site.fleet("status -f job.yaml").assert_success().assert_stdout_has(&collected);
    site.fleet("logs -f job.yaml").assert_success().assert_stdout_has("loss 0.5");
    let report = site.shell("trainit report trainit-runs/job-* -o -");
    assert!(report.contains(">succeeded<") && report.contains(&collected), "{report}");

    site.fleet("status -f job.yaml --name left").assert_stdout_has("exited with code 3");
    site.fleet("logs -f job.yaml --name left").assert_stdout_has("loss 0.5");
    let [_, left] = &site.results()[..] else { panic!("{:?}", site.results()) };
    assert_eq!(["job", "exit_code", "model"].map(|name| &left[name]), ["left", "3", "small"]);
    assert_eq!(site.read(site.last_record().join("files/node1/model")), "1\n");
}

#[test]
fn all_that_it_made_is_deleted() {
    let site = restore();
    site.fleet("logs -f job.yaml --name left");
    site.on(0, &format!("touch {DIR}/mine"));
    site.fleet("delete -f job.yaml").assert_success().assert_stdout_has("uninstalled wheel of lib");
    // Nothing tells what its run wrote in the working folder, so that goes only on request.
    assert_eq!(site.on(0, &format!("cat {DIR}/left-*/model")), "1\n");
    site.fleet("delete -f job.yaml --name left --runs").assert_success();
    assert_eq!(site.on(0, &format!("ls -A {DIR}")), "mine\n");
}
