//! Checkpoints in `doctor`, `status`, the record and the report.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Process, run, trainit, unique, wait_until};

/// Rank 0 saves under each name that appears in `asked/`, until `end` does.
const SCRIPT: &str = r#"
until [ -e end ]; do
  for name in $([ "${RANK:-0}" = 0 ] && ls asked); do
    rm "asked/$name"; mkdir -p "out/$name"; echo weights >"out/$name/model.pt"
  done
  sleep 0.05
done"#;

fn start(dir: &Path, id: &str, args: &str) -> Process {
    fs::create_dir(dir.join("asked")).unwrap();
    let mut job = trainit();
    job.current_dir(dir).args(args.split(' ')).args(["--job-id", id, "--record", "record"]);
    Process::spawn(job.args(["--", "sh", "-c", SCRIPT]))
}

fn status(id: &str) -> Value {
    let shown = run(trainit().args(["status", "--json", "--job-id", id])).stdout;
    serde_json::from_str::<Value>(&shown).unwrap_or_default()["checkpoint"].take()
}

fn node_file(dir: &Path, node: &str) -> Value {
    serde_json::from_slice(&fs::read(dir.join(format!("record/{node}/node.json"))).unwrap())
        .unwrap()
}

fn report(dir: &Path) -> String {
    run(trainit().current_dir(dir).args(["report", "record", "-o", "-"]))
        .assert_success()
        .stdout
        .clone()
}

#[test]
fn the_last_safe_generation_and_its_age_are_shown_everywhere() {
    let (dir, id) = (tempfile::tempdir().unwrap(), unique("job"));
    let dir = dir.path();
    let job = start(dir, &id, "local -n 2 --checkpoint out=./store");
    wait_until("the job runs", || !status(&id).is_null());
    assert_eq!(status(&id), json!({"safe": null, "age_seconds": null, "trouble": null}));
    run(trainit().args(["status", "--job-id", &id])).assert_stdout_has("no save is safe yet");
    for name in ["<b>-1", "<b>-2"] {
        fs::write(dir.join("asked").join(name), "").unwrap();
        wait_until("the save is safe", || status(&id)["safe"]["name"] == name);
    }
    wait_until("it ages", || status(&id)["age_seconds"].as_u64() >= Some(2));
    run(trainit().args(["status", "--job-id", &id]))
        .assert_stdout_has("checkpoint: generation 2 (`<b>-2`) is safe, and ");
    fs::write(dir.join("end"), "").unwrap();
    job.wait().assert_success();

    for node in ["worker-0", "worker-1"].map(|node| node_file(dir, node)) {
        let (known, number) = (&node["checkpoint"], |value: &Value| value.as_f64().unwrap());
        assert_eq!((&node["version"], &known["safe"]["generation"]), (&json!(1), &json!(2)));
        assert_eq!(
            (&known["earlier"][0]["name"], &known["earlier"][1]),
            (&json!("<b>-1"), &json!(null))
        );
        let age = number(&node["ended"]) - number(&known["safe"]["saved"]);
        assert!(age >= 2.0 && (age - number(&known["age_at_end"])).abs() < 0.002, "{node}");
    }
    let page = report(dir);
    assert!(page.contains("<dt>Last safe save</dt><dd>generation 2 ("), "{page}");
    assert!(page.contains("old at the end") && page.contains("<td>generation 1 ("), "{page}");
    assert!(!page.contains("<b>-"), "{page}");
}

#[test]
fn a_store_that_fails_shows_as_trouble_also_after_a_kill() {
    let (dir, id) = (tempfile::tempdir().unwrap(), unique("job"));
    let dir = dir.path();
    let job = start(dir, &id, "--retry-timeout 1s --checkpoint out=./store");
    fs::write(dir.join("asked/step-1"), "").unwrap();
    job.wait_for("is safe at");
    // Root may write anywhere, so files take the place of the folders that the next save needs.
    for folder in ["store/step-2", "store/.trainit-checkpoints/objects"] {
        fs::write(dir.join(folder), "no folder").unwrap();
    }
    fs::write(dir.join("asked/step-2"), "").unwrap();
    wait_until("the trouble shows", || status(&id)["trouble"].is_string());
    assert_eq!(status(&id)["safe"]["name"], "step-1");
    let text = run(trainit().args(["status", "--job-id", &id])).stdout;
    assert_eq!(text.matches("\ncheckpoint: ").count(), 2, "{text}");
    wait_until("it is recorded", || {
        node_file(dir, "worker-0")["checkpoint"]["trouble"].is_string()
    });
    drop(job);
    let page = report(dir);
    assert!(page.contains("<h2>Checkpoints</h2>\n<p class=\"cause\">"), "{page}");
    assert!(page.contains("<dd>generation 1 (`step-1`), "), "{page}");
}

#[test]
fn a_job_without_checkpoints_says_nothing_of_them() {
    let dir = tempfile::tempdir().unwrap();
    run(trainit().current_dir(&dir).args(["--record", "record", "true"])).assert_success();
    assert!(node_file(dir.path(), "worker-0").get("checkpoint").is_none());
    assert!(!report(dir.path()).contains("safe save"));
}

#[test]
fn doctor_tries_the_url() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), "").unwrap();
    let finding = |url: &str| {
        let checkpoint = format!("--checkpoint=out={url}");
        let ended = run(trainit().current_dir(&dir).args(["doctor", "--json", &checkpoint, "sh"]));
        let found: Value = serde_json::from_str(&ended.stdout).unwrap();
        let mut findings = found["findings"].as_array().unwrap().iter();
        (ended.code, findings.find(|it| it["check"] == "checkpoint").unwrap()["verdict"].clone())
    };
    assert_eq!(finding("./store"), (0, json!("ok")));
    assert_eq!(finding("./file/store"), (1, json!("problem")));
    assert!(!dir.path().join("out").exists());
}
