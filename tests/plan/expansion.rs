//! `$NAME` in the job file.

use serde_json::json;

use crate::machine::Machine;
use crate::support::run;

fn node() -> Machine {
    Machine::new("a").vars("ROOT=/mnt web=unused EMPTY=").var("TWO", "a b")
}

#[test]
fn each_form_has_its_value() {
    let machine = || node().var("ODD", "$ROOT %{rank} %%{ ${").var("PERCENT", "%");
    for (text, value) in [
        ("$ROOT/x ${ROOT}y ${web}", "/mnt/x /mnty unused"),
        ("az://$web/$Root/$ROOT_x $1 $ $(date) ${model.lr} ${now:%H}", "="),
        ("$$ROOT $$$ROOT $${ROOT}", "$ROOT $/mnt ${ROOT}"),
        ("${NONE:-a b} ${EMPTY:-c} ${ROOT:-d} [${NONE:-}$EMPTY]", "a b c /mnt []"),
        ("${NONE:-${NIL:-$ROOT/%{node_rank}}}!", "/mnt/0!"),
        ("$ODD ${PERCENT}{rank}", "$ROOT %{rank} %%{ ${ %{rank}"),
    ] {
        let value = if value == "=" { text } else { value };
        for job in [format!("env: {{A: '{text}'}}"), format!("env: ['A={text}']")] {
            assert_eq!(machine().job(job).plan("-- x").var("A"), value, "{text}");
        }
    }
}

#[test]
fn a_command_string_expands_outside_its_quotes() {
    let job = r#"
command: t.py $TWO --to=$ROOT/"x y" ${NONE:-"c d"} ${NONE:-} $EMPTY '' \$ROOT $$ROOT '$ROOT' "$ROOT $$" # $NONE
roles: {worker: {args: -a $ROOT, first-args: [$ROOT, $$]}}"#;
    let expected =
        "t.py|a b|--to=/mnt/x y|c d||$ROOT|$ROOT|$ROOT|$ROOT $$|-a|/mnt|$ROOT|$$".split('|');
    assert_eq!(node().job(job).plan("").argv(0), Vec::from_iter(expected));
    let of_role = node().job("command: x\nroles: {worker: {command: y $ROOT}}");
    assert_eq!(of_role.plan("").argv(0), ["y", "/mnt"]);

    let script = node().job("command: sh -c 'X=1; echo $X ${ROOT#/}'");
    assert_eq!(run(&mut script.command("")).assert_success().stdout, "1 mnt\n");
}

#[test]
fn lists_flags_and_trainit_variables_stay_as_they_are() {
    let machine = node().job("command: [x, $ROOT, $$]").var("TRAINIT_ENV", "A=$ROOT");
    let plan = machine.plan("--env 'B=${NONE}$$' --data './$ROOT=./$NONE'");
    assert_eq!(plan.argv(0), ["x", "$ROOT", "$$"]);
    assert_eq!(plan["processes"][0]["env"], json!({"A": "$ROOT", "B": "${NONE}$$"}));
    assert_eq!(plan["data"][0]["source"], "./$NONE");
    assert_eq!(machine.plan("-- y '$ROOT'").argv(0), ["y", "$ROOT"]);
}

#[test]
fn an_unset_name_is_an_error_and_so_is_another_notation() {
    for (job, why) in [
        ("env: {A: $NONE}", "A: the variable NONE is not set"),
        ("env: {A: $B, B: $A}", "is not set"),
        ("env: {DATA_PATH: 's3://b/$NONE'}", "NONE is not set"),
        ("env: {MODEL_PATH: $NONE/llama}", "NONE is not set"),
        ("env: {DB_PASS: a$HUSH}", "write $$ for a dollar in a password"),
        ("env: {DB: 'pg://me:p$HUSH@db/x'}", "write $$ for a dollar in a password"),
        ("record: $ROOT/run", "expands no variable"),
        ("command: x ${none}", "the command: the variable none is not set"),
        ("command: x $TRAINIT_TOKEN", "for trainit alone"),
        ("data: [$NONE/x]", "`data` at job.yaml:1: the variable NONE"),
        ("output: [out=$EMPTY]", "`${EMPTY}` comes to nothing"),
        ("output: [out=s/$RANK]\nnproc-per-node: 2", "%{node_rank}"),
        ("setup: [{run: make, env: {A: $NONE}}]", "NONE is not set"),
        ("env: {A: '${ROOT%/*}'}", "job.yaml:1: `A`: `${ROOT%` is neither"),
        ("env: {A: '${ROOT:-x'}", "is not closed"),
    ] {
        node()
            .var("TRAINIT_TOKEN", "hush-hush")
            .job(job)
            .refuses("", &[why])
            .assert_lacks("hush")
            .assert_lacks("HUSH");
    }
    let doubling = (1..30).map(|n| format!("  V{n}: $V{0}$V{0}\n", n - 1));
    node().job(format!("env:\n  V0: x\n{}", String::from_iter(doubling))).refuses("", &["KiB"]);
}

#[test]
fn a_search_path_loses_what_is_unset_and_keeps_no_gap() {
    for (text, value) in [
        ("/x:$MY_PATH", "/x"),
        ("$MY_PATH:/x:${EMPTY}:$ROOT", "/x:/mnt"),
        ("/x:$CUDA_HOME/lib:/y", "/x:/y"),
        ("${NONE:-/d}:${MY_PATH:-}", "/d"),
        ("/x::", "/x::"),
    ] {
        let plan = node().job(format!("env: {{MY_PATH: '{text}'}}")).plan("-- x");
        assert_eq!(plan.var("MY_PATH"), value, "{text}");
    }
}

