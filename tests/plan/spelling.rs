//! Names and values as people type them, and those that have no effect.

use serde_json::json;

use crate::machine::Machine;
use crate::support::run;

fn node() -> Machine {
    Machine::new("a")
}

#[test]
fn case_underscores_and_answers_work_in_all_three_places() {
    for (name, value, field, expected) in [
        ("Max_Restarts", "2", "/limits/max_restarts", json!("2")),
        ("max-restarts", "No", "/limits/max_restarts", json!("0")),
        ("JOIN_TIMEOUT", "10M", "/limits/join_timeout", json!("10m")),
        ("stall_timeout", "1H 30Min", "/limits/stall_timeout", json!("1h 30m")),
        ("keep-alive", "False", "/limits/keep_alive", json!(null)),
        ("nproc_per_node", "CPU", "/nproc_per_node", json!(16)),
        ("gang", "NO", "/gang_port", json!(null)),
        ("unpack", "no", "/data/0/unpack", json!("never")),
        ("unpack", "Yes", "/data/0/unpack", json!("always")),
        ("framework", "OFF", "/frameworks", json!([])),
        ("workdir", "false", "/workdir", json!(null)),
        ("token_file", "no", "/token", json!(false)),
        ("output", "false", "/outputs", json!([])),
    ] {
        let base = "--hosts a,b --data /x";
        for plan in [
            node().plan(&format!("{base} --{name} '{value}'")),
            node().plan(&format!("{base} '--{name}={value}'")),
            node().var(&format!("TRAINIT_{name}"), value).plan(base),
            node().job(format!("{name}: {value}")).plan(base),
        ] {
            assert_eq!(plan.0.pointer(field), Some(&expected), "{name}: {value}");
            assert!(!plan.warns("ignored"), "{name}");
        }
    }
    let job = "Hosts: [{Address: a, SSH_port: 22}]\nroles: {Worker: {first_args: [--a_B]}}\n\
               unsafe-entries: Keep_Links\nlog-ranks: ALL\nenv: {a_B: No}";
    let plan = node().job(job).plan("x --max_restarts");
    assert_eq!(plan.argv(0), ["x", "--max_restarts", "--a_B"]);
    assert_eq!(plan.var("a_B"), "No");
    assert_eq!(node().var("SLURM_JOB_ID", "1").plan("--platform Off")["platform"], json!(null));
}

#[test]
fn two_spellings_of_a_key_are_one_key() {
    node().job("max-restarts: 1\nmax_restarts: 2").refuses("", &["job.yaml:2", "given twice"]);
    node().job("roles: {ps: {}, PS: {}}").refuses("", &["given twice"]);
    let merged = node().job("X_base: &base {max_restarts: 1}\n<<: *base\nmax-restarts: 2");
    assert_eq!(merged.plan("")["limits"]["max_restarts"], "2");
}

#[test]
fn fetch_reads_its_choices_as_a_job_does() {
    let machine = node().file("set/f", "1").vars("TRAINIT_UNPACK=No TRAINIT_RETRIES=3");
    run(&mut machine.command("fetch --unsafe_entries KEEP_LINKS set copy"))
        .assert_success()
        .assert_stderr_has("TRAINIT_RETRIES is no setting");
    assert!(machine.root().join("copy/f").exists());
}

#[test]
fn no_file_is_called_false() {
    for key in ["record", "results", "log-dir", "run-dir", "termination-log"] {
        for word in ["false", "No", "OFF", "none"] {
            let machine = node().job(format!("{key}: weaker"));
            let ended = run(&mut machine.command(&format!("--{key} {word} -- sh -c 'exit 3'")));
            ended.assert_code(3);
            assert_eq!(machine.root().read_dir().unwrap().count(), 2, "{key}: {word}");
        }
        node().job(format!("{key}: true")).refuses("", &["expected a path", "./true"]);
    }
    for job in ["data: {source: /x, dest: false}", "output: {dir: out, url: False}"] {
        node().job(job).refuses("", &["expected a path"]);
    }
    let machine = node().job("record: ./false\nsetup: false\ndata: off");
    run(&mut machine.command("true")).assert_success();
    assert!(machine.root().join("false").is_dir());
}

