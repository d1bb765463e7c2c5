use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{free_port, need, path_with, run, trainit};

/// The exit code, and each finding as `verdict check: detail`. Every complaint must have a remedy.
fn examine(adjust: impl FnOnce(&mut Command) -> &mut Command) -> (i32, String) {
    let ended = run(adjust(trainit().args(["doctor", "--json"])));
    let found: Value = serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended}"));
    let line = |finding: &Value| {
        let text = |key: &str| finding[key].as_str().unwrap_or_default().to_owned();
        assert_eq!(text("verdict") == "ok", text("remedy").is_empty(), "{finding}");
        format!("{} {}: {}\n", text("verdict"), text("check"), text("detail"))
    };
    (ended.code, found["findings"].as_array().unwrap().iter().map(line).collect())
}

#[track_caller]
fn expect((code, findings): (i32, String), expected_code: i32, expected: &[&str]) {
    assert_eq!(code, expected_code, "{findings}");
    expected.iter().for_each(|text| assert!(findings.contains(text), "no {text:?} in\n{findings}"));
}

#[test]
fn a_sound_mpi_job_passes_and_nothing_is_staged() {
    let (mpi, _) = (need("openmpi"), need("openssh"));
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("source"), "12345").unwrap();
    let options = format!(
        "--launcher mpi --hosts 127.0.0.1,127.0.0.2 --node-rank 0 --gang-port {} --data source -- python3",
        free_port()
    );
    let found = examine(|doctor| {
        doctor.current_dir(&dir).env("PATH", path_with(&mpi)).args(options.split(' '))
    });
    let expected = [
        "ok mpi: mpirun is Open MPI 4",
        "ok sshd: it starts",
        "ok peer names",
        "ok control port",
        "(files: 1, 5 B)",
    ];
    expect(found, 0, &expected);
    assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn all_that_would_fail_is_listed_at_once() {
    let options = "--launcher mpi --remote-shell sshd --log-dir /proc/logs -- learn";
    let found = examine(|doctor| doctor.env("PATH", "/no/such/folder").args(options.split(' ')));
    expect(
        found,
        1,
        &[
            "problem command: cannot run `learn`",
            "problem mpi",
            "problem sshd",
            "problem log folder",
        ],
    );
}

#[test]
fn a_source_that_cannot_be_read_is_named_without_its_secret() {
    let url = format!("http://127.0.0.1:{}/set.tar?X-Amz-Signature=hush", free_port());
    let found =
        examine(|doctor| doctor.args(["--data", &url, "--data", "code=git+/no/such/repository"]));
    assert!(!found.1.contains("hush"), "{}", found.1);
    expect(found, 1, &["problem data: http://127.0.0.1", "problem data: git+/no/such/repository"]);
}

#[test]
fn the_machine_is_checked_even_when_the_settings_are_wrong() {
    let found = examine(|doctor| doctor.env("SM_HOSTS", r#"["algo-1"]"#));
    expect(found, 1, &["problem settings", "SM_CURRENT_HOST", "cpu, memory", "/dev/shm"]);
}

#[test]
fn a_driver_with_no_gpu_and_a_missing_shm_are_warnings() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(root.path().join(Path::new("proc/driver/nvidia"))).unwrap();
    let found = examine(|doctor| doctor.env("TRAINIT_SYSROOT", root.path()));
    expect(found, 0, &["warning gpus: the host has an NVIDIA driver", "warning /dev/shm"]);
    run(trainit().arg("doctor").env("TRAINIT_SYSROOT", root.path()))
        .assert_stdout_has("remedy: use `docker run --gpus all`");
}

#[test]
fn every_role_needs_a_command_that_can_start_and_the_record_a_folder() {
    let dir = tempfile::tempdir().unwrap();
    let script = "printf '#!/usr/bin/env python9\\n' >train; chmod +x train; mkdir folder";
    run(Command::new("sh").current_dir(&dir).args(["-c", script])).assert_success();
    let job = "hosts: [{address: 127.0.0.1, roles: [ps, worker]}]\nrecord: /proc/record\n\
               roles: {worker: {command: ./train}, ps: {command: ./folder}}";
    std::fs::write(dir.path().join("job.yaml"), job).unwrap();
    let found = examine(|doctor| doctor.current_dir(&dir).args(["-f", "job.yaml"]));
    expect(
        found,
        1,
        &[
            "`./train`: its interpreter is missing",
            "problem command: cannot run `./folder`",
            "problem record folder",
        ],
    );
}
