//! Secrets reach no helper program, and nothing that trainit prints or stores.

use std::fs;
use std::process::Command;

use crate::support::{
    Process, free_port, need, path_with, run, trainit, wait_until, write_program,
};
use crate::{IDLE, Job};

const TOKEN: &str = "hush-0123456789";

/// Puts a program first on `PATH` that notes its variables in `NAME.env` and then runs `then`.
fn spy(job: &Job, name: &str, then: &str) {
    let note = job.dir.path().join(format!("{name}.env"));
    let script = format!("#!/bin/sh\nenv >>'{}'\n{then}\n", note.display());
    write_program(&job.dir.path().join("bin").join(name), script, 0o755);
}

fn start(job: &Job, rank: usize) -> Process {
    let path = path_with(job.dir.path());
    job.start_with(rank, |node| node.env("TRAINIT_TOKEN", TOKEN).env("PATH", path))
}

#[track_caller]
fn assert_ran_without_the_token(job: &Job, name: &str) {
    let seen =
        || fs::read_to_string(job.dir.path().join(format!("{name}.env"))).unwrap_or_default();
    wait_until(&format!("{name} has run"), || seen().contains("PATH="));
    assert!(!seen().contains(TOKEN), "{name} got the token");
}

#[test]
fn the_program_that_shows_stacks_gets_no_token() {
    let job = Job::new(1, "--stall-timeout 2s", "exec python3 -c 'import time; time.sleep(600)'");
    spy(&job, "py-spy", "");
    start(&job, 0).wait().assert_stderr_has("stalled");
    assert_ran_without_the_token(&job, "py-spy");
}

#[test]
fn mpirun_and_ssh_get_no_token_while_the_nodes_still_prove_it() {
    let mpi = need("openmpi");
    let _ = need("openssh");
    let job = Job::new(2, "--launcher mpi --remote-shell sshd", IDLE);
    spy(&job, "mpirun", &format!("exec '{}/bin/mpirun' \"$@\"", mpi.display()));
    spy(&job, "sshd", "exec /usr/sbin/sshd \"$@\"");
    spy(&job, "ssh", "exec /usr/bin/ssh \"$@\"");
    let leader = start(&job, 0);
    job.start(1).wait().assert_code(2).assert_stderr_has("token");
    let _worker = start(&job, 1);
    leader.wait_for("up 0");
    for name in ["mpirun", "sshd", "ssh"] {
        assert_ran_without_the_token(&job, name);
    }
}

#[test]
fn the_programs_that_fetch_data_get_no_token() {
    for (name, source) in [("git", "git+/absent/repository"), ("hadoop", "afs://127.0.0.1/x")] {
        let job = Job::new(1, &format!("--data in={source} --retry-timeout 1s"), "true");
        spy(&job, name, "exit 1");
        start(&job, 0).wait();
        assert_ran_without_the_token(&job, name);
    }
}

#[test]
fn plans_logs_records_and_reports_hide_every_kind_of_secret() {
    let dir = tempfile::tempdir().unwrap();
    let with = |args: &[&str]| {
        let mut command = trainit();
        run(command.current_dir(&dir).args(args))
    };
    let job = [
        "--env=DB_PASS=hush",
        "--env=GITHUB_PAT=hush",
        "--env=HEADER=Bearer hush",
        "--env=DB=pg://me:12/hush hush@db/x",
        "--env=NUM_PASSES=seven",
        "--labels=index=https://me:12/hush@h/x",
        "--record=run",
        "--results=results.csv",
        "--",
        "true",
        "--header=Authorization: Bearer hush",
        "--db-pass",
        "hush",
        "https://me:a@b/hush@h/x",
    ];
    for form in [&["plan"][..], &["plan", "--json"]] {
        with(&[form, &job].concat())
            .assert_success()
            .assert_stdout_has("seven")
            .assert_lacks("hush");
    }
    with(&job).assert_success().assert_lacks("hush");
    with(&["report", "run"]).assert_success().assert_lacks("hush");
    let holders =
        |text| run(Command::new("grep").args(["-rl", text, "."]).current_dir(&dir)).stdout;
    assert_eq!(holders("hush"), "");
    assert!(holders("@h/x").contains("results.csv") && holders("db-pass").contains(".html"));
}

#[test]
fn errors_hide_a_password_whatever_it_holds() {
    let (dir, port) = (tempfile::tempdir().unwrap(), free_port());
    let proxy = format!("http://127.0.0.1:{port}");
    for password in
        ["12/hush", "12?hush", "12#hush", "/hush", "a@b/hush", "a hush", "\"hush", "a=hush"]
    {
        for scheme in ["http", "git+http", "s3"] {
            let source = format!("{scheme}://me:{password}@127.0.0.1:{port}/x.git");
            let mut job = trainit();
            // Whatever is taken for the host, the request goes no further than this closed port.
            job.current_dir(&dir).env("http_proxy", &proxy).env("AWS_ENDPOINT_URL", &proxy);
            let ended = run(job.args(["--retry-timeout=1ms", "--data", &source, "--", "true"]));
            ended.assert_stderr_has("error").assert_lacks("hush");
        }
    }
}

#[test]
fn a_secret_in_the_wrong_place_is_not_quoted_back() {
    let url = "http://me:12/hush@127.0.0.1/x";
    for args in [
        &["plan", "--grace", "DB_PASS=hush", "true"][..],
        &["plan", "--output", "out=http:/me:hush@127.0.0.1/x", "true"],
        &["plan", "-f", url],
        &["fetch", "a", "b", url],
        &["--", "DB_PASS=hush", "true"],
        &["--", "python train.py --password hush"],
    ] {
        run(trainit().args(args)).assert_stderr_has("***").assert_lacks("hush");
    }
}