#[test]
fn a_continued_line_adds_no_argument() {
    for command in [
        "|\n  t.py \\\n    --lr 1 \\\n    a\n",
        "|\r\n  t.py \\\r\n    --lr 1 \\\r\n    a\r\n",
        "|\n  t.py \\  \n    --lr 1 a \\\n",
        "|-\n  t.py\\\n    --lr 1 a \\",
        ">\n  t.py \\\n    --lr 1 \\\n  a\n",
        ">-\n  t.py \\\n  --lr 1 \\\n  a\n",
        "t.py\\\n  --lr 1 \\\n  a\ngrace: 1",
        r#""t.py \\\r\n  --lr 1 a""#,
    ] {
        let argv = node().job(format!("command: {command}")).plan("").argv(0);
        assert_eq!(argv, ["t.py", "--lr", "1", "a"], "{command:?}");
    }
    let quoted = node().job("command: |\n  sh -c 'a \\\n  b' \"\"\n").plan("");
    assert_eq!(quoted.argv(0), ["sh", "-c", "a \\\nb", ""]);
    let options = node().job("mpi-options: |\n  -x \\\n    A\n").plan("");
    assert_eq!(options["mpi_options"], json!(["-x", "A"]));
}

#[test]
fn what_has_no_effect_is_reported() {
    for (variable, warning) in [
        (
            "TRAINIT_NPROC",
            "TRAINIT_NPROC is no setting and is ignored; did you mean TRAINIT_NPROC_PER",
        ),
        ("TRAINIT_ZZZ", "TRAINIT_ZZZ is no setting"),
        ("TRAINIT_PORT", "TRAINIT_PORT is no setting"),
        ("TRAINIT_COMMAND", "give `command` in the job file"),
        ("trainit_grace", "another variable sets `grace`"),
    ] {
        let machine = node().var(variable, "80").var("TRAINIT_GRACE", "1s");
        run(&mut machine.command("true")).assert_success().assert_stderr_has(warning);
    }
    for (job, warning) in [
        ("env: {TRAINIT_GRACE: 5s}", "TRAINIT_GRACE in `env` reaches only the command"),
        ("mpi-options: -x A", "`mpi-options` at job.yaml:1 has no effect without"),
        ("labels: {a: b}", "without `results` or `record`"),
        ("hosts: [a]\nroles: {ps: {args: x}}", "no host has the role `ps`"),
    ] {
        assert!(node().job(job).plan("").warns(warning), "{job}");
    }
    let used = node().var("TRAINIT_MINE", "1").job("command: x $TRAINIT_MINE");
    assert_eq!(used.plan("")["warnings"], json!([]));
}

#[test]
fn what_kubernetes_sets_for_a_service_is_neither_a_setting_nor_reported() {
    let links = "_SERVICE_HOST=10.0.0.1 _SERVICE_PORT=80 _SERVICE_PORT_HTTP=80 _PORT=udp://10.0.0.1:80 \
                 _PORT_80_UDP=udp://10.0.0.1:80 _PORT_80_TCP_PROTO=tcp _PORT_80_TCP_PORT=80 \
                 _PORT_80_TCP_ADDR=10.0.0.1";
    let mut machine = node();
    for service in ["TRAINIT", "TRAINIT_GANG", "TRAINIT_BASE", "TRAINIT_WORKER_0"] {
        machine = machine.vars(&links.replace(" _", &format!(" {service}_")).replacen(
            '_',
            &format!("{service}_"),
            1,
        ));
    }
    assert_eq!(machine.plan("--hosts a,b"), node().plan("--hosts a,b"));
}
