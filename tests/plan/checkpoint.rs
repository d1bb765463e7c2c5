//! `checkpoint`, `keep-checkpoints`, `resume` and `TRAINIT_RESUME_FROM`.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::machine::Machine;
use crate::support::{Process, free_port, need, path_with, run, trainit};

fn node() -> Machine {
    Machine::new("a")
}

#[test]
fn a_flag_a_variable_and_the_job_file_say_the_same() {
    let flags = "--checkpoint out=/store --keep-checkpoints all --resume 7";
    let variables = "TRAINIT_CHECKPOINT=out=/store TRAINIT_KEEP_CHECKPOINTS=all TRAINIT_RESUME=7";
    let rest = "keep-checkpoints: all\nresume: 7";
    for (machine, flags) in [
        (node(), flags),
        (node().vars(variables), ""),
        (node().job(format!("checkpoint: out=/store\n{rest}")), ""),
        (node().var("TO", "/store").job(format!("checkpoint: {{dir: out, url: $TO}}\n{rest}")), ""),
    ] {
        let plan = machine.plan(&format!("{flags} --workdir /work -- x"));
        let expected = json!({
            "dir": "/work/out", "url": "/store", "keep": "all", "resume": "7", "marker": null,
            "logs": [], "restore": "all", "argv_with_a_save": ["x"],
        });
        assert_eq!((&plan["checkpoint"], &plan["warnings"]), (&expected, &json!([])));
    }
}

#[test]
fn the_scripts_own_flags_are_left_alone() {
    for start in ["-- x", "x"] {
        let plan = node().plan(&format!("{start} --checkpoint a --resume b"));
        assert!(plan["checkpoint"].is_null());
        assert_eq!(plan.argv(0), ["x", "--checkpoint", "a", "--resume", "b"]);
    }
}

#[test]
fn a_flag_moves_the_saves_and_keeps_what_the_file_says_of_them() {
    let job = "checkpoint: {dir: a, url: /store, marker: DONE, logs: [tb/], restore: own}\n\
               keep-checkpoints: 5";
    let machine = node().job(job);
    let expected = json!({
        "dir": "/b", "url": null, "keep": null, "resume": "latest", "marker": "DONE",
        "logs": ["tb"], "restore": "own", "argv_with_a_save": ["x"],
    });
    assert_eq!(machine.plan("--checkpoint /b -- x")["checkpoint"], expected);
    let off = machine.plan("--checkpoint off -- x");
    assert_eq!((&off["checkpoint"], &off["warnings"]), (&json!(null), &json!([])));
}

#[test]
fn an_equals_sign_is_split_only_where_that_is_clear() {
    for (text, dir, url) in [
        ("/w/lr=0.1=/store/lr=0.1", "/w/lr=0.1", Some("/store/lr=0.1")),
        ("/w/lr=0.1/.", "/w/lr=0.1", None),
        ("out=store", "/w/out", Some("store")),
        ("out-%{node_rank}/", "/w/out-0", None),
    ] {
        let saves = &node().plan(&format!("--workdir /w --checkpoint {text} -- x"))["checkpoint"];
        assert_eq!((&saves["dir"], &saves["url"]), (&json!(dir), &json!(url)), "{text}");
    }
}

