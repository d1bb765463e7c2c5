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

#[test]
fn a_cluster_that_the_user_described_in_variables_is_never_replaced() {
    let pet = "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=m PET_NPROC_PER_NODE=2";
    let plan = Machine::new("b").gpus(4).vars(pet).plan("-- torchrun x");
    let told = ["PET_NNODES", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_NPROC_PER_NODE"];
    assert_eq!(told.map(|name| plan.var(name)), ["2", "1", "m", "2"]);

    for platform in
        ["AWS_BATCH_JOB_ID=1", "CLOUD_ML_JOB_ID=1", "KUBERNETES_SERVICE_HOST=x TRAINIT_NNODES=2"]
    {
        let machine = Machine::new("b").vars(platform).vars("MASTER_ADDR=m RANK=1 WORLD_SIZE=2");
        assert_eq!(machine.plan("--nproc-per-node 2 -- x").var("RANK"), "2 3", "{platform}");
    }
    let half = Machine::new("b").vars("MASTER_ADDR=m NODE_RANK=1 WORLD_SIZE=4");
    half.refuses("--nproc-per-node 2 -- x", &["WORLD_SIZE is 4", "--nnodes 1"]);
    assert!(half.plan("--nproc-per-node 2 -- torchrun x").warns("runs alone"));
    assert_eq!(half.plan("--nproc-per-node 2 --nnodes 1 -- x").var("RANK"), "0 1");
    let listed = Machine::new("b").file("hostfile", "a\nb\n");
    listed.refuses("--hosts hostfile -- x", &["is a file", "$(cat FILE)"]);
    let no_cluster = r#"{"task":{"type":"workerpool1","index":3}}"#;
    Machine::new("b").var("CLUSTER_SPEC", no_cluster).refuses("-- x", &["no `cluster`"]);
}

#[test]
fn a_node_told_to_run_alone_forgets_the_platforms_leader() {
    let pod = Machine::new("b").vars("MASTER_ADDR=j-master-0 RANK=1 WORLD_SIZE=2");
    assert_eq!(
        pod.plan("--platform none --nproc-per-node 2 -- x").var("MASTER_ADDR"),
        "127.0.0.1 127.0.0.1"
    );
}

#[test]
fn a_list_of_gpus_outranks_the_platforms_count_of_them() {
    let sky = "SKYPILOT_NODE_RANK=0 SKYPILOT_NODE_IPS=10.0.0.1 SKYPILOT_NUM_GPUS_PER_NODE=8";
    let plan = Machine::new("a")
        .vars(sky)
        .plan("--nproc-per-node auto --env CUDA_VISIBLE_DEVICES=0,1 -- x");
    assert_eq!(plan.var("RANK"), "0 1");
}

#[test]
fn flags_outrank_a_roles_values_in_the_file() {
    let job = "roles: {worker: {command: [w], nproc-per-node: 4, env: {A: file, B: file}}}";
    let plan = Machine::new("a").job(job).plan("--nproc-per-node 1 --env A=flag -- bash");
    assert_eq!(
        (plan.argv(0), plan.var("A"), plan.var("B")),
        (vec!["bash".into()], "flag".into(), "file".into())
    );
}

#[test]
fn the_pods_of_volcanos_mpi_plugin_wait_for_no_gang() {
    let lists =
        "VC_MPIMASTER_HOSTS=j-mpimaster-0.j VC_MPIWORKER_HOSTS=j-mpiworker-0.j,j-mpiworker-1.j";
    assert_eq!(
        Machine::new("j-mpiworker-0").vars(lists).plan("-- /usr/sbin/sshd -D")["gang_port"],
        Value::Null
    );
    let master =
        Machine::new("j-mpimaster-0").vars(lists).vars("MPI_HOST=j-mpiworker-0.j,j-mpiworker-1.j");
    master.refuses("--launcher mpi -- x", &["do not run trainit"]);
}
