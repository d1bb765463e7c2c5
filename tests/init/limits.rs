//! The limits on memory and on open files.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::kill;

use crate::shell;
use crate::support::{Process, Signal, binary, path_with, run, trainit, write_program};

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// The folders that a rank named after the word `folders`.
fn folders(line: &str) -> Vec<&Path> {
    let folders: Vec<_> =
        line.split_once("folders ").unwrap().1.split(' ').map(Path::new).collect();
    assert!(folders.iter().all(|folder| folder.is_dir()), "{line}");
    folders
}

const SHOW_FOLDERS: &str =
    "echo folders $TRAINIT_NODE_DIR $(dirname $TRAINIT_HEARTBEAT_FILE); exec sleep 600";

#[test]
fn a_supervisor_killed_by_the_memory_limit_leaves_the_cause_and_no_folder() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name: &str| dir.path().join(name);
    write(&path("sys/fs/cgroup/memory.events"), "oom_kill 4\n");
    write(&path("sys/fs/cgroup/memory.max"), "1073741824\n");
    let options =
        ["--launcher=leader", "--termination-log=cause", "--run-dir=run", "--log-format=json"];
    for is_memory in [false, true] {
        let mut command = shell(&options, SHOW_FOLDERS);
        let job = Process::spawn(command.current_dir(&dir).env("TRAINIT_SYSROOT", dir.path()));
        let line: serde_json::Value = serde_json::from_str(&job.wait_for("folders ")).unwrap();
        let folders = folders(line["message"].as_str().unwrap());
        if is_memory {
            write(&path("sys/fs/cgroup/memory.events"), "oom_kill 5\n");
        }
        kill(job.descendants()[0], Signal::SIGKILL).unwrap();
        let ended = job.wait();
        let last = ended.assert_code(137).stderr.lines().last().unwrap();
        let last: serde_json::Value = serde_json::from_str(last).unwrap();
        for text in [last["message"].as_str().unwrap(), &fs::read_to_string(path("cause")).unwrap()]
        {
            assert!(
                text.starts_with("trainit's supervisor on") && text.contains("SIGKILL"),
                "{text}"
            );
            assert_eq!(text.contains("memory limit of 1.0 GiB"), is_memory, "{text}");
        }
        assert!(!folders[0].exists() && !folders[1].exists(), "{folders:?}");
    }
}

#[test]
fn a_killed_supervisor_is_sagemakers_failure_reason() {
    let dir = tempfile::tempdir().unwrap();
    write(
        &dir.path().join("input/config/resourceconfig.json"),
        r#"{"current_host": "a", "hosts": ["a"]}"#,
    );
    run(shell(&[], "kill -9 $PPID").env("SAGEMAKER_BASE_DIR", dir.path())).assert_code(137);
    let reason = fs::read_to_string(dir.path().join("output/failure")).unwrap();
    assert!(reason.contains("supervisor on a was killed by SIGKILL\nExitCode -9"), "{reason}");
}

#[test]
fn a_rehearsal_whose_own_supervisor_is_killed_leaves_no_nodes_keys() {
    let dir = tempfile::tempdir().unwrap();
    let mut command = trainit();
    command.args(["local", "-n2", "--launcher=leader", "sh", "-c", SHOW_FOLDERS]);
    let job = Process::spawn(command.env("TMPDIR", dir.path()));
    assert!(folders(&job.wait_for("folders "))[0].join("login_key").exists());
    kill(job.descendants()[0], Signal::SIGKILL).unwrap();
    job.wait().assert_code(137).assert_stderr_has("supervisor of the nodes was killed");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn ranks_start_beyond_the_soft_limit_on_open_files_and_keep_it_as_helpers_do() {
    let dir = tempfile::tempdir().unwrap();
    write_program(&dir.path().join("bin/nvidia-smi"), "#!/bin/sh\nulimit -Sn >>helper", 0o755);
    let rank = "ulimit -Sn; [ $RANK = 0 ] || exit 0; until [ -s helper ]; do sleep 0.05; done";
    let mut command = Command::new("/bin/sh");
    command.env_clear().env("PATH", path_with(dir.path())).current_dir(&dir);
    command.args(["-c", r#"ulimit -Sn 100; exec "$@""#, "sh"]).arg(binary());
    command.args(["--nproc-per-node=64", "--log-dir=logs", "--record=record", "--log-prefix=off"]);
    assert_eq!(run(command.args(["sh", "-c", rank])).assert_success().stdout, "100\n".repeat(64));
    let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
    assert_eq!(read("logs/rank-63.stdout.log"), "100\n");
    assert!(read("helper").starts_with("100\n"));
}
