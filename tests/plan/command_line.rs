//! Subcommands, and what a plan may show.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::machine::Machine;
use crate::support::{Process, run, trainit};

#[test]
fn a_first_word_that_is_no_subcommand_is_the_command() {
    for args in [
        &["echo"][..],
        &["--", "echo"],
        &["run", "echo"],
        &["--grace", "1s", "echo"],
        &["run", "--", "echo"],
    ] {
        let finished = run(trainit().args(args).args(["plan", "--help", "--", "-f"]));
        assert_eq!(finished.assert_success().stdout, "plan --help -- -f\n", "{args:?}");
    }
    run(trainit().args(["--", "plan"])).assert_code(127);
    run(&mut trainit()).assert_code(2).assert_stderr_has("no command");
    run(trainit().args(["--join-timout", "1s", "true"]))
        .assert_code(2)
        .assert_stderr_has("--join-timeout");
}

#[test]
fn arguments_and_variables_need_not_be_text() {
    let mut command = trainit();
    command.env("RAW", OsStr::from_bytes(b"\xfe")).args([
        "--flags-from-env=RAW=-r",
        "--",
        "sh",
        "-c",
    ]);
    command.args([r#"printf %s "$@" | od -An -tx1"#, "sh"]).arg(OsStr::from_bytes(b"\xff%{rank}"));
    assert_eq!(run(&mut command).assert_success().stdout.trim(), "ff 30 2d 72 fe");
}

#[test]
fn the_train_that_sagemaker_appends_is_dropped_only_there() {
    let on_sagemaker = Machine::new("a").vars(r#"SM_HOSTS=["a"] SM_CURRENT_HOST=a"#);
    assert_eq!(on_sagemaker.plan("-- x train train").argv(0), ["x", "train"]);
    assert_eq!(Machine::new("a").plan("-- x train").argv(0), ["x", "train"]);
}

#[test]
fn a_plan_says_where_values_came_from() {
    let machine =
        Machine::new("n2").vars("SLURM_JOB_ID=7 SLURM_STEP_NODELIST=n[1-2] SLURM_NODEID=1");
    let args =
        "plan --framework jax --nproc-per-node 2 --data s3://b/k -- python 'my train.py' %{rank}";
    insta::assert_snapshot!(run(&mut machine.command(args)).assert_success().stdout, @r"
    platform        slurm
    job_id          7.0
    role            worker
    node_rank       1                         # SLURM_NODEID
    num_nodes       2                         # SLURM_STEP_NODELIST
    leader          n1                        # SLURM_STEP_NODELIST
    launcher        process                   # the default
    nproc_per_node  2                         # --nproc-per-node
    frameworks      jax
    base_port       10225                     # SLURM_JOB_ID
    gang_port       10224                     # SLURM_JOB_ID
    data            s3://b/k -> data

    process 2: python 'my train.py' 2
      OMP_NUM_THREADS=8                       # a fair share of the CPUs
      JAX_COORDINATOR_ADDRESS=n1:10225        # jax
      JAX_NUM_PROCESSES=4                     # jax
      JAX_PROCESS_ID=2                        # jax

    process 3: python 'my train.py' 3
      as process 2, but for:
      JAX_PROCESS_ID=3                        # jax
    ");
}

#[test]
fn a_plan_hides_secrets_and_writes_nothing() {
    let job = "env: {HF_TOKEN: SECRET, COPY: t0kenSECRET}\nsetup: ['pip install -i https://u:SECRET@h/simple x']";
    let machine = Machine::new("a").job(job).var("TRAINIT_TOKEN", "t0kenSECRET");
    let files = || std::fs::read_dir(machine.root()).unwrap().count();
    let before = files();
    let args = "--hosts a,b --log-dir logs --run-dir run --data 'https://h/a?sig=SECRET' --output 'o=az://c/p?sig=SECRET' \
                --mpi-options '-x API_KEY=SECRET' -- x --password SECRET --tokenizer shown";
    for form in ["plan", "plan --json"] {
        let finished = run(&mut machine.command(&format!("{form} {args}")));
        finished.assert_success().assert_lacks("SECRET").assert_stdout_has("shown");
    }
    assert_eq!(files(), before);
}

#[test]
fn a_rehearsal_reports_a_mistake_once() {
    let finished = run(trainit().args(["local", "-n", "3", "--grace", "soon", "--", "true"]));
    assert_eq!(finished.assert_code(2).stderr.matches("soon").count(), 1);
    run(trainit().args(["local", "-n", "2", "--hosts", "a,b", "true"]))
        .assert_code(2)
        .assert_stderr_has("--hosts");
}

#[test]
fn install_leaves_a_working_copy_even_over_a_running_one() {
    let volume = tempfile::tempdir().unwrap();
    let dir = volume.path().join("new/bin");
    run(trainit().arg("install").arg(&dir)).assert_success();
    let installed = dir.join("trainit");
    assert_eq!(installed.metadata().unwrap().permissions().mode() & 0o777, 0o755);
    let running = Process::spawn(Command::new(&installed).env_clear().args([
        "/bin/sh",
        "-c",
        "echo up; exec sleep 600",
    ]));
    running.wait_for("up");
    run(trainit().arg("install").arg(&dir)).assert_success();
    assert_eq!(std::fs::read_dir(&dir).unwrap().count(), 1);
    run(trainit().arg("install").arg(&installed))
        .assert_code(2)
        .assert_stderr_has("cannot install");
}

#[test]
fn a_launcher_is_recognised_behind_options_and_wrappers() {
    for (command, launcher) in [
        ("python -X utf8 -W ignore -m torch.distributed.run t.py", "node"),
        ("env A=1 torchrun t.py", "node"),
        ("uv run --frozen accelerate launch t.py", "node"),
        ("python t.py -m torch.distributed.run", "process"),
        ("env", "process"),
    ] {
        assert_eq!(
            Machine::new("a").plan(&format!("--hosts a,b -- {command}"))["launcher"],
            launcher,
            "{command}"
        );
    }
}

#[test]
fn gpus_are_counted_before_a_placeholder_deals_them_out() {
    let args = "--nproc-per-node gpu --env CUDA_VISIBLE_DEVICES=%{local_rank} -- x";
    let envs = Machine::new("a").gpus(2).plan(args).envs();
    assert_eq!(envs.iter().map(|env| &env["CUDA_VISIBLE_DEVICES"]).collect::<Vec<_>>(), ["0", "1"]);
}

#[test]
fn a_rehearsal_keeps_the_files_roles_and_placeholders_and_stays_on_this_machine() {
    let dir = tempfile::tempdir().unwrap();
    let job = "leader: 127.0.0.9\nbase-port: 1234\n\
        hosts: [{address: 127.0.0.9, roles: [ps, worker], vars: {who: first}}, {address: 127.0.0.8, vars: {who: second}}]\n\
        command: [sh, -c, 'echo %{who} %{role} %{endpoints.ps} $MASTER_ADDR']";
    std::fs::write(dir.path().join("job.yaml"), job).unwrap();
    let rehearse = |nodes| {
        run(trainit()
            .current_dir(&dir)
            .env("MASTER_ADDR", "127.0.0.7")
            .args(["local", "-n", nodes, "-f", "job.yaml"]))
    };
    let ended = rehearse("2");
    for who in ["first", "second"] {
        ended
            .assert_success()
            .assert_stdout_has(&format!("] {who} worker 127.0.0.1:1234 127.0.0.1\n"));
    }
    rehearse("3").assert_code(2).assert_stderr_has("pass -n 2");
}
