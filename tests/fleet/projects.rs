//! Projects whose files are all called `job.yaml`, on the same hosts and in the same folder there.

use std::fs;

use serde_json::Value;

use crate::site::{Site, assert_rows};

const JOB: &str = "command: [python3, /programs/probe.py]\nfleet: {dir: w, scripts: src}";

/// Only its script tells it from another.
fn project(site: &Site, name: &str, hosts: usize, rest: &str) {
    site.job(hosts, &format!("{JOB}\n{rest}"));
    site.write(&format!("{name}/job.yaml"), site.read("job.yaml"));
    site.write(&format!("{name}/src/name"), name);
}

/// The state and the id of the run on the first host.
fn latest(site: &Site, flags: &str) -> (String, String) {
    let shown = site.fleet(&format!("status --json {flags}"));
    let status: Value = serde_json::from_str(&shown.assert_success().stdout).unwrap();
    let text = |key: &str| status["hosts"][0][key].as_str().unwrap_or_default().to_owned();
    (text("state"), text("run"))
}

/// Starts a project's job and leaves what the first release would have left: a run under the
/// file's bare name, with its flags, and no word of its project, scripts or ports.
fn start_as_the_first_release(site: &Site, project: &str) {
    site.fleet(&format!("run -f {project}/job.yaml --detach --name=job")).assert_success();
    site.probes(1);
    let rewrite = "import json; run = json.load(open('run.json')); del run['ports']; \
                   json.dump(dict(run, args=['--prepared=true']), open('run.json', 'w'))";
    let state = "cd /home/ada/w/.trainit-fleet/node1; rm owners.json runs.lock";
    site.on(0, &format!("{state}; cd jobs/job; rm copied.json; python3 -c \"{rewrite}\""));
}

#[test]
fn two_projects_run_side_by_side_and_each_stops_only_its_own() {
    let site = Site::new(2);
    ["a", "b"].iter().for_each(|name| project(&site, name, 2, ""));
    site.fleet("run -f a/job.yaml --detach").assert_success();
    let (first, of_a) = (site.probes(2), latest(&site, "-f a/job.yaml"));
    assert_eq!(latest(&site, "-f b/job.yaml").0, "idle");
    site.fleet("stop -f b/job.yaml").assert_success();

    site.fleet("run -f b/job.yaml --detach").assert_success().assert_lacks("stopping");
    let second = site.probes(2);
    assert_eq!([&first[1].env["MASTER_PORT"], &second[1].env["MASTER_PORT"]], ["29500", "29600"]);
    assert_rows(site.fleet("stop -f b/job.yaml").assert_success(), &["stopped"; 2]);
    site.fleet("delete -f b/job.yaml --all").assert_code(2).assert_stderr_has("--name job-");
    assert_eq!(latest(&site, "-f a/job.yaml"), ("running".into(), of_a.1));
    assert_eq!(site.shell("cut -d, -f3 b/results.csv"), "job\njob\n");
}

#[test]
fn a_project_stays_the_same_job_when_it_is_edited_moved_or_checked_out_again() {
    let site = Site::new(1);
    project(&site, "a", 1, "");
    site.fleet("run -f a/job.yaml --detach").assert_success();
    for (change, file) in [
        ("echo '# edited' >>a/job.yaml; ln -s a link", "link/job.yaml"),
        ("mv a b", "b/job.yaml"),
        ("mv b old; cp -r old b", "/shared/work/b/src/../job.yaml"),
    ] {
        site.shell(change);
        let again = site.fleet(&format!("run -f {file} --detach"));
        again.assert_success().assert_stderr_has("stopping the earlier run");
    }

    // A copy is another project, and is told how to reach this one.
    site.shell("cp -r b copy");
    let shown = site.fleet("status -f copy/job.yaml");
    let (_, hint) = shown.assert_stdout_has("idle").stderr.split_once("`--name ").unwrap();
    let (key, _) = hint.split_once('`').unwrap();
    assert_rows(
        site.fleet(&format!("stop -f copy/job.yaml --name {key}")).assert_success(),
        &["stopped"],
    );

    site.fleet("run -f b/job.yaml --detach --name=ours").assert_success();
    let again = site.fleet("run -f copy/job.yaml --name=ours true");
    again.assert_success().assert_stderr_has("stopping the earlier run");
}

