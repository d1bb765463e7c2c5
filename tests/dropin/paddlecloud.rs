//! PaddleCloud's start script.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::base::{Base, SHOW, Seen};
use crate::support::{Finished, NodeSpec, Rig, need, path_with, repo, run, trainit};

const DATA_PATHS: &str = "--train_data_path data/train.txt --test_data_path data/test.txt";

/// A working folder whose `train.py` is `SHOW`, and trainit in it with these `NAME=value` words.
fn pod(variables: &str) -> (TempDir, Command) {
    let (dir, mut command) = (tempfile::tempdir().unwrap(), trainit());
    fs::write(dir.path().join("train.py"), SHOW).unwrap();
    command.current_dir(dir.path()).env("PATH", path_with(&need("pip")));
    command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
    (dir, command)
}

fn train(variables: &str) -> Finished {
    let (_dir, mut command) = pod(variables);
    run(command.arg("train"))
}

const LOCAL: &str = "TRAINING_ROLE=TRAINER PADDLE_TRAINERS_NUM=1 PADDLE_TRAINER_ID=0";
/// One node of a job, without the others.
const CLUSTER: &str = "TRAINIT_GANG=off PADDLE_IS_LOCAL=0 PADDLE_PSERVERS=127.0.0.7,127.0.0.3 \
                       PADDLE_TRAINERS_NUM=4 PADDLE_TRAINER_ID=1";

#[test]
fn a_local_job_gets_the_scripts_command_and_defaults() {
    let finished = train(&format!("{LOCAL} NUM_THREADS=40 POD_IP=127.0.0.1"));
    let seen = Seen::one(&finished);
    assert_eq!(
        seen.argv.join(" "),
        format!("python -u train.py {DATA_PATHS} --is_local 1 --cloud_train 0")
    );
    seen.assert_env(&["PADDLE_IS_LOCAL=1", "PADDLE_TRAINER_ID=0", "NUM_THREADS=40"]);
    seen.assert_env(&["PADDLE_TRAINING_ROLE", "PADDLE_CURRENT_IP", "PADDLE_MASTER", "RANK"]);
    let threads = std::thread::available_parallelism().unwrap().get().min(12);
    assert_eq!(seen.env["CPU_NUM"], threads.to_string());
}

#[test]
fn variables_become_flags_in_the_scripts_order_and_never_shell_text() {
    let variables = "NO_SPLIT_VAR=1 ASYNC_MODE=0 SPARSE_FEATURE_DIM=9 NUM_PASSES= EMBEDDING_SIZE=8 BATCH_SIZE=7";
    let (_dir, mut command) = pod(&format!("{LOCAL} {variables}"));
    let seen = Seen::one(&run(command.env("MODEL_OUTPUT_DIR", "a b;$HOME %{rank}").arg("train")));
    assert_eq!(
        seen.args[4..].join("|"),
        "--batch_size|7|--embedding_size|8|--model_output_dir|a b;$HOME %{rank}|--sparse_feature_dim|9|\
         --async_mode|--no_split_var|--is_local|1|--cloud_train|0"
    );
}

#[test]
fn trainers_and_servers_get_the_cluster_as_flags_and_variables() {
    for (variables, role, port) in [
        ("TRAINING_ROLE=TRAINER POD_IP=127.0.0.3", "trainer", 6174),
        (
            "TRAINING_ROLE=PSERVER POD_IP=127.0.0.3 PADDLE_PORT=30002 PADDLE_IS_LOCAL=",
            "pserver",
            30002,
        ),
    ] {
        let finished = train(&format!("{CLUSTER} {variables}"));
        let seen = Seen::one(&finished);
        let expected = format!(
            "{DATA_PATHS} --is_local 0 --cloud_train 1 --role {role} \
             --endpoints 127.0.0.7:{port},127.0.0.3:{port} --current_endpoint 127.0.0.3:{port} \
             --trainer_id 1 --trainers 4"
        );
        assert_eq!(seen.args.join(" "), expected);
        seen.assert_env(&[&format!("PADDLE_TRAINING_ROLE={}", role.to_uppercase())]);
        seen.assert_env(&[&format!("PADDLE_PSERVER_PORT={port}"), "PADDLE_CURRENT_IP=127.0.0.3"]);
        seen.assert_env(&["PADDLE_PSERVER_IPS=127.0.0.7,127.0.0.3", "PADDLE_TRAINERS=4"]);
        seen.assert_env(&["PADDLE_TRAINER_ID=1", "PADDLE_PSERVERS_IP_PORT_LIST", "RANK"]);
    }
}

#[test]
fn a_missing_or_malformed_variable_is_named() {
    let whole = format!("{CLUSTER} TRAINING_ROLE=PSERVER POD_IP=127.0.0.3");
    for change in [
        "PADDLE_TRAINER_ID=",
        "POD_IP=",
        "PADDLE_TRAINERS_NUM=",
        "PADDLE_PSERVERS=",
        "PADDLE_PORT=x",
        "PADDLE_TRAINER_ID=one",
        "TRAINING_ROLE=CHIEF",
    ] {
        let finished = train(&format!("{whole} {change}"));
        finished.assert_code(2).assert_stderr_has(change.split('=').next().unwrap());
    }
}

#[test]
fn the_trainers_exit_code_is_kept() {
    let (dir, mut command) = pod(LOCAL);
    fs::write(dir.path().join("train.py"), "raise SystemExit(3)").unwrap();
    run(command.arg("train")).assert_code(3);
}

