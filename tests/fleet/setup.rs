//! The job file's `setup` steps under the ordinary entrypoint.

use std::fs;

use tempfile::TempDir;

use crate::support::{Finished, Process, Rig, Signal, run, trainit};

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn start(&self, job: &str, subcommand: &[&str]) -> Process {
        self.write("job.yaml", job);
        let mut command = trainit();
        command.current_dir(&self.0).args(subcommand).args(["-f", "job.yaml", "echo", "trained"]);
        Process::spawn(&mut command)
    }

    fn run(&self, job: &str) -> Finished {
        self.start(job, &[]).wait()
    }

    /// What the steps of a job that succeeds have printed.
    #[track_caller]
    fn steps(&self, job: &str) -> String {
        self.run(job).assert_success().stdout.strip_suffix("trained\n").unwrap().replace('\n', " ")
    }
}

#[test]
fn a_step_reruns_when_its_text_env_data_or_inputs_change() {
    let folder = Folder::new();
    let job = |text: &str, flavour: &str| {
        format!(
            "data: [source]\nsetup:\n- echo {text}\n- run: 'echo $FLAVOUR; date +%N >built'\n  \
             dir: code\n  env: {{FLAVOUR: {flavour}}}\n  inputs: [.]"
        )
    };
    folder.write("source/file", "1");
    folder.write("code/main.c", "1");
    assert_eq!(folder.steps(&job("a", "x")), "a x ");
    assert_eq!(folder.steps(&job("a", "x")), "");
    assert_eq!(folder.steps(&job("b", "x")), "b ");
    assert_eq!(folder.steps(&job("a", "x")), "a ");
    assert_eq!(folder.steps(&job("a", "y")), "y ");

    folder.write("code/main.c", "1");
    assert_eq!(folder.steps(&job("a", "y")), "", "a new time is no change");
    folder.write("code/main.c", "2");
    assert_eq!(folder.steps(&job("a", "y")), "y ");
    folder.write("source/file", "22");
    assert_eq!(folder.steps(&job("a", "y")), "a y ");
}

#[test]
fn a_step_that_failed_or_was_stopped_is_not_taken_for_done() {
    let folder = Folder::new();
    let job = "setup: [echo first, TOKEN=hunter2 sh ./second]";
    folder.write("second", "echo broken >&2; exit 3");
    let failed = folder.run(job);
    failed.assert_code(3).assert_stderr_has("setup step 2 (sh)").assert_lacks("trained");
    failed.assert_lacks("hunter2");

    folder.write("second", "echo waiting; sleep 600");
    let stopped = folder.start(job, &[]);
    stopped.wait_for("waiting");
    stopped.signal(Signal::SIGTERM);
    stopped.wait().assert_code(143).assert_lacks("trained");

    folder.write("second", "echo second");
    assert_eq!(folder.steps(job), "second ");
    folder
        .run("setup: [{run: make, dir: absent}]")
        .assert_code(2)
        .assert_stderr_has("absent does not exist");
}

#[test]
fn steps_run_in_the_working_folder() {
    let folder = Folder::new();
    folder.write("work/sub/name", "inner\n");
    assert_eq!(folder.steps("workdir: work\nsetup: [{run: cat name, dir: sub}]"), "inner ");
}

#[test]
fn nodes_that_share_a_folder_take_turns() {
    let folder = Folder::new();
    let job = "setup: ['mkdir busy && sleep 0.2 && rmdir busy && echo built %{node_rank}']";
    let finished = folder.start(job, &["local", "-n", "2"]).wait();
    finished.assert_success().assert_stdout_has("built 0").assert_stdout_has("built 1");
    run(trainit().current_dir(&folder.0).args(["local", "-n", "2", "-f", "job.yaml", "true"]))
        .assert_success()
        .assert_lacks("built");
}

#[test]
fn a_new_container_on_an_old_volume_installs_again_and_a_restarted_one_does_not() {
    let Some(rig) = Rig::new("image-base") else { return };
    rig.write("job.yaml", "workdir: /shared\nsetup: ['echo installing; echo tool >/opt/tool']");
    let start = || rig.node("pod").args(["-f", "/shared/job.yaml", "cat", "/opt/tool"]).start();
    let mut first = start();
    assert_eq!(first.wait().assert_success().stdout, "installing\ntool\n");
    first.restart();
    assert_eq!(first.wait().assert_success().stdout, "tool\n");
    drop(first);
    assert_eq!(start().wait().assert_success().stdout, "installing\ntool\n");
}

#[test]
fn a_step_reruns_when_the_jobs_env_changes_and_its_name_holds_no_secret() {
    let folder = Folder::new();
    let job =
        |arch: u8| format!("env: {{ARCH: {arch}}}\nsetup: [\"AUTH='Bearer hush' echo $ARCH\"]");
    folder.run(&job(1)).assert_stderr_has("setup step 1 (echo)").assert_lacks("hush");
    assert_eq!([1, 2].map(|arch| folder.steps(&job(arch))), ["", "2 "]);
}