#[test]
fn entries_see_each_other_and_extend_what_lies_beneath() {
    let job = "env: {TRAIN: $DIR/train, DIR: $ROOT/d, LIB_PATH: '/job:$LIB_PATH'}\n\
               roles: {worker: {env: {LIB_PATH: '/role:$LIB_PATH'}}}\n\
               flags-from-env: {TRAIN: --train=}\ncommand: x $LIB_PATH";
    let machine = node().var("LIB_PATH", "/image").job(job);
    let plan = machine.plan("--nproc-per-node 2");
    assert_eq!(plan.argv(1), ["x", "/role:/job:/image", "--train=/mnt/d/train"]);
    assert_eq!(plan.envs()[1]["LIB_PATH"], "/role:/job:/image");
    assert_eq!(machine.plan("--env 'DIR=$ROOT'").var("TRAIN"), "$ROOT/train");
}

#[test]
fn each_rank_has_its_own_values() {
    let job = "env: {CUDA_VISIBLE_DEVICES: '${LOCAL_RANK:-0}', OF: $WORLD_SIZE}\nnproc-per-node: gpu\n\
               command: x $RANK $MASTER_ADDR\noutput: [out=store/$GROUP_RANK-of-$WORLD_SIZE]";
    let plan = Machine::new("b").gpus(2).job(job).plan("--hosts a,b");
    assert_eq!([plan.argv(0), plan.argv(1)], [["x", "2", "a"], ["x", "3", "a"]]);
    assert_eq!([plan.var("CUDA_VISIBLE_DEVICES"), plan.var("OF")], ["0 1", "4 4"]);
    assert_eq!(plan["outputs"][0]["url"], "store/1-of-4");

    let machine = node().job("command: echo rank $RANK, attempt $TRAINIT_ATTEMPT, in $ROOT");
    let finished = run(&mut machine.command("local -n 2 --nproc-per-node 2"));
    for rank in 0..4 {
        finished.assert_success().assert_stdout_has(&format!("rank {rank}, attempt 0, in /mnt\n"));
    }
}

#[test]
fn the_leaders_command_can_name_the_hostfile() {
    let machine =
        node().job("launcher: leader\nremote-shell: builtin\ncommand: cat $TRAINIT_HOSTFILE");
    run(&mut machine.command("local -n 2")).assert_success().assert_stdout_has("slots=");
}

#[test]
fn values_count_when_the_job_is_decided() {
    let job = "env: {CUDA_VISIBLE_DEVICES: $GPUS, MASTER_PORT: '${PORT:-1234}'}\n\
               command: $PYTHON -m torch.distributed.run t.py";
    let plan = node().gpus(4).vars("GPUS=1,3 PYTHON=python3").job(job).plan("--hosts a,b");
    let decided = ["launcher", "nproc_per_node", "base_port"].map(|key| plan[key].to_string());
    assert_eq!(decided, ["\"node\"", "2", "1234"]);
}

#[test]
fn data_and_outputs_are_parted_before_they_are_expanded() {
    let job = "data: ['$SET', 'v=${NONE:-/a=b}', '$HERE/year=2024', {source: /s, dest: $TWO}]\n\
               output: ['$HERE/out=$URL', 'o=store/$$A']";
    let machine = node().vars("SET=/x=/y HERE=c URL=s3://b/$K").file("c/year=2024/f", "");
    let plan = machine.job(job).plan("");
    let pairs = |list: &str, first: &str, second: &str| {
        let pair =
            |it: &serde_json::Value| format!("{} {}", it[first], it[second]).replace('"', "");
        Vec::from_iter(plan[list].as_array().unwrap().iter().map(pair))
    };
    assert_eq!(
        pairs("data", "dest", "source"),
        ["data /x=/y", "v /a=b", "data c/year=2024", "a b /s"]
    );
    assert_eq!(pairs("outputs", "dir", "url"), ["c/out s3://b/$K", "o store/$A"]);
}

#[test]
fn an_expanded_secret_reaches_the_program_and_no_log() {
    let job = "env: {NOTE: is-$HF_TOKEN}\noutput: ['out=store/$HF_TOKEN']\nrecord: record\n\
               command: sh -c 'mkdir out; echo \"$0\" >out/seen' $HF_TOKEN";
    let machine = node().var("HF_TOKEN", "hush hush/1").job(job);
    for args in ["plan", "plan --json", "--log-level debug"] {
        run(&mut machine.command(args)).assert_success().assert_lacks("hush");
    }
    let seen = std::fs::read_to_string(machine.root().join("store/hush hush/1/seen"));
    assert_eq!(seen.unwrap(), "hush hush/1\n");
    let mut search = std::process::Command::new("grep");
    run(search.args(["-r", "hush"]).arg(machine.root().join("record"))).assert_code(1);

    for job in ["data: [absent/$HF_TOKEN]\ncommand: x", "command: ./$HF_TOKEN"] {
        let machine = node().var("HF_TOKEN", "hush hush/1").job(job);
        let failed = run(&mut machine.command("--termination-log cause"));
        failed.assert_stderr_has("***").assert_lacks("hush");
        assert!(!std::fs::read_to_string(machine.root().join("cause")).unwrap().contains("hush"));
    }
}

#[test]
fn the_command_can_name_its_heartbeat_file() {
    let job = "stall-timeout: 1h\n\
               command: sh -c 'test \"$0\" = \"$TRAINIT_HEARTBEAT_FILE\"' $TRAINIT_HEARTBEAT_FILE";
    run(&mut node().job(job).command("")).assert_success();
}
