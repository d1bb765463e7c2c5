//! What the fleet decides before it logs in anywhere. There is no ssh on `PATH` here.

use std::fs;

use crate::support::{Finished, repo, run, trainit};

fn fleet(job: &str, args: &[&str]) -> Finished {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("job.yaml"), job).unwrap();
    let mut command = trainit();
    command.current_dir(&dir).env("PATH", dir.path()).env("BATCH", "64");
    let finished = run(command.args(["fleet", "-f", "job.yaml"]).args(args));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "it wrote something: {finished}");
    finished
}

#[test]
fn a_dry_run_shows_each_hosts_commands_and_hides_secrets() {
    let job = "
hosts: [{address: 127.0.0.1, user: ada, ssh-port: 2222, dir: a b, roles: [ps, worker], devices: [3]}]
framework: none
data: ['https://127.0.0.1/set.tar?signature=hunter2']
setup: [{run: make, dir: code, env: {HF_TOKEN: hunter2}}]
flags-from-env: {BATCH: --batch}
command: [train, '%{endpoint}', it's]
fleet: {build: [{run: touch wheel, products: wheel, install: 'pip install \"$@\"'}]}";
    let expected = r#"this machine:
  build   touch wheel
127.0.0.1:
  login   ssh -p 2222 ada@127.0.0.1
  folder  './a b'
  data    https://127.0.0.1/set.tar?*** -> data
  install pip install "$@"  # with wheel
  setup   cd code && HF_TOKEN='***' make
  start   worker 0: CUDA_VISIBLE_DEVICES=3 train 127.0.0.1:29501 'it'\''s' --batch 64
  start   ps 0: CUDA_VISIBLE_DEVICES='' train 127.0.0.1:29500 'it'\''s' --batch 64
"#;
    assert_eq!(fleet(job, &["run", "--dry-run"]).assert_success().stdout, expected);
}

#[test]
fn saves_that_the_next_run_would_not_find_earn_a_warning() {
    let warning = "the next run will not find the saves";
    let dry_run = |rest: &str| {
        fleet(&format!("hosts: [127.0.0.1]\ncommand: train\n{rest}"), &["run", "--dry-run"])
    };
    dry_run("checkpoint: out\nfleet: {scripts: .}").assert_success().assert_stderr_has(warning);
    for (rest, shown) in [
        ("checkpoint: out-%{node_rank}", "out-0"),
        ("checkpoint: $FLEET_DIR/out\nfleet: {scripts: .}", "${FLEET_DIR}/out"),
        ("checkpoint: out=/tmp\nfleet: {scripts: .}", "out -> /tmp"),
    ] {
        let shown = format!("  saves   {shown}\n");
        dry_run(rest).assert_success().assert_stdout_has(&shown).assert_lacks(warning);
    }
}

#[test]
fn the_examples_work_from_any_folder() {
    let file = repo("examples/fleet/benchmark/parameter-server.yaml");
    let shown = run(trainit().current_dir("/").args(["fleet", "run", "--dry-run", "-f"]).arg(file));
    shown
        .assert_success()
        .assert_stdout_has("of ")
        .assert_stdout_has("examples/fleet/benchmark/scripts");
}

#[test]
fn mistakes_are_named_before_any_login() {
    let host = "hosts: [127.0.0.1]\n";
    for (job, args, why) in [
        ("", &["init"][..], "there are no hosts"),
        (host, &["run"], "there is no command"),
        (host, &["init", "--only=127.0.0.2"], "is not one of the hosts"),
        (host, &["run", "--scripts=absent", "true"], "cannot read the script folder"),
        (host, &["init", "--name=../x"], "letters, digits"),
        (host, &["init", "--password-file=absent"], "cannot read the password file"),
        (host, &["init", "--binary=/bin/sh"], "is not static"),
        (host, &["init", "--binary=job.yaml"], "is no 64-bit Linux program"),
        ("hosts: [-oProxyCommand]", &["init"], "expected a host name"),
        ("hosts: [{address: 127.0.0.1, dir: \"a\\nb\"}]", &["init"], "one line of text"),
        (&format!("{host}fleet: {{colect: x}}"), &["init"], "nearest known key is `collect`"),
        (&format!("{host}fleet: {{collect: ../x}}"), &["init"], "a path inside the folder"),
        (&format!("{host}fleet: {{exports: {{A;B: x}}}}"), &["init"], "a shell variable's name"),
        (&format!("{host}fleet: {{build: [{{products: x}}]}}"), &["init"], "goes with `dest`"),
        (
            &format!("{host}fleet: {{build: [{{products: x, dest: y}}]}}"),
            &["init"],
            "matches the product `x`",
        ),
    ] {
        fleet(job, args).assert_code(2).assert_stderr_has(why);
    }
    fleet(host, &["status"]).assert_code(127).assert_stderr_has("install the OpenSSH client");
}

#[test]
fn a_bare_tilde_is_the_home_folder() {
    let shown = fleet("hosts: [127.0.0.1]\nfleet: {dir: ~}", &["init", "--dry-run"]);
    assert!(
        !shown.assert_success().assert_stdout_has("  folder  .").stdout.contains("trainit-fleet")
    );
}

#[test]
fn a_dry_run_leaves_the_hosts_variables_to_the_hosts() {
    let job = "hosts: [127.0.0.1]\ndata: [$SET]\ncommand: train $BATCH\nrecord: here\n\
               fleet: {scripts: false, build: [{run: make, env: {N: $BATCH}}]}";
    let shown = fleet(job, &["run", "--dry_run"]);
    shown
        .assert_success()
        .assert_stdout_has("${SET} -> data")
        .assert_stdout_has("train '${BATCH}'");
    shown.assert_stdout_has("N=64 make").assert_stderr_has("`record` at job.yaml:4 has no effect");
}
