//! The three places that settings come from, and the job file as people really write it.

use serde_json::json;

use crate::machine::Machine;

fn node() -> Machine {
    Machine::new("a")
}

#[test]
fn flag_over_variable_over_file_over_platform_over_default() {
    let port = |machine: &Machine, args| {
        let plan = machine.plan(args);
        format!("{} from {}", plan["base_port"], plan["origins"]["base_port"].as_str().unwrap())
    };
    let machine = node();
    assert_eq!(port(&machine, ""), "29500 from the default");
    let machine =
        machine.vars("KUBERNETES_SERVICE_HOST=k PET_NNODES=1 PET_NODE_RANK=0 PET_MASTER_PORT=1");
    assert_eq!(port(&machine, ""), "1 from PET_MASTER_PORT");
    let machine = machine.job("# ports\nbase-port: 2").var("TRAINIT_BASE_PORT", "");
    assert_eq!(port(&machine, ""), "2 from `base-port` at job.yaml:2");
    let machine = machine.var("TRAINIT_BASE_PORT", "3");
    assert_eq!(port(&machine, ""), "3 from TRAINIT_BASE_PORT");
    assert_eq!(port(&machine, "--base-port 9 --base-port 4"), "4 from --base-port");
}

#[test]
fn variables_add_up_across_layers_and_lists_replace() {
    let machine = node()
        .job("env: {A: file, B: file}\ndata: [/file]\ncommand: from file")
        .var("TRAINIT_ENV", "C=x=y");
    let plan = machine.plan("--env B=flag --data 'https://h/a=b' --data d=/two -- mine");
    assert_eq!(plan["processes"][0]["env"], json!({"A": "file", "B": "flag", "C": "x=y"}));
    assert_eq!(plan.argv(0), ["mine"]);
    let data = plan["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|item| format!("{} {}", item["dest"], item["source"]));
    assert_eq!(Vec::from_iter(data), [r#""data" "https://h/a=b""#, r#""d" "/two""#]);
}

#[test]
fn every_mistake_is_reported_at_once() {
    let job = "join_timout: 5m\nlauncher: mpirun\nhosts:\n  - {adress: a}\ndata:\n  - {source: x, sha256: abc}\nroles: {server: {}}\n";
    let finished = node()
        .job(job)
        .var("TRAINIT_GRACE", "soon")
        .refuses("--nproc-per-node 0 --gang-port 0", &[]);
    insta::assert_snapshot!(finished.stderr, @r"
    trainit: error: 9 problems:
      - job.yaml:2: `launcher`: expected one of process, node, mpi, leader, found `mpirun`
      - --nproc-per-node: expected auto, gpu, cpu or a number from 1 to 4096, found `0`
      - job.yaml:4: `address` is missing
      - job.yaml:4: unknown key `adress`
        hint: the nearest known key is `address`
      - --gang-port: expected a port from 1 to 65535, found `0`
      - job.yaml:6: `sha256`: expected 64 hexadecimal digits, found `abc`
      - TRAINIT_GRACE: expected a duration such as 90s or 10m, of at most ten years, found `soon`
      - job.yaml:7: `roles`: expected one of chief, worker, ps, controller, evaluator, found `server`
      - job.yaml:1: unknown key `join_timout`
        hint: the nearest known key is `join-timeout`
    ");
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let clean = "hosts: [a, b, c]\nenv:\n  A: 1\ncommand: [x, y]\n";
    let summary = |machine: Machine| {
        let plan = machine.plan("");
        (plan.place(), plan["processes"].clone())
    };
    let expected = summary(node().job(clean));
    let utf16: Vec<u8> =
        [0xfeff].into_iter().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    assert_eq!(summary(node().job(utf16)), expected);
    for text in [
        &format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")),
        "---\nversion: 1\nhosts: [a,b , c,]\nenv: [A=1]\ncommand: x y\ndata:\n...\n",
        "hosts: a, b, c,\nenv: {A: '1',}\ncommand: [x, y,]",
        "hosts: |\n  a  # first\n\n  b,\n  c\nenv: {A: 1}\ncommand: >\n  x\n  y\n",
        "x-all: &all {A: 1}\nhosts:\n- a,\n-\n- {address: b}\n- ' c '\nenv: {<<: *all}\ncommand: [x, y]\n---\n",
    ] {
        assert_eq!(summary(node().job(text)), expected, "{text}");
    }
    let listed =
        node().job("env: {A: 1}\ncommand: x y").var("TRAINIT_HOSTS", "\u{feff}a, b,\r\n\r\nc,\r\n");
    assert_eq!(summary(listed), expected);
}

#[test]
fn values_arrive_as_typed() {
    let plan = node()
        .job("command: [x, 3.10, 007, 1e3, no, null, ~, '', 0x1F]\nenv: {A: off, B: 1.50, C: }")
        .plan("");
    assert_eq!(plan.argv(0), ["x", "3.10", "007", "1e3", "no", "null", "~", "", "0x1F"]);
    assert_eq!(plan["processes"][0]["env"], json!({"A": "off", "B": "1.50", "C": ""}));
    let plan = node()
        .job("gang: off\nlog-ranks: [0, 2-3]\nmpi-options: -x 'A=b c'\ngrace: 90")
        .plan("--hosts a,b");
    assert_eq!(
        (&plan["gang_port"], &plan["limits"]["stop_grace"]),
        (&json!(null), &json!("1m 30s"))
    );
    assert_eq!(plan["mpi_options"], json!(["-x", "A=b c"]));
}

#[test]
fn broken_or_oversized_files_are_refused_with_the_place() {
    let mut bomb = "x-0: &a0 [x, x, x, x, x, x, x, x, x, x]\n".to_owned();
    bomb.extend(
        (1..12).map(|n| format!("x-{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(10))),
    );
    let cases: [(Vec<u8>, &str); 10] = [
        ("grace: 1s\ngrace: 2s".into(), "job.yaml:2: the key `grace` is given twice"),
        ("env: {}\ncommand: [%{python}]".into(), "job.yaml:2"),
        ("- a\n- b".into(), "expected a mapping"),
        ("grace: 1s\n---\ngrace: 2s".into(), "second"),
        ("version: 2".into(), "version 1"),
        ("command: \"a 'b\"".into(), "quote is not closed"),
        (b"# ok\n# caf\xe9".into(), "line 2 is not UTF-8"),
        (format!("env: {}{}", "[".repeat(40), "]".repeat(40)).into(), "nested more than 16"),
        (bomb.into(), "expands to over"),
        ("#".repeat(5 << 20).into(), "larger than 4 MiB"),
    ];
    for (text, message) in cases {
        node().job(text).refuses("", &[message]);
    }
    node().refuses("-f missing.yaml", &["missing.yaml"]);
    node().refuses("-f /dev/zero", &["larger than"]);
}

#[test]
fn a_kubernetes_service_does_not_pass_for_a_setting() {
    let machine = node().vars("TRAINIT_PORT=tcp://10.0.0.1:80 TRAINIT_GANG_PORT=tcp://10.0.0.2:80");
    assert_eq!(machine.plan("--hosts a,b")["gang_port"], 29300);
}

#[test]
fn a_token_file_must_hold_a_token() {
    assert_eq!(
        node().file("token", "s3cret\r\n").plan("--hosts a,b --token-file token")["token"],
        true
    );
    node().file("token", "\n").refuses("--token-file token", &["--token-file", "empty"]);
    node().refuses("--token-file token", &["--token-file", "No such file"]);
}

#[test]
fn a_misspelt_variable_earns_a_warning_and_a_bad_url_an_error() {
    let plan = node().vars("TRAINIT_JOIN_TIMOUT=1h TRAINIT_ATTEMPT=0 TRAINIT_GRACE=1s").plan("");
    assert_eq!(plan["warnings"].as_array().unwrap().len(), 1);
    assert!(plan.warns("did you mean TRAINIT_JOIN_TIMEOUT"));
    node().refuses("--data s3:///key --output model=s3://", &["--data", "--output"]);
}

#[test]
fn a_command_that_needs_a_shell_is_refused() {
    for command in ["a && b", "a; b", "a | tee log", "a > log", "|\n  cd x\n  python t.py"] {
        node().job(format!("command: {command}")).refuses("", &["job.yaml:", "[sh, -c, "]);
    }
    for (command, argv) in [
        (r#"sh -c 'a && b; c' '|' \;"#, &["sh", "-c", "a && b; c", "|", ";"][..]),
        (r#"t.py ";" "a ; b" \ x"#, &["t.py", ";", "a ; b", " x"]),
        ("|\n  run\n  --n 2 # a && b\n  t.py", &["run", "--n", "2", "t.py"]),
        (">\n  t.py \\\n  --lr 1", &["t.py", "--lr", "1"]),
        ("|\n  t.py \\\n  a\n  --lr 1\n  b=2", &["t.py", "a", "--lr", "1", "b=2"]),
        ("|\n  sh -c 'a\n  b'", &["sh", "-c", "a\nb"]),
    ] {
        assert_eq!(node().job(format!("command: {command}\n")).plan("").argv(0), argv, "{command}");
    }
}

#[test]
fn null_unsets_a_key_and_is_text_anywhere_else() {
    let plan =
        node().job("hosts: null\nlog-dir: ~\nenv: {A: null}\ncommand: [x, null, ~]").plan("");
    assert_eq!((&plan["leader"], plan.var("A")), (&json!(null), "null".into()));
    assert_eq!(plan.argv(0), ["x", "null", "~"]);
}

#[test]
fn lists_in_other_tools_notations_are_refused_with_the_remedy() {
    for (text, remedy) in [
        ("env: {CUDA_VISIBLE_DEVICES: 0,1}", "quote a value"),
        ("env: {HF_TOKEN:hush}", "a space after each colon"),
        ("env: {HF_TOKEN=hush}", "expected a name"),
        ("hosts: [{address: a, devices: 0-3}]", "[0, 1]"),
        ("hosts: |\n  a slots=8\n  b slots=8", "--nproc-per-node"),
        ("hosts: a:8,b:8", "--nproc-per-node"),
        ("hosts: [ubuntu@a]", "`user`"),
        ("hosts: node[1-4]", "each host"),
    ] {
        node().job(text).refuses("-- x", &["job.yaml:", remedy]).assert_lacks("hush");
    }
}