#[test]
fn a_project_removes_neither_the_data_nor_the_results_of_another() {
    let site = Site::new(1);
    for name in ["a", "b"] {
        site.write(&format!("{name}.txt"), name);
        let source = format!("/shared/work/{name}.txt");
        project(&site, name, 1, &format!("data: [{source}, of-{name}={source}]"));
    }
    site.fleet("run -f a/job.yaml touch model.pt").assert_success();
    site.fleet("run -f a/job.yaml --detach").assert_success();
    site.fleet("run -f b/job.yaml true").assert_code(2).assert_stderr_has("reads other data in");
    assert_eq!(site.on(0, "ls /home/ada/w/data"), "a.txt\n");
    site.fleet("stop -f a/job.yaml").assert_success();

    site.fleet("run -f b/job.yaml touch other.pt").assert_success();
    site.fleet("delete -f b/job.yaml --all").assert_success().assert_stdout_has("shared with");
    let left = site.on(0, "cd /home/ada/w; ls -d of-*/*; find . -name '*.pt' -printf '%f\\n'");
    assert_eq!(left, "of-a/a.txt\nmodel.pt\n");
    assert_eq!(latest(&site, "-f a/job.yaml").0, "stopped");
    site.fleet("delete -f a/job.yaml --all").assert_success();
    site.on(0, "test ! -e /home/ada/w");
}

#[test]
fn a_run_of_the_first_release_is_found_by_its_project_and_safe_from_others() {
    let site = Site::new(1);
    site.write("set", "");
    ["a", "b"].iter().for_each(|name| project(&site, name, 1, "data: [/shared/work/set]"));
    start_as_the_first_release(&site, "a");
    site.on(0, "echo weights >/home/ada/w/.trainit-fleet/node1/jobs/job/work/model.pt");
    // The data is not asked for again.
    fs::remove_file(site.path("set")).unwrap();

    site.fleet("stop -f b/job.yaml").assert_code(2).assert_stderr_has("--name job");
    site.fleet("run -f b/job.yaml true").assert_success().assert_lacks("stopping");
    assert_eq!(latest(&site, "-f a/job.yaml").0, "running");
    assert_rows(site.fleet("stop -f a/job.yaml").assert_success(), &["stopped"]);
    site.fleet("delete -f b/job.yaml --all").assert_success();
    assert_eq!(site.on(0, "cd /home/ada/w; cat job-*/model.pt; ls data"), "weights\nset\n");
    site.fleet("delete -f a/job.yaml --all").assert_success();
    site.on(0, "test ! -e /home/ada/w");
}

#[test]
fn a_run_of_the_first_release_is_replaced_by_its_projects_next() {
    let site = Site::new(1);
    project(&site, "a", 1, "");
    start_as_the_first_release(&site, "a");
    site.fleet("run -f a/job.yaml --detach").assert_success().assert_stderr_has("stopping the");
    site.write("a/src/name", "edited");
    site.fleet("run -f a/job.yaml true").assert_success().assert_stderr_has("stopping the");
}

#[test]
fn a_project_gets_neither_the_changed_data_nor_the_results_of_another() {
    let site = Site::new(1);
    site.write("set", "rows");
    for name in ["a", "b"] {
        site.job(1, "data: [/shared/work/set]\nfleet: {dir: w, collect: ['*.pt']}");
        site.write(&format!("{name}/job.yaml"), site.read("job.yaml"));
    }
    site.fleet("run -f a/job.yaml -- truncate -s 1 data/set a.pt").assert_success();
    site.fleet("run -f b/job.yaml -- cp data/set b.pt")
        .assert_success()
        .assert_stderr_has("set aside");
    assert_eq!(site.shell("cd b/trainit-runs/*/files/*; ls; cat b.pt"), "b.pt\nrows");
}
