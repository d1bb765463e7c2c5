//! The job file's `setup` steps under the ordinary entrypoint.

use std::fs;
use std::os::unix::fs::OpenOptionsExt;

use tempfile::TempDir;

use crate::support::{Finished, Process, Rig, Signal, run, trainit, wait_until};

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
    let rig = Rig::new("image-base");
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

fn one_step(script: &str) -> String {
    format!("setup:\n- |\n  {}\n", script.replace('\n', "\n  "))
}

#[test]
fn a_step_fails_at_its_first_failing_line() {
    for lines in [
        "false",
        "cd absent && make # builds",
        "true &&\n  false &&\n  true",
        "! true",
        "if true; then false && true; fi",
        "cat <<EOF >note && false && true\nit's\nEOF",
        "echo \"$(echo \")\")\" $((1 << 2)) >note\nfalse && true",
    ] {
        let failed = Folder::new().run(&one_step(&format!("{lines}\necho went on")));
        assert!(failed.code != 0 && failed.stdout.is_empty(), "{lines}: {failed}");
        failed.assert_lacks("yntax");
    }
}

#[test]
fn a_failure_that_the_script_expects_is_none() {
    for (lines, printed) in [
        ("false || true\nfalse && true || true\n[ -f absent ] && rm absent", ""),
        ("if false && true\nthen echo no\nfi\nwhile false && true; do :; done", ""),
        ("set +e\nfalse && true\necho $?", "1 "),
        ("f() {\n  false && true\n}\nf || echo caught", "caught "),
        ("cat <<-'END'\na && b\n\tEND\necho 'c && d\ne'", "a && b c && d e "),
        ("true && for x in 1 2\ndo echo $x; done\ntrue && {\necho 3\n}", "1 2 3 "),
        ("case a in\na) true && echo a ;;\nesac\ntrue && true &\nwait", "a "),
    ] {
        let job = one_step(&format!("{lines}\necho end"));
        assert_eq!(Folder::new().steps(&job), format!("{printed}end "), "{lines}");
    }
}

#[test]
fn a_step_reruns_when_a_file_that_it_names_changes() {
    for line in [
        "cp 'sub/my list' copy",
        "true --requirement=sub/my\\ list",
        "cd sub && cat <\"my list\" >/dev/null",
        "true sub/*list",
        "true \"$DIR/my list\"",
        "FILE='sub/my list'; true \"$FILE\"",
        "sh -c 'true sub/my*'",
        "true $(cat sub/my*)",
    ] {
        let (folder, step) = (Folder::new(), one_step(&format!("{line}\necho ran")));
        let after = |content| {
            folder.write("sub/my list", content);
            folder.steps(&format!("env: {{DIR: sub}}\n{step}"))
        };
        assert_eq!(["1", "1", "2", "2"].map(after), ["ran ", "", "ran ", ""], "{line}");
    }
    let (folder, job) = (Folder::new(), "setup: ['[ ! -f extra ] || cat extra']");
    assert_eq!(folder.steps(job), "");
    folder.write("extra", "new\n");
    assert_eq!(folder.steps(job), "new ");
}

#[test]
fn what_the_steps_write_reruns_nothing() {
    let folder = Folder::new();
    let job =
        "setup: ['rm -f made; echo 1', 'cp list copy; date >>log; echo 2', 'touch made; cat copy']";
    folder.write("list", "a\n");
    assert_eq!([folder.steps(job), folder.steps(job)], ["1 2 a ", ""]);
    folder.write("log", "edited");
    fs::remove_file(folder.0.path().join("copy")).unwrap();
    assert_eq!(folder.steps(job), "");
    folder.write("list", "b\n");
    assert_eq!([folder.steps(job), folder.steps(job)], ["2 b ", ""]);
}

impl Folder {
    /// Its name depends on the machine, so a job has to make it first.
    fn record(&self) -> std::path::PathBuf {
        self.steps("setup: ['true']");
        let entries = fs::read_dir(self.0.path().join(".trainit-setup")).unwrap().flatten();
        entries.map(|it| it.path()).find(|path| path.extension().unwrap() == "json").unwrap()
    }
}

#[test]
fn steps_that_version_0_1_ran_stay_up_to_date() {
    let folder = Folder::new();
    let job =
        "env: {ARCH: 80}\nsetup:\n- cat list\n- {run: echo built, env: {A: b}, inputs: [list]}";
    let record = r#"{"version": 1, "steps": {
        "338c1749ca702ea0e9193352": "4c45204574b91efdaf226c49",
        "e5fdf9ca52d24357b1102811": "6cd2131d95c4b9a2e53d141a"}}"#;
    fs::write(folder.record(), record).unwrap();
    folder.write("list", "one\n");
    assert_eq!(folder.steps(job), "");
    folder.write("list", "two\n");
    assert_eq!(folder.steps(job), "two built ");
}

#[test]
fn a_record_that_cannot_be_read_yet_delays_no_stop() {
    let folder = Folder::new();
    let record = folder.record();
    fs::remove_file(&record).unwrap();
    nix::unistd::mkfifo(&record, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let job = folder.start("setup: ['true']", &[]);
    // Opens only once trainit is reading, which then lasts as long as this stays open.
    let mut writer = None;
    wait_until("the record is being read", || {
        writer = fs::File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&record).ok();
        writer.is_some()
    });
    job.signal(Signal::SIGTERM);
    job.wait().assert_code(143).assert_lacks("trained");
    drop(writer);
}