#[test]
fn mistakes_are_refused_with_a_remedy() {
    for (args, words) in [
        ("--checkpoint runs/lr=0.1", &["may be `runs/lr`", "with /."][..]),
        ("--checkpoint out=", &["expected DIR or DIR=URL"]),
        ("--checkpoint =/store", &["expected DIR or DIR=URL"]),
        ("--checkpoint true", &["expected a path", "./true"]),
        ("--checkpoint /", &["no folder for saves alone"]),
        ("--checkpoint s3://box/run", &["is a URL", "out=s3://box/run"]),
        ("--checkpoint ~/out", &["no shell has expanded"]),
        ("--checkpoint runs/$NAME", &["no shell has expanded"]),
        ("--checkpoint out=~/store", &["no shell has expanded"]),
        ("--checkpoint out=/store/$NAME", &["no shell has expanded"]),
        ("--checkpoint out=s3:/box", &["write s3://box"]),
        ("--checkpoint out=http://127.0.0.1/run", &["--checkpoint", "http://127.0.0.1/run"]),
        ("--checkpoint out=./out", &["uploaded to itself"]),
        ("--checkpoint out=./x/../out/store", &["out/store lies inside", "apart"]),
        ("--checkpoint /store/out=file:///store", &["/store/out lies inside /store"]),
        ("--checkpoint out-%{rank}", &["use %{node_rank}"]),
        ("--checkpoint out-%{noderank}", &["did you mean %{node_rank}"]),
        ("--checkpoint out=/store/%{node_rank}", &["%{node_rank} gives each node another URL"]),
        ("--checkpoint out=/store --keep-checkpoints 0", &["a whole number from 1"]),
        ("--checkpoint out=/store --resume 0", &["`latest`, `none` or"]),
        ("--checkpoint out --resume 2", &["--resume is about", "DIR=URL"]),
        ("--checkpoint out --keep-checkpoints 2", &["--keep-checkpoints is about", "DIR=URL"]),
        ("--resume none", &["--resume needs --checkpoint", "after the script's name"]),
        ("--keep-checkpoints 2", &["--keep-checkpoints needs --checkpoint"]),
        ("--checkpoint out --hosts a,b --gang off", &["control channel", "--gang on"]),
        ("--checkpoint out --env TRAINIT_RESUME_FROM=/base", &["`env` replaces"]),
    ] {
        node().refuses(&format!("{args} -- x"), words);
    }
    let of_unknown_size = node().vars("KUBERNETES_SERVICE_HOST=127.0.0.1 JOB_COMPLETION_INDEX=0");
    of_unknown_size.refuses("--checkpoint out -- sshd", &["--gang on and --nnodes N"]);
    for (job, why) in [
        ("checkpoint: {dir: a, marker: b/DONE}", "with no folder"),
        ("checkpoint: {dir: a, marker: '[x'}", "unclosed character class"),
        ("checkpoint: {dir: a, logs: ['{x']}", "unclosed alternate group"),
        ("checkpoint: {dir: a, logs: [../x]}", "a path inside the folder"),
        ("checkpoint: {dir: a, restore: some}", "one of all, newest, own"),
        ("checkpoint: a=/store/$N\nenv: {N: '%{role_index}'}", "another URL"),
        ("checkpoint: a=/store/$NODE_RANK", "$NODE_RANK gives each node another URL"),
        ("checkpoint: a=${NONE:-}", "comes to nothing"),
    ] {
        node().job(job).refuses("-- x", &[why]);
    }
}

#[test]
fn settings_that_change_nothing_earn_a_warning() {
    let idle = node().var("TRAINIT_RESUME", "none").plan("-- x");
    assert!(idle.warns("TRAINIT_RESUME has no effect without `checkpoint`"));
    let config =
        r#"{"cluster": {"worker": ["b:1", "c:1"]}, "task": {"type": "evaluator", "index": 0}}"#;
    let beside = node().var("TF_CONFIG", config).plan("--checkpoint out=/store -- x");
    assert!(beside["checkpoint"].is_null() && beside.warns("no effect on this evaluator"));
}

#[test]
fn the_plan_shows_both_commands_and_no_secret() {
    let machine = node().job("checkpoint: {dir: /out, url: 'az://box/run?sig=hush', marker: DONE}");
    let args = "plan --flags-from-env TRAINIT_RESUME_FROM=--from -- x";
    let machine = machine.var("AZURE_STORAGE_ACCOUNT", "dummy");
    run(&mut machine.command(args))
        .assert_stdout_has("/out -> az://box/run?*** (keep 3, resume latest, restore all)")
        .assert_stdout_has("  marker        DONE\n  with a save   x --from '<save>'\n")
        .assert_stdout_has("process 0: x\n")
        .assert_lacks("hush");
}

#[test]
fn the_save_reaches_the_command_in_each_form_and_is_never_inherited() {
    for (job, with_a_save) in [
        ("flags-from-env: {TRAINIT_RESUME_FROM: --from}", "x --from <save>"),
        ("flags-from-env: {TRAINIT_RESUME_FROM: from=}", "x from=<save>"),
        ("flags-from-env: {TRAINIT_RESUME_FROM: {switch: --on}}", "x --on"),
        ("env: {R: '${TRAINIT_RESUME_FROM:-}'}\nflags-from-env: {R: -r}", "x -r <save>"),
        ("roles: {worker: {args: '${TRAINIT_RESUME_FROM:-}'}}", "x <save>"),
    ] {
        let machine = node().var("TRAINIT_RESUME_FROM", "/stale");
        let machine = machine.job(format!("command: x\n{job}"));
        let plan = machine.plan("--checkpoint out");
        assert_eq!((plan.argv(0), &plan["warnings"]), (vec!["x".into()], &json!([])), "{job}");
        let expected = Vec::from_iter(with_a_save.split(' '));
        assert_eq!(plan["checkpoint"]["argv_with_a_save"], json!(expected));
        assert_eq!(machine.plan("").argv(0).join(" "), with_a_save.replace("<save>", "/stale"));
    }
}

