//! The job file's schema, under a real validator and beside trainit's own reader.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Finished, need, repo, run, trainit};
use crate::{read, share};

const SCHEMA: &str = "docs/job.schema.json";

/// Each form that a value can take.
const GOOD: &[&str] = &[
    "{version: 1, launcher: mpi, nproc-per-node: 2, base-port: '5000', trust-network: yes}",
    "{nproc-per-node: cpu, gang: off, log-prefix: true, log-level: warning}",
    "{join-timeout: 1h 30m, peer-timeout: 45, grace: 1.5s, stall-timeout: off}",
    "{max-unpacked-size: 500 GiB, max-entries: 1000, log-ranks: '0,4-7'}",
    "{log-ranks: [0, 4-7], framework: [torch, tf], mpi-options: [-x, A]}",
    "{framework: 'torch, jax,', mpi-options: -x A, workdir: 2024}",
    "{env: {A: 1, B: true, C: text, D: }, flags-from-env: {A: --a, B: {switch: --b}}}",
    "{env: [A=1, B=], launcher: , data: , roles: }",
    "{node-rank: 0, hosts: 'a, b,'}",
    "{node-rank: 0, hosts: [a, {address: b, ssh-port: 22, devices: [0], vars: {python: py}}]}",
    "{node-rank: 0, hosts: {address: a, roles: worker, devices: 0}}",
    "{data: [a=/x, {source: /y, dest: b, unpack: never, shard: true, roles: [worker]}]}",
    "{data: /x, output: [out=/tmp/a, {dir: model, url: /tmp/b}]}",
    "{checkpoint: out=/tmp/a, keep-checkpoints: All, resume: 3}",
    "{checkpoint: {dir: a, url: /tmp/b, marker: '*.ok', logs: [c], restore: own}, resume: false}",
    "{checkpoint: off, keep-checkpoints: 2, resume: latest}",
    "{setup: [make, {run: make, dir: a, env: {A: b}, inputs: [c], roles: 'worker, ps'}]}",
    "{roles: {worker: {command: a b, args: [1], first-args: c, ending: awaited}, ps: }}",
    "{x-shared: &shared {A: b}, env: {<<: *shared, C: d}}",
    "{Join_Timeout: 10M, max_restarts: no, keep-alive: false, nproc-per-node: CPU, X_a: 1}",
    "{gang: Yes, unpack: false, unsafe-entries: Keep_Links, prepared: 'ON', log-ranks: All}",
    "{record: false, framework: Off, data: false, setup: no, log-prefix: 0}",
    "{roles: {Worker: {first_args: $HOME, ENDING: Awaited}}, env: {A: '${B:-c}'}}",
];

const BAD: &[&str] = &[
    "[a, b]",
    "version: 2",
    "join_timeout: soon",
    "stall-timeout: true",
    "hosts: [{address: a, SSH_PORT: x}]",
    "join-timeout: soon",
    "join-timeout: 10 parsecs",
    "grace: -1",
    "grace: off",
    "launcher: torchrun",
    "launcher: [mpi]",
    "framework: torch, caffe",
    "framework: [caffe]",
    "nproc-per-node: 0",
    "nproc-per-node: many",
    "base-port: 70000",
    "nnodes: 1.5",
    "trust-network: maybe",
    "max-unpacked-size: huge",
    "log-ranks: first",
    "command: {python: train.py}",
    "command: [python, [train.py]]",
    "env: {A: [b]}",
    "env: [A]",
    "env: {A=B: c}",
    "flags-from-env: {A: {flag: --a}}",
    "hosts: [{user: ada}]",
    "hosts: [{address: a, port: 22}]",
    "hosts: [{address: a, roles: [master-of-all]}]",
    "data: [{dest: a}]",
    "data: [{source: }]",
    "data: [{source: /a, sha256: abc}]",
    "output: [{dir: a}]",
    "checkpoint: [a]",
    "checkpoint: {url: /tmp/a}",
    "checkpoint: {dir: a, restore: some}",
    "keep-checkpoints: 0",
    "resume: best",
    "setup: [{run: make, cwd: a}]",
    "roles: [worker]",
    "roles: {trainer: {}}",
    "roles: {worker: python}",
    "roles: {worker: {arg: [a]}}",
];

/// The files that the validator refuses, and what it said.
fn refused(tools: &Path, files: &[PathBuf]) -> (BTreeSet<PathBuf>, String) {
    let mut validator = Command::new(tools.join("bin/check-jsonschema"));
    validator.args(["--output-format=json", "--schemafile"]).arg(repo(SCHEMA)).args(files);
    let done = run(&mut validator);
    let report: Value = serde_json::from_str(&done.stdout).expect(&done.stderr);
    assert!(report["parse_errors"].as_array().is_none_or(Vec::is_empty), "{report:#}");
    let errors = report["errors"].as_array().unwrap().iter();
    (errors.map(|error| error["filename"].as_str().unwrap().into()).collect(), done.stdout)
}

fn write_all(folder: &TempDir, texts: &[&str]) -> Vec<PathBuf> {
    let write = |(index, text)| {
        let path = folder.path().join(format!("{index}.yaml"));
        fs::write(&path, text).unwrap();
        path
    };
    texts.iter().enumerate().map(write).collect()
}

fn plan(file: &Path) -> Finished {
    run(trainit().args(["plan", "-f"]).arg(file).args(["--", "true"]))
}

#[test]
fn the_checked_in_schema_is_current() {
    let generated = read(share().path().join("trainit/job.schema.json"));
    assert!(read(repo(SCHEMA)) == generated, "the settings have changed: run `make schema`");
}

#[test]
fn it_is_a_valid_schema() {
    let tools = need("packaging");
    let mut validator = Command::new(tools.join("bin/check-jsonschema"));
    run(validator.arg("--check-metaschema").arg(repo(SCHEMA))).assert_success();
}

#[test]
fn every_example_job_file_is_valid() {
    let tools = need("packaging");
    let found = run(Command::new("find").arg(repo("examples")).args(["-name", "*.y*ml"]));
    // The other YAML files are for Kubernetes.
    let is_job = |file: &&str| !read(file).lines().any(|line| line.starts_with("apiVersion:"));
    let files: Vec<_> = found.stdout.lines().filter(is_job).map(PathBuf::from).collect();
    assert!(!files.is_empty());
    let (refused, report) = refused(&tools, &files);
    assert!(refused.is_empty(), "{report}");
}

#[test]
fn the_schema_and_trainit_accept_the_same_forms() {
    let (tools, folder) = (need("packaging"), TempDir::new().unwrap());
    let files = write_all(&folder, GOOD);
    let (refused, report) = refused(&tools, &files);
    assert!(refused.is_empty(), "{report}");
    for file in &files {
        plan(file).assert_success();
    }
}

#[test]
fn the_schema_and_trainit_refuse_the_same_mistakes() {
    let (tools, folder) = (need("packaging"), TempDir::new().unwrap());
    let files = write_all(&folder, BAD);
    let (refused, _) = refused(&tools, &files);
    for (file, text) in files.iter().zip(BAD) {
        assert!(refused.contains(file), "the schema accepts `{text}`");
        plan(file).assert_code(2);
    }
}
