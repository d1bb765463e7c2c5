//! The script sees what it saw under `sagemaker-training` 5.1.4.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::base::{Base, Seen};
use crate::support::{Process, binary, need, repo, run};

/// One run of the toolkit. `{BASE}` stands for the base folder.
#[derive(Deserialize)]
struct Case {
    files: BTreeMap<String, Value>,
    env: BTreeMap<String, String>,
    expect: Expected,
}

#[derive(Deserialize)]
struct Expected {
    args: Vec<String>,
    /// Every `SM_*` variable but the hardware's. `SM_TRAINING_ENV` is parsed.
    env: BTreeMap<String, Value>,
}

#[test]
fn every_recorded_case_passes() {
    let cases: Vec<_> = repo("tests/dropin/recorded").read_dir().unwrap().flatten().collect();
    assert!(cases.len() >= 31);
    for file in cases {
        let base = Base::new();
        let text = std::fs::read_to_string(file.path()).unwrap();
        let case: Case =
            serde_json::from_str(&text.replace("{BASE}", base.root().to_str().unwrap())).unwrap();
        for (path, content) in &case.files {
            base.write(path, content.to_string());
        }
        let seen = Seen::one(&run(base.train().envs(&case.env)));
        assert_eq!(seen.args, case.expect.args, "{:?}", file.file_name());
        assert_eq!(comparable(seen), case.expect.env, "{:?}", file.file_name());
    }
}

fn comparable(seen: Seen) -> BTreeMap<String, Value> {
    let mut env: BTreeMap<_, Value> = seen.env.into_iter().map(|(k, v)| (k, v.into())).collect();
    env.retain(|name, _| name.starts_with("SM_"));
    let mut whole: Value = serde_json::from_str(env["SM_TRAINING_ENV"].as_str().unwrap()).unwrap();
    for key in ["num_cpus", "num_gpus", "num_neurons"] {
        whole.as_object_mut().unwrap().remove(key).unwrap();
        env.remove(&format!("SM_{}", key.to_uppercase())).unwrap();
    }
    env.insert("SM_TRAINING_ENV".into(), whole);
    env
}

fn agree(first_seed: u32, count: u32) {
    let toolkit = need("sagemaker-training");
    let base = tempfile::tempdir().unwrap();
    let mut driver = Command::new(toolkit.join("bin/python"));
    driver.arg(repo("tests/dropin/programs/differential.py")).arg(binary());
    driver.args([first_seed, count].map(|number| number.to_string())).env_clear();
    driver.env("PATH", format!("{}/bin:/usr/bin:/bin", toolkit.display()));
    driver.env("SAGEMAKER_BASE_DIR", base.path()).env("HOME", base.path());
    driver.env("AWS_EC2_METADATA_DISABLED", "true").env("LANG", "C.UTF-8");
    let finished = Process::spawn(&mut driver).deadline(Duration::from_secs(900)).wait();
    finished.assert_success().assert_stdout_has(&format!("{count} of {count} agree"));
}

#[test]
fn generated_jobs_agree_with_the_toolkit() {
    agree(0, 100);
}

#[test]
#[ignore = "heavy: starts the toolkit 500 times"]
fn five_hundred_more_generated_jobs_agree_with_the_toolkit() {
    std::thread::scope(|halves| {
        halves.spawn(|| agree(100, 250));
        agree(350, 250);
    });
}