#[test]
fn a_bare_use_needs_a_generation_that_is_sure_to_come() {
    let machine = node().job("checkpoint: out=/store\ncommand: x $TRAINIT_RESUME_FROM");
    machine.refuses("", &["a first run has none", "${TRAINIT_RESUME_FROM:-}", "--flags-from-env"]);
    assert_eq!(machine.plan("--resume 2").argv(0), ["x", "<save>"]);
}

#[test]
fn nodes_that_disagree_on_checkpoints_do_not_join() {
    let (machine, port) = (node(), free_port());
    let start = |rest: &str| {
        let job = format!("--hosts 127.0.0.1,127.0.0.2 --gang-port {port} {rest} -- true");
        Process::spawn(trainit().current_dir(machine.root()).args(job.split(' ')))
    };
    let _leader = start("--node-rank 0");
    start("--node-rank 1 --checkpoint out")
        .wait()
        .assert_code(2)
        .assert_stderr_has("checkpoints with no URL");
}

/// Says what it was given. Rank 0 saves, and fails once the test has seen that the save is safe.
const SCRIPT: &str = r#"
echo "$1 in $TRAINIT_ATTEMPT: ${TRAINIT_RESUME_FROM-unset}|$FROM|$2"
if [ $TRAINIT_ATTEMPT = 1 ]; then exit; fi
if [ $1 = 0 ]; then mkdir -p out-0/step-1; echo weights >out-0/step-1/model.pt; fi
until [ -e fail ]; do sleep 0.05; done
exit 1"#;

/// Runs two attempts on two nodes, each with a folder of its own. Returns their output.
fn two_attempts(launcher: &str, command: &str, adjust: impl Fn(&mut Command)) -> String {
    let dir = tempfile::tempdir().unwrap();
    let job = format!(
        "checkpoint: out-%{{node_rank}}=./store\nmax-restarts: 1\ncommand: {command}\n\
         env: {{FROM: '${{TRAINIT_RESUME_FROM:-}}'}}\nflags-from-env: {{TRAINIT_RESUME_FROM: from=}}"
    );
    fs::write(dir.path().join("job.yaml"), job).unwrap();
    fs::write(dir.path().join("train.sh"), SCRIPT).unwrap();
    let mut local = trainit();
    local.current_dir(&dir).env("TRAINIT_RESUME_FROM", "/stale");
    adjust(local.args(["local", "-n", "2", "-f", "job.yaml"]).args(launcher.split(' ')));
    let job = Process::spawn(&mut local);
    job.wait_for_count(" in 0: unset||", 2);
    job.wait_for("is safe at");
    fs::write(dir.path().join("fail"), "").unwrap();
    let root = format!("{}/", dir.path().canonicalize().unwrap().display());
    job.wait().assert_success().assert_lacks("stale").stdout.replace(&root, "/")
}

#[track_caller]
fn assert_each_node_got_its_own(output: &str) {
    for node in 0..2 {
        let save = format!("/out-{node}/step-1");
        assert!(output.contains(&format!("{node} in 1: {save}|{save}|from={save}\n")), "{output}");
    }
}

#[test]
fn each_attempt_gets_its_own_save() {
    for launcher in ["--launcher process", "--launcher node"] {
        assert_each_node_got_its_own(&two_attempts(launcher, "sh train.sh %{node_rank}", |_| ()));
    }
}

#[test]
fn mpi_ranks_get_their_own_nodes_save() {
    for mpi in ["openmpi", "mpich"].map(need) {
        let launcher = "--launcher mpi --nproc-per-node 1 --remote-shell builtin";
        let with_mpi = |local: &mut Command| _ = local.env("PATH", path_with(&mpi));
        assert_each_node_got_its_own(&two_attempts(launcher, "sh train.sh %{rank}", with_mpi));
    }
}

#[test]
fn remote_logins_get_their_own_nodes_save() {
    need("openssh");
    let worker = r#"ssh $(sed -n "2s/ .*//p" $TRAINIT_HOSTFILE) "cd $PWD; sh train.sh 1""#;
    let command =
        json!(["sh", "-c", format!("{worker} & sh train.sh 0 ${{0#sh}} && wait")]).to_string();
    for shell in ["builtin", "sshd"] {
        let launcher = format!("--launcher leader --remote-shell {shell}");
        let output = two_attempts(&launcher, &command, |_| ());
        assert!(output.contains("0 in 1: /out-0/step-1|/out-0/step-1|from=/out-0/"), "{output}");
        assert!(output.contains("1 in 1: /out-1/step-1|/out-1/step-1|\n"), "{output}");
    }
}
