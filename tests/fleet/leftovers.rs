//! What a run wrote and nobody collected stays on the hosts, until `delete` is asked for it.

use crate::site::{Site, assert_rows};
use crate::support::{Finished, wait_until};

fn run(site: &Site, flags: &[&str], script: &str) -> Finished {
    site.start(&[&["run", "-f", "job.yaml"], flags, &["sh", "-c", script]].concat()).wait()
}

/// The folder that the log names for the host.
#[track_caller]
fn named_folder(finished: &Finished, host: &str) -> String {
    let found = finished.stderr.split_once("not collected stay in ");
    let (_, places) = found.unwrap_or_else(|| panic!("{finished}"));
    let (_, folder) = places.split_once(&format!("{host}:")).unwrap();
    folder.split([',', ';', '\n']).next().unwrap().into()
}

#[test]
fn uncollected_files_outlive_later_runs_and_a_plain_delete() {
    let site = Site::new(2);
    site.write("src/train", "");
    site.write("set", "");
    site.job(2, "data: [/shared/work/set]\nfleet: {dir: w, scripts: src, collect: score}");
    let first = run(&site, &[], "echo first $USER | tee model.pt score");
    let first = named_folder(first.assert_success(), "node2");
    assert_eq!(site.read(site.last_record().join("files/node1/score")), "first ada\n");
    assert_eq!(site.read(site.last_record().join("files/node2/score")), "first bob\n");
    run(&site, &["--detach"], "echo second >model.pt").assert_success();
    site.assert_hosts_are_idle();
    let second = named_folder(site.fleet("logs -f job.yaml").assert_success(), "node2");
    site.fleet("status -f job.yaml --json").assert_stdout_has(&format!(r#""kept": "{second}""#));
    run(&site, &[], "true").assert_success();

    let deleted = site.fleet("delete -f job.yaml");
    deleted.assert_success().assert_stdout_has(&format!("kept {first}"));
    deleted.assert_stderr_has("delete --runs");
    site.on(1, "test ! -e /home/bob/w/data");
    assert_eq!(
        site.on(1, &format!("cat {first}/model.pt {second}/model.pt")),
        "first bob\nsecond\n"
    );

    let deleted = site.fleet("delete -f job.yaml --runs");
    assert_rows(deleted.assert_success(), &["changed removed the files of 2 runs"; 2]);
    site.on(1, "test ! -e /home/bob/w");
}

#[test]
fn a_working_folder_goes_only_if_every_file_has_a_copy() {
    let site = Site::new(1);
    site.write("src/config", "old\n");
    site.write("src/helper.py", "");
    site.write("set", "");
    site.job(1, "data: [/shared/work/set]\nfleet: {dir: w, scripts: src, collect: out}");
    let harmless = "python3 -c 'import helper'; ls __pycache__ && mkdir empty out && touch out/a";
    run(&site, &[], harmless).assert_success().assert_lacks("not collected");
    assert_eq!(site.on(0, "cd /home/ada/w; ls; find . -name config"), "data\n");

    for (script, code, file) in [
        ("cp -p config /tmp/c; echo new >config; touch -r /tmp/c config", 0, "config"),
        ("echo new >half; exit 3", 3, "half"),
        ("mkdir out; echo new >out/.trainit-like", 0, "out/.trainit-like"),
        ("mkdir closed; echo new >closed/a; chmod 0 closed", 0, "closed/a"),
        (r"echo new >$(printf 'a\377')", 0, "a?"),
        ("mkdir ../out; echo new >../out/a", 0, "trainit-parent/out/a"),
    ] {
        let folder = named_folder(run(&site, &[], script).assert_code(code), "node1");
        assert_eq!(site.on(0, &format!("cat {folder}/{file}")), "new\n", "{script}");
    }
    site.fleet("delete -f job.yaml --runs").assert_success();
    assert_eq!(site.on(0, "cd /home/ada/w; ls . data"), ".:\ndata\n\ndata:\nset\n");

    run(&site, &[], "touch model.pt; echo new >../../higher").assert_success();
    site.fleet("delete -f job.yaml --all").assert_success();
    assert_eq!(site.on(0, "cd /home/ada/w; ls; find . -type f -exec cat {} +"), "new\n");
}

#[test]
fn a_collection_that_fails_says_where_the_files_are_and_can_be_repeated() {
    let site = Site::new(2);
    site.write("src/train", "");
    site.job(2, "fleet: {dir: w, scripts: src, collect: model.pt}");
    let failed = run(&site, &[], "echo $USER >model.pt; [ $USER = ada ] || chmod 0 model.pt");
    let folder = named_folder(failed.assert_code(75), "node2");
    site.fleet("delete -f job.yaml --all").assert_code(75);
    site.on(1, &format!("chmod 600 {folder}/model.pt"));
    site.fleet("stop -f job.yaml").assert_success();
    assert_eq!(site.shell("cat trainit-runs/*/files/*/model.pt"), "ada\nbob\n");
}

#[test]
fn files_that_are_kept_while_a_step_runs_are_not_taken_for_its_products() {
    let site = Site::new(1);
    site.write("src/train", "");
    site.job(1, "fleet: {dir: w, scripts: src}");
    let step = "setup: ['touch /shared/work/began; until [ -e /shared/exit ]; do sleep 0.1; done']";
    site.write("build.yaml", format!("hosts: [{{address: node1, user: ada, dir: w}}]\n{step}"));
    run(&site, &["--detach"], "echo weights >model.pt").assert_success();
    site.assert_hosts_are_idle();

    let building = site.start(&["init", "-f", "build.yaml"]);
    wait_until("the step runs", || site.path("began").exists());
    let folder = named_folder(site.fleet("logs -f job.yaml").assert_success(), "node1");
    site.let_probes_end();
    building.wait().assert_success();
    site.fleet("delete -f job.yaml").assert_success();
    assert_eq!(site.on(0, &format!("cat {folder}/model.pt")), "weights\n");
}

#[test]
fn a_product_that_was_edited_on_the_host_is_set_aside() {
    let site = Site::new(1);
    site.job(1, "fleet: {dir: w, build: [{products: config, dest: etc}]}");
    for version in ["one\n", "two\n"] {
        site.write("config", version);
        site.fleet("init -f job.yaml").assert_success().assert_lacks("set aside");
    }
    site.on(0, "echo tuned >/home/ada/w/etc/config");
    site.write("config", "three\n");
    site.fleet("init -f job.yaml").assert_success().assert_stdout_has("set aside ./etc/config.~1~");
    assert_eq!(site.on(0, "cat /home/ada/w/etc/config"), "three\n");
    site.fleet("delete -f job.yaml").assert_success();
    assert_eq!(site.on(0, "cat /home/ada/w/etc/*"), "tuned\n");
}