#[test]
fn any_command_gets_the_download_and_a_failed_one_fails_the_job() {
    let store = Base::empty();
    store.tarball("clicks/day1/part.tar.gz", &[("train.txt", "1 2 3")]);
    let variables = format!(
        "{LOCAL} NEED_CUSTOM_DOWNLOAD=1 DATA_FS_NAME=file://{} TRAIN_DATA_HDFS=/clicks \
         DATA_FS_UGI=me,hunter2 TRAIN_DATA_LOCAL=in",
        store.root().display()
    );
    let (dir, mut command) = pod(&variables);
    let finished = run(command.args(["--log-level=debug", "--", "cat", "in/day1/train.txt"]));
    finished.assert_success().assert_stdout_has("1 2 3").assert_lacks("hunter2");
    assert!(!dir.path().join("in/day1/part.tar.gz").exists());
    assert_eq!(Seen::one(&train(&variables)).args[1], "in/train.txt");

    let whole = fs::read(store.path("clicks/day1/part.tar.gz")).unwrap();
    store.write("clicks/day1/part.tar.gz", &whole[..whole.len() - 12]);
    train(&variables).assert_code(65).assert_stderr_has("part.tar.gz").assert_lacks("SEEN");
}

/// Two servers, then two trainers, with the platform's variables and no others.
fn four_pods(rig: &Rig) -> [NodeSpec; 4] {
    let servers = format!("{},{}", rig.address("pserver-0"), rig.address("pserver-1"));
    [("pserver", 0), ("pserver", 1), ("trainer", 0), ("trainer", 1)].map(|(role, index)| {
        let name = format!("{role}-{index}");
        rig.node(&name)
            .env("TRAINING_ROLE", role.to_uppercase())
            .env("POD_IP", rig.address(&name))
            .env("PADDLE_IS_LOCAL", 0)
            .env("PADDLE_PSERVERS", &servers)
            .env("PADDLE_PORT", 30001)
            .env("PADDLE_TRAINERS_NUM", 2)
            .env("PADDLE_TRAINER_ID", index)
            .option("--workdir=/workspace")
            .args(["train"])
    })
}

#[test]
fn servers_end_with_the_trainers_and_share_their_result() {
    for code in [0, 3] {
        let rig = Rig::new("image-mpi");
        let script = rig.write(
            "train.py",
            format!(
                "import os, socket\n\
                 if os.environ['TRAINING_ROLE'] == 'PSERVER': socket.create_server(('', 30001)).accept()\n\
                 raise SystemExit({code} * int(os.environ['PADDLE_TRAINER_ID']))"
            ),
        );
        for pod in four_pods(&rig).map(|pod| pod.mount(&script, "/workspace/train.py").start()) {
            pod.wait().assert_code(code);
        }
    }
}

#[test]
#[ignore = "heavy: installs PaddlePaddle and starts HDFS"]
fn real_paddle_learns_on_two_servers_and_two_trainers_from_hdfs() {
    let (rig, paddle, python) = (Rig::new("image-paddle"), need("paddle-ps"), need("pip"));
    let (example, clicks) = (repo("examples/paddlecloud"), rig.shared().join("clicks"));
    let mut make_data = Command::new(python.join("bin/python"));
    run(make_data.arg(example.join("make_data.py")).arg(&clicks)).assert_success();
    let _hdfs = rig.hdfs(&clicks);
    let pods = four_pods(&rig).map(|pod| {
        pod.mount(paddle.join("packages"), "/usr/local/lib/python3.11/dist-packages")
            .mount(example.join("train.py"), "/workspace/train.py")
            .env("NEED_CUSTOM_DOWNLOAD", 1)
            .env("DATA_FS_NAME", "hdfs://hdfs:8020")
            .env("DATA_FS_UGI", "ctr,hunter2")
            .env("TRAIN_DATA_HDFS", "/data")
            .env("BATCH_SIZE", 32)
            .env("NUM_PASSES", 5)
            .env("ASYNC_MODE", 1)
            .start()
    });
    for trainer in &pods[2..] {
        let line = trainer.wait_for("test loss");
        let loss: f64 = line.rsplit(' ').next().unwrap().parse().unwrap();
        // Guessing scores ln 2 = 0.69.
        assert!(loss < 0.5, "{line}");
        assert!(trainer.read("/workspace/data/train.txt").is_some());
    }
    for pod in &pods {
        pod.wait().assert_success().assert_lacks("hunter2");
    }
    for server in &pods[..2] {
        server.wait().assert_lacks("hdfs://");
        assert_eq!(server.read("/workspace/data/train.txt"), None);
    }
}

#[test]
fn settings_apply_or_are_refused() {
    let (_dir, mut command) = pod(LOCAL);
    let seen = Seen::one(&run(command.args(["--env=BATCH_SIZE=7", "train"])));
    assert_eq!(seen.args[4..6], ["--batch_size", "7"]);
    train(&format!("{LOCAL} TRAINIT_NPROC_PER_NODE=2")).assert_code(2);
}

#[test]
fn an_unlisted_trainer_keeps_its_granted_port() {
    let variables = format!("{CLUSTER} TRAINING_ROLE=TRAINER POD_IP=127.0.0.3 PADDLE_PORT=7000");
    let (_dir, mut command) = pod(&variables);
    Seen::one(&run(command.args(["python", "train.py"]))).assert_env(&["PADDLE_PORT=7000"]);
}
