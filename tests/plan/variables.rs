//! What each framework is told.

use serde_json::{Value, json};

use crate::machine::Machine;

fn second_of_two() -> Machine {
    Machine::new("b").var("TRAINIT_HOSTS", "a,b")
}

#[test]
fn a_lone_process_is_told_nothing() {
    let machine = Machine::new("a").gpus(8).file("sys/fs/cgroup/cpu.max", "200000 100000");
    let plan = machine.var("http_proxy", "http://proxy:1").plan("-- x");
    assert_eq!(plan["processes"][0]["env"], json!({}));
    assert_eq!(plan["warnings"], json!([]));
}

#[test]
fn one_node_with_several_ranks_meets_on_loopback() {
    let plan = Machine::new("unresolvable").plan("--nproc-per-node 2 -- x");
    assert_eq!(plan.var("MASTER_ADDR"), "127.0.0.1 127.0.0.1");
    assert_eq!(plan.var("RANK"), "0 1");
    assert_eq!(plan["gang_port"], Value::Null);
    assert_eq!(Machine::new("a").gpus(1).plan("--nproc-per-node gpu -- x").var("WORLD_SIZE"), "1");
}

#[test]
fn the_users_choices_win_but_inherited_counts_do_not() {
    let vars = "MASTER_ADDR=fast-a MASTER_PORT=1234 OMP_NUM_THREADS=3 GLOO_SOCKET_IFNAME=mine WORLD_SIZE=2";
    let machine = second_of_two().vars(vars).var("TORCHELASTIC_USE_AGENT_STORE", "True");
    let plan = machine.plan("--nproc-per-node 2 --interface lo --env ROLE_NAME=mine -- x %{port}");
    for (name, values) in [
        ("MASTER_ADDR", "fast-a fast-a"),
        ("MASTER_PORT", "1234 1234"),
        ("OMP_NUM_THREADS", "3 3"),
        ("GLOO_SOCKET_IFNAME", "mine mine"),
        ("NCCL_SOCKET_IFNAME", "lo lo"),
        ("ROLE_NAME", "mine mine"),
        ("WORLD_SIZE", "4 4"),
        ("TORCHELASTIC_USE_AGENT_STORE", "False False"),
    ] {
        assert_eq!(plan.var(name), values, "{name}");
    }
    assert_eq!(plan.argv(0), ["x", "1234"]);
    assert_eq!(machine.plan("--base-port 7 -- x").var("MASTER_PORT"), "7");
    assert_eq!(machine.plan("--env WORLD_SIZE=9 -- x").var("WORLD_SIZE"), "9");
}

#[test]
fn a_given_tf_config_stays_as_it_is_until_ranks_multiply() {
    let given = r#"{"cluster":{"chief":["a:7"],"worker":["b:7"]},"task":{"type":"chief","index":0},"extra":1}"#;
    let machine = Machine::new("a").var("TF_CONFIG", given);
    assert_eq!(machine.plan("--framework tensorflow -- x").var("TF_CONFIG"), given);
    let envs = machine.plan("--framework tensorflow --nproc-per-node 2 -- x").envs();
    let second: Value = serde_json::from_str(&envs[1]["TF_CONFIG"]).unwrap();
    let cluster = json!({"chief": ["a:7"], "worker": ["a:8", "b:7", "b:8"]});
    assert_eq!(second, json!({"cluster": cluster, "task": {"type": "worker", "index": 0}}));
}

#[test]
fn a_launcher_gets_node_level_variables_only() {
    for command in [
        "/opt/bin/torchrun t.py",
        "python3 -u -m torch.distributed.run t.py",
        "accelerate launch t.py",
    ] {
        let plan = second_of_two().gpus(4).plan(&format!("-- {command}"));
        assert_eq!(plan["launcher"], "node");
        let names = [
            "PET_NNODES",
            "PET_NODE_RANK",
            "PET_NPROC_PER_NODE",
            "PET_MASTER_ADDR",
            "NODE_RANK",
            "WORLD_SIZE",
        ];
        assert_eq!(names.map(|name| plan.var(name)), ["2", "1", "4", "a", "1", "8"]);
        assert_eq!(
            ["RANK", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"].map(|name| plan.var(name)),
            ["-"; 3]
        );
    }
    for command in ["python t.py -m torch.distributed.run", "accelerate env"] {
        assert_eq!(second_of_two().plan(&format!("-- {command}"))["launcher"], "process");
    }
    second_of_two().refuses("--launcher node -- x %{rank}", &["%{rank}", "%{node_rank}"]);
}

#[test]
fn under_the_leader_launcher_only_the_leader_runs_the_command() {
    let plan = |name| {
        Machine::new(name)
            .plan("--hosts a,b --launcher leader --nproc-per-node 4 -- x %{world_size}")
    };
    assert_eq!(plan("a").argv(0), ["x", "8"]);
    assert_eq!(plan("b")["processes"], json!([]));
}

#[test]
fn ipv6_addresses_take_each_readers_form() {
    let plan = Machine::new("x").plan(
        "--hosts fd00::1,[fd00::2] --node-rank 1 --framework torch,jax,tensorflow -- %{endpoint}",
    );
    assert_eq!(plan.var("MASTER_ADDR"), "fd00::1");
    assert_eq!(plan.var("JAX_COORDINATOR_ADDRESS"), "[fd00::1]:29500");
    assert!(plan.var("TF_CONFIG").contains(r#"["[fd00::1]:29500","[fd00::2]:29501"]"#));
    assert_eq!(plan.argv(0), ["[fd00::2]:29501"]);
}

#[test]
fn each_rank_gets_its_own_devices() {
    let plan = second_of_two().gpus(4).plan("--framework jax,paddle --nproc-per-node 2 -- x");
    assert_eq!(plan.var("JAX_LOCAL_DEVICE_IDS"), "0,1 2,3");
    assert_eq!(plan.var("FLAGS_selected_gpus"), "0 1");
    assert_eq!(plan.var("PADDLE_DISTRI_BACKEND"), "- -");
    assert_eq!(
        second_of_two().plan("--framework paddle -- x").var("PADDLE_DISTRI_BACKEND"),
        "gloo"
    );
}

#[test]
fn paddle_servers_find_themselves_in_their_list() {
    let args =
        "--hosts ps=10.0.0.1,ps=10.0.0.2,10.0.0.3 --framework paddle --role ps --node-rank 1 -- x";
    let plan = Machine::new("x").plan(args);
    assert_eq!(plan.var("PADDLE_PSERVERS_IP_PORT_LIST"), "10.0.0.1:29500,10.0.0.2:29501");
    let names = ["TRAINING_ROLE", "POD_IP", "PADDLE_PORT", "PADDLE_TRAINERS_NUM"];
    assert_eq!(names.map(|name| plan.var(name)), ["PSERVER", "10.0.0.2", "29501", "1"]);
}

#[test]
fn tensorflow_needs_every_address() {
    let args = "--leader a --nnodes 2 --node-rank 0 --gang off";
    Machine::new("a")
        .refuses(&format!("{args} --framework tensorflow -- x"), &["worker 1", "--hosts"]);
    assert_eq!(Machine::new("a").plan(&format!("{args} -- x")).var("WORLD_SIZE"), "2");
}

#[test]
fn traffic_between_nodes_bypasses_the_proxy() {
    let plan = second_of_two().vars("https_proxy=http://proxy:3128 NO_PROXY=.corp").plan("-- x");
    assert_eq!([plan.var("no_proxy"), plan.var("NO_PROXY")], [".corp,a,b"; 2]);
    assert_eq!(second_of_two().plan("-- x").var("no_proxy"), "-");
}
