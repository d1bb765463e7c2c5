//! Detection, finding oneself, and what is refused.

use serde_json::Value;

use crate::fixtures::{self, Fixture, Texts};
use crate::machine::Machine;
use crate::support::{Rig, repo, run, write_program};

const POD: &str = "KUBERNETES_SERVICE_HOST=10.96.0.1";

#[test]
fn recorded_cases() {
    let files: Vec<_> = std::fs::read_dir(repo("tests/plan/cases")).unwrap().collect();
    assert!(files.len() >= 24);
    for file in files {
        let path = file.unwrap().path();
        let case: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let env = case["env"].as_object().unwrap().iter();
        let machine = Machine::new(case["hostname"].as_str().unwrap());
        let plan =
            env.fold(machine, |m, (name, value)| m.var(name, value.as_str().unwrap())).plan("-- x");
        for (key, expected) in case["expect"].as_object().unwrap() {
            assert_eq!(&plan[key], expected, "{key} of {}", path.display());
        }
    }
}

#[test]
fn places() {
    let tf = r#"TF_CONFIG={"cluster":{"master":["m:1"],"worker":["[fd00::2]:2"]},"task":{"type":"#;
    let cases = [
        ("a", "RANK=3 PADDLE_TRAINERS_NUM=2 SLURM_JOB_ID=", "", "null: worker 0 of 1, led by null"),
        ("web-5d4-12", POD, "", "kubernetes: worker 0 of 1, led by null"),
        ("a", "AZUREML_RUN_ID=r", "", "azureml: worker 0 of 1, led by null"),
        ("a", "AWS_BATCH_JOB_ID=j", "", "aws-batch: worker 0 of 1, led by null"),
        ("a", "CLOUD_ML_JOB_ID=1", "", "vertex: worker 0 of 1, led by null"),
        (
            "a",
            "TRAINING_ROLE=TRAINER PADDLE_IS_LOCAL=1",
            "",
            "paddlecloud: worker 0 of 1, led by null",
        ),
        ("a", "TF_CONFIG={}", "", "environment: worker 0 of 1, led by null"),
        (
            "a",
            &format!(r#"{tf}"worker","index":0}}}}"#),
            "",
            "environment: worker 1 of 2, led by m",
        ),
        ("a", &format!(r#"{tf}"evaluator"}}}}"#), "", "environment: evaluator 0 of 2, led by m"),
        (
            "a",
            &format!("{POD} MASTER_ADDR=m WORLD_SIZE=3 RANK=2"),
            "",
            "kubernetes: worker 2 of 3, led by m",
        ),
        (
            "j-worker-1",
            &format!("{POD} PET_NNODES=2:4 PET_RDZV_ENDPOINT=r:1"),
            "",
            "kubeflow: worker 1 of 4, led by r",
        ),
        ("j-w-1", "VC_TASK_INDEX=1", "--nnodes 2 --leader l", "volcano: worker 1 of 2, led by l"),
        (
            "j-master-0",
            "VC_TASK_INDEX=0 MPI_HOST=w0,w1",
            "",
            "volcano: controller 0 of 2, led by w0",
        ),
        // Finding oneself.
        ("node1", "", "--hosts node10,node1.lan,node11", "hosts: worker 1 of 3, led by node10"),
        ("N1.b.lan", "", "--hosts n1.a.lan,n1.b", "hosts: worker 1 of 2, led by n1.a.lan"),
        ("same", "", "--hosts a,b --node-name b", "hosts: worker 1 of 2, led by a"),
        ("x", "", "--hosts 192.0.2.1,127.0.0.1", "hosts: worker 1 of 2, led by 192.0.2.1"),
        ("n2", "SLURM_JOB_ID=1 SLURM_NODELIST=n[1-3]", "", "slurm: worker 1 of 3, led by n1"),
        // Settings overrule the platform.
        (
            "n2",
            "SLURM_JOB_ID=1 SLURM_NODELIST=n[1-3] SLURM_NODEID=1",
            "--leader n2",
            "slurm: worker 0 of 3, led by n2",
        ),
        (
            "n1",
            "SLURM_JOB_ID=1 SLURM_NODELIST=n[1-3] SLURM_NODEID=0",
            "--leader n3",
            "slurm: worker 1 of 3, led by n3",
        ),
        (
            "n1",
            "SLURM_JOB_ID=1 SLURM_NODELIST=n[1-3] SLURM_NODEID=0",
            "--nnodes 1",
            "slurm: worker 0 of 1, led by n1",
        ),
        (
            "n1",
            "SLURM_JOB_ID=1 SLURM_NODELIST=n[1-3] SLURM_NODEID=0",
            "--hosts n2,n1",
            "slurm: worker 1 of 2, led by n2",
        ),
        ("b", "SLURM_JOB_ID=x", "--hosts a,b", "hosts: worker 1 of 2, led by a"),
        ("a", "SLURM_JOB_ID=1", "--platform none", "null: worker 0 of 1, led by null"),
        (
            "a",
            "SLURM_JOB_ID=1 AWS_BATCH_JOB_ID=j",
            "--platform aws-batch",
            "aws-batch: worker 0 of 1, led by null",
        ),
        (
            "a",
            "",
            "--leader '[fd00::1]:99' --nnodes 3 --node-rank 2",
            "hosts: worker 2 of 3, led by fd00::1",
        ),
    ];
    for (hostname, vars, args, place) in cases {
        assert_eq!(
            Machine::new(hostname).vars(vars).plan(&format!("{args} -- x")).place(),
            place,
            "{vars} {args}"
        );
    }
}

#[test]
fn contradictory_malformed_or_missing_variables_are_named() {
    let step = "SLURM_JOB_ID=1 SLURM_STEP_NODELIST=n[1-2]";
    let azure = "AZUREML_RUN_ID=r MASTER_ADDR=m";
    let tf = r#"TF_CONFIG={"cluster":{"worker":["a:1"]}"#;
    let cases: &[(&str, &[&str])] = &[
        ("SM_HOSTS=[\"a\"]", &["SM_CURRENT_HOST"]),
        ("SM_HOSTS=a,b SM_CURRENT_HOST=a", &["SM_HOSTS", "JSON"]),
        ("SM_HOSTS=[\"a\"] SM_CURRENT_HOST=b", &["SM_HOSTS", "SM_CURRENT_HOST"]),
        ("SKYPILOT_NODE_RANK=1", &["SKYPILOT_NODE_IPS"]),
        ("SKYPILOT_NODE_RANK=0 SKYPILOT_NUM_NODES=2", &["SKYPILOT_NODE_IPS"]),
        (
            "SKYPILOT_NODE_RANK=0 SKYPILOT_NODE_IPS=a SKYPILOT_NUM_NODES=2",
            &["SKYPILOT_NODE_IPS", "SKYPILOT_NUM_NODES"],
        ),
        (
            "SKYPILOT_NODE_RANK=0 SKYPILOT_NODE_IPS=-oProxyCommand=x",
            &["SKYPILOT_NODE_IPS", "host name"],
        ),
        ("SLURM_JOB_ID=1", &["SLURM_JOB_NODELIST"]),
        ("SLURM_JOB_ID=1 SLURM_NODELIST=n[1-9999999999]", &["SLURM_NODELIST", "65536"]),
        (&format!("{step} SLURM_NODEID=2"), &["SLURM_NODEID", "SLURM_STEP_NODELIST"]),
        (
            &format!("{step} SLURM_NODEID=0 SLURMD_NODENAME=n2"),
            &["SLURM_NODEID", "SLURMD_NODENAME"],
        ),
        (
            &format!("{step} SLURM_NODEID=0 SLURM_TASKS_PER_NODE=2(x3)"),
            &["SLURM_TASKS_PER_NODE", "SLURM_STEP_NODELIST"],
        ),
        (
            &format!("{step} SLURM_NODEID=0 SLURM_TASKS_PER_NODE=2(x2) SLURM_LOCALID=2"),
            &["SLURM_LOCALID"],
        ),
        (
            &format!("{step} SLURM_NODEID=0 SLURM_TASKS_PER_NODE=1(x2) SLURM_NTASKS=3"),
            &["SLURM_NTASKS"],
        ),
        ("CLUSTER_SPEC={", &["CLUSTER_SPEC"]),
        (&format!("{tf}}}"), &["TF_CONFIG", "task"]),
        (&format!(r#"{tf},"task":{{"type":"worker","index":1}}}}"#), &["TF_CONFIG", "task.index"]),
        (&format!("TF_CONFIG={}", "[".repeat(50_000)), &["TF_CONFIG"]),
        (&format!("{azure} NODE_RANK=1 WORLD_SIZE=4 RANK=1"), &["AZUREML_NODE_COUNT", "--nnodes"]),
        (
            &format!("{azure} NODE_RANK=1 WORLD_SIZE=5 AZUREML_NODE_COUNT=2"),
            &["WORLD_SIZE", "AZUREML_NODE_COUNT"],
        ),
        (
            &format!("{azure} NODE_RANK=1 WORLD_SIZE=4 RANK=1 AZUREML_NODE_COUNT=2"),
            &["NODE_RANK", "RANK"],
        ),
        (
            "AWS_BATCH_JOB_NUM_NODES=2",
            &["AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_MAIN_NODE_INDEX"],
        ),
        (
            "AWS_BATCH_JOB_NUM_NODES=2 AWS_BATCH_JOB_NODE_INDEX=1 AWS_BATCH_JOB_MAIN_NODE_INDEX=0",
            &["PRIVATE_IPV4_ADDRESS"],
        ),
        (
            "TRAINING_ROLE=PSERVER PADDLE_IS_LOCAL=0",
            &["PADDLE_PSERVERS", "POD_IP", "PADDLE_TRAINERS_NUM"],
        ),
        (
            "TRAINING_ROLE=TRAINER PADDLE_TRAINERS=a,b PADDLE_TRAINERS_NUM=3 PADDLE_TRAINER_ID=0",
            &["PADDLE_TRAINERS_NUM"],
        ),
        ("VC_WORKER_HOSTS=a,b VC_WORKER_NUM=3", &["VC_WORKER_HOSTS", "VC_WORKER_NUM"]),
        ("VC_WORKER_HOSTS=pod-10,pod-11", &["`pod-1`", "VC_WORKER_HOSTS"]),
        (
            &format!("{POD} PET_NNODES=two PET_NODE_RANK=-1 PET_MASTER_PORT=70000"),
            &["PET_NNODES", "PET_NODE_RANK", "PET_MASTER_PORT"],
        ),
        (&format!("{POD} PET_NNODES=2 PET_NODE_RANK=1"), &["PET_MASTER_ADDR"]),
        (
            &format!("{POD} PET_NNODES=2 PET_NODE_RANK=1 RANK=0 PET_MASTER_ADDR=m"),
            &["PET_NODE_RANK", "RANK gives 0"],
        ),
        (
            &format!("{POD} PET_NNODES=2 RANK=0 PET_NPROC_PER_NODE=4 WORLD_SIZE=6 MASTER_ADDR=m"),
            &["WORLD_SIZE", "PET_NNODES"],
        ),
        ("LWS_LEADER_ADDRESS=l", &["LWS_GROUP_SIZE", "LWS_WORKER_INDEX"]),
        (
            "LWS_LEADER_ADDRESS=l LWS_GROUP_SIZE=4000000000 LWS_WORKER_INDEX=0",
            &["LWS_GROUP_SIZE", "65536"],
        ),
        ("JOB_COMPLETION_INDEX=1", &["--nnodes", "--leader"]),
        ("MASTER_ADDR=m WORLD_SIZE=2 RANK=2", &["RANK", "WORLD_SIZE"]),
    ];
    for (vars, words) in cases {
        Machine::new("pod-1").vars(vars).refuses("-- x", words);
    }
}

#[test]
fn a_cluster_given_by_hand_must_be_whole() {
    let machine = Machine::new("n1");
    machine.refuses("--hosts n10,n11", &["`n1`", "--node-rank"]);
    machine.refuses("--hosts n1,n1", &["matches 2 hosts"]);
    machine.refuses("--hosts n1.a,n1.b", &["matches 2 hosts"]);
    machine.refuses("--hosts n1,n2 --nnodes 3", &["--hosts", "--nnodes"]);
    machine.refuses("--hosts ,", &["no worker"]);
    machine.refuses("--leader a", &["--nnodes", "--node-rank"]);
    machine.refuses("--nnodes 2 --node-rank 1", &["--leader"]);
    machine.refuses("--role chief", &["--role", "ROLE=HOST"]);
    machine.refuses(
        "--nnodes 60000 --node-rank 0 --nproc-per-node 4000",
        &["--nproc-per-node", "limits"],
    );
    machine.refuses("--platform slurn", &["slurm"]);
}

#[test]
fn a_name_from_the_hosts_file_identifies_the_node() {
    let machine = Machine::new("3f2a9c")
        .file("etc/hosts", "127.0.0.1 localhost\n192.0.2.7 3f2a9c gpu-b # us\n");
    assert_eq!(machine.plan("--hosts gpu-a,gpu-b")["node_rank"], 1);
}

#[test]
fn a_node_that_only_dns_names_finds_itself() {
    let rig = Rig::new("image-busybox");
    let job = ["--hosts=a,b", "--", "echo", "I am %{node_rank}"];
    let nodes = ["a", "b"].map(|name| rig.node(name).option("--hostname=same").args(job).start());
    for (rank, node) in nodes.iter().enumerate() {
        node.wait().assert_success().assert_stdout_has(&format!("I am {rank}"));
    }
}

#[test]
fn slurm_jobs_and_steps_get_ports_of_their_own() {
    let ports = |job: u32, step: u32| {
        let vars = format!("SLURM_JOB_ID={job} SLURM_STEP_ID={step} SLURM_STEP_NODELIST=n[1-2]");
        let plan = Machine::new("n1").vars(&vars).plan("");
        assert!(!plan.warns("batch script"));
        [plan["gang_port"].as_u64().unwrap(), plan["base_port"].as_u64().unwrap()]
    };
    let all = [ports(7, 0), ports(8, 0), ports(7, 1), ports(4_000_000_000, 0)].concat();
    assert_eq!(std::collections::BTreeSet::from_iter(&all).len(), all.len());
    assert!(all.iter().all(|port| (1024..32768).contains(port)));
}

#[test]
fn slurms_batch_script_is_one_copy_and_is_warned() {
    let vars = "SLURM_JOB_ID=1 SLURM_JOB_NODELIST=n[1-2] SLURM_TASKS_PER_NODE=4(x2) SLURM_NODEID=0";
    let plan = Machine::new("n1").vars(vars).plan("--nproc-per-node 2 -- x");
    assert!(plan.warns("srun"));
    assert_eq!(plan.var("WORLD_SIZE"), "4 4");
}

#[test]
fn a_copy_for_each_rank_is_not_multiplied() {
    let vars = "SLURM_JOB_ID=1 SLURM_STEP_NODELIST=n[1-3] SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=2 SLURM_LOCALID=1";
    let machine = Machine::new("n3").gpus(8).vars(vars);
    for args in ["--nproc-per-node gpu", "--nproc-per-node 8", "--launcher node"] {
        let plan = machine.plan(&format!("{args} -- x"));
        let values = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
            .map(|name| plan.var(name));
        assert_eq!(values, ["9", "11", "1", "3", "2"]);
    }
    machine.refuses("-- torchrun x.py", &["already starts a copy"]);
    machine.refuses("--launcher mpi --trust-network -- x", &["--ntasks-per-node=1"]);
}

#[test]
fn where_something_else_starts_the_ranks_trainit_is_only_an_init() {
    let hostfile = "j-worker-0.j slots=4\nj-worker-1.j slots=4\n";
    let mpi = |name: &str, role: &str| Machine::new(name).vars(POD).var("K_MPI_JOB_ROLE", role);
    let dynamic = r#"TF_CONFIG={"cluster":{"ps":["p:1"],"worker":{"3":"w:1"}},"task":{"type":"worker","index":3}}"#;
    let cases = [
        (
            mpi("j-launcher", "launcher").file("etc/mpi/hostfile", hostfile),
            "controller 0 of 2, led by j-worker-0.j",
        ),
        (
            mpi("j-launcher", "launcher")
                .file("etc/mpi/hostfile", "j-launcher.j:2\nj-worker-0.j:2"),
            "worker 0 of 2, led by j-launcher.j",
        ),
        (mpi("j-worker-1", "worker"), "worker 1 of null, led by null"),
        (Machine::new("w").vars(POD).vars(dynamic), "worker 3 of null, led by null"),
        (
            Machine::new("j-worker-0").vars(POD).vars("PET_NNODES=1:3"),
            "worker 0 of 3, led by j-worker-0",
        ),
        (
            Machine::new("a").vars("MASTER_ADDR=m WORLD_SIZE=2 RANK=1 TORCHELASTIC_RUN_ID=none"),
            "worker 1 of 2, led by m",
        ),
    ];
    for (machine, place) in cases {
        let plan = machine.plan("-- torchrun x.py");
        assert!(plan.place().ends_with(place), "{}", plan.place());
        assert_eq!(plan["gang_port"], Value::Null, "{place}");
        assert!(plan.envs()[0].is_empty(), "{place}: {plan:?}");
    }
}

#[test]
fn remote_execution_needs_listed_private_hosts_or_a_token() {
    let slurm = || Machine::new("n1").vars("SLURM_JOB_ID=1 SLURM_STEP_NODELIST=n[1-2]");
    let unlisted =
        || Machine::new("a").vars("TRAINIT_LEADER=a TRAINIT_NNODES=2 TRAINIT_NODE_RANK=0");
    for machine in [slurm, unlisted] {
        for launcher in ["--launcher mpi", "--launcher leader"] {
            machine().refuses(launcher, &["TRAINIT_TOKEN", "--trust-network"]);
            machine().plan(&format!("{launcher} --trust-network"));
            assert_eq!(machine().var("TRAINIT_TOKEN", "s3cret").plan(launcher)["token"], true);
        }
        machine().plan("--launcher process");
    }
    Machine::new("a").plan("--hosts a,b --launcher mpi");
    Machine::new("a").refuses("--hosts a,b --launcher mpi --gang off", &["needs the gang"]);
}

/// Whatever replaces one variable of a working job, trainit plans or refuses: it never crashes.
#[test]
fn no_value_of_a_platforms_variable_crashes_it() {
    let odd = ["0", "4294967295", "-1", "65535", ",", "[", "é:é", "{}", "1:0"];
    let mut odd = odd.iter().cycle();
    for name in fixtures::names() {
        let job = Fixture::load(&name, |_| "192.0.2.1".into());
        let pod = job.nodes.last().unwrap();
        let machine = pod.env.iter().fold(Machine::new(pod.hostname()), |m, (k, v)| m.var(k, v));
        let args = format!(
            "plan {} --nproc-per-node=auto --framework=torch,tensorflow,paddle x",
            job.args.join(" ")
        );
        for variable in pod.env.keys() {
            for value in ["", odd.next().unwrap(), odd.next().unwrap()] {
                let finished = run(machine.command(&args).env(variable, value));
                assert!(matches!(finished.code, 0 | 2), "{name}, {variable}={value}: {finished}");
            }
        }
    }
}

#[test]
fn a_host_list_overrules_paddleclouds_cluster_and_keeps_its_download() {
    let broken = "TRAINING_ROLE=TRAINER PADDLE_IS_LOCAL=0 PADDLE_PORT=x NEED_CUSTOM_DOWNLOAD=1";
    let machine = Machine::new("a").vars(broken).var("DATA_FS_NAME", "hdfs://nn:8020");
    machine.refuses("--hosts a,b", &["TRAIN_DATA_HDFS is not set"]);
    let plan = machine.var("TRAIN_DATA_HDFS", "/ctr").plan("--hosts a,b");
    assert_eq!(plan["data"][0]["source"], "hdfs://nn:8020/ctr");
}

#[test]
fn signs_of_another_cluster_than_the_planned_one_earn_a_warning() {
    for (vars, args, warning) in [
        ("", "--hosts hosts.txt", "$(cat FILE)"),
        (
            "MASTER_ADDR=b WORLD_SIZE=2 NODE_RANK=1",
            "--nproc-per-node 8 --launcher node",
            "NODE_RANK is 1",
        ),
        ("MASTER_ADDR=fast-a TRAINIT_HOSTS=a,b", "", "MASTER_ADDR stays `fast-a`"),
    ] {
        assert!(Machine::new("a").vars(vars).plan(args).warns(warning), "{args}");
    }
    for args in ["--hosts a", "--hosts localhost", "--hosts 127.0.0.1"] {
        assert_eq!(Machine::new("a").plan(args)["warnings"], serde_json::json!([]), "{args}");
    }
}

#[test]
fn slurms_task_counts_follow_their_nodes_when_the_user_redraws_the_cluster() {
    let step =
        "SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=a,b SLURM_NODEID=1 SLURMD_NODENAME=b";
    for (tasks, local, args, expected) in
        [("1,3", "2", "--leader b", ["2", "4"]), ("2(x2)", "1", "--hosts a,b,c", ["3", "6"])]
    {
        let node = Machine::new("b")
            .vars(step)
            .var("SLURM_STEP_TASKS_PER_NODE", tasks)
            .var("SLURM_LOCALID", local);
        let plan = node.plan(&format!("{args} -- x"));
        assert_eq!([plan.var("RANK"), plan.var("WORLD_SIZE")], expected);
    }
}

/// The values that the first process really gets, inherited ones included. `-` is unset.
#[track_caller]
fn inherited(machine: &Machine, args: &str, names: &str) -> String {
    let values: Vec<_> = names.split(' ').map(|name| format!("${{{name}:--}}")).collect();
    let torchrun = machine.root().join("torchrun");
    write_program(&torchrun, format!("#!/bin/sh\necho {}\n", values.join(" ")), 0o755);
    let finished =
        run(&mut machine.command(&format!("--gang off --log-prefix off {args} ./torchrun t.py")));
    finished.assert_success().stdout.lines().next().unwrap().into()
}

#[test]
fn a_services_link_is_no_setting() {
    let link = "tcp://10.96.0.9:80";
    let names = ["MASTER_PORT", "PET_MASTER_PORT", "PADDLE_PORT", "COORDINATOR_PORT", "DB_PORT"];
    let pod = |vars| {
        names.iter().fold(Machine::new("a").vars(POD).vars(vars), |m, name| m.var(name, link))
    };
    for (vars, port) in [
        ("PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=m", 29500),
        ("MASTER_ADDR=m WORLD_SIZE=2 RANK=1 VC_TASK_INDEX=0", 29500),
        ("COORDINATOR_ADDRESS=m NUM_PROCESSES=2 PROCESS_ID=1", 6666),
        ("TRAINING_ROLE=TRAINER PADDLE_TRAINERS=m,a PADDLE_TRAINER_ID=1", 6174),
    ] {
        let plan = pod(vars).plan("-- x");
        assert_eq!(plan["base_port"], port, "{vars}");
        assert!(!plan.0.to_string().contains(link), "{plan:?}");
    }
    let ranks = "--launcher process --nproc-per-node 2";
    let seen = |args: &str| inherited(&pod(""), args, "MASTER_PORT PADDLE_PORT DB_PORT");
    assert_eq!(seen(ranks), format!("29500 - {link}"));
    assert_eq!(seen(&format!("{ranks} --framework none")), format!("- - {link}"));
    let with_default = pod("").job("env: {MASTER_PORT: '${MASTER_PORT:-29500}'}");
    assert_eq!(inherited(&with_default, ranks, "MASTER_PORT"), "29500");
    Machine::new("a").vars("MASTER_PORT=http").refuses("--nproc-per-node 2", &["MASTER_PORT"]);
}

#[test]
fn a_flag_overrules_a_contradictory_or_malformed_variable() {
    let job =
        "PET_NNODES=4 PET_NODE_RANK=1 PET_MASTER_ADDR=m PET_MASTER_PORT=5 PET_NPROC_PER_NODE=2";
    let names = "PET_NNODES PET_NODE_RANK PET_MASTER_ADDR PET_MASTER_PORT PET_NPROC_PER_NODE PET_RDZV_ENDPOINT";
    for (vars, flags, expected) in [
        ("WORLD_SIZE=8", "--nnodes 2", "2 1 m 5 2 -"),
        ("WORLD_SIZE=7", "--nnodes 2", "2 1 m 5 2 -"),
        ("PET_NNODES=many", "--nnodes 2", "2 1 m 5 2 -"),
        ("PET_NNODES=1:4 PET_RDZV_ENDPOINT=r:9", "--nnodes 2", "2 1 m 5 2 -"),
        ("", "--nnodes 1", "1 0 127.0.0.1 5 2 -"),
        ("RANK=3", "--node-rank 2", "4 2 m 5 2 -"),
        ("PET_NODE_RANK=-1", "--node-rank 2", "4 2 m 5 2 -"),
        ("PET_MASTER_ADDR=? PET_RDZV_ENDPOINT=r:9", "--leader l", "4 1 l 5 2 -"),
        ("MASTER_PORT=x PET_MASTER_PORT=x", "--base-port 6", "4 1 m 6 2 -"),
        ("MASTER_PORT=7", "--leader l:6", "4 1 l 6 2 -"),
        ("PET_NPROC_PER_NODE=x WORLD_SIZE=12", "--nproc-per-node 3", "4 1 m 5 3 -"),
        ("PET_NNODES=0", "--hosts l,a --base-port 6 --nproc-per-node 3", "2 1 l 6 3 -"),
        // The job stays elastic.
        (
            "PET_NNODES=1:4 PET_RDZV_ENDPOINT=r:5",
            "--leader l --nproc-per-node 3",
            "1:4 1 l 5 3 l:5",
        ),
    ] {
        let pod = Machine::new("a").vars(POD).vars(job).vars(vars);
        for framework in ["", "--framework none"] {
            let seen = inherited(&pod, &format!("{flags} {framework}"), names);
            assert_eq!(seen, expected, "{vars} {flags} {framework}");
        }
    }
    let whole = "--leader l --nnodes 2 --node-rank 1";
    for vars in ["TF_CONFIG={", "SLURM_JOB_ID=x", "MASTER_ADDR=m RANK=9 WORLD_SIZE=x"] {
        let place = Machine::new("a").vars(vars).plan(whole).place();
        assert!(place.ends_with("worker 1 of 2, led by l"), "{vars}: {place}");
    }
    let pod = Machine::new("a").vars("MASTER_ADDR=m RANK=1 WORLD_SIZE=2");
    let seen = inherited(&pod, "--nnodes 1 --launcher process", "RANK WORLD_SIZE MASTER_ADDR");
    assert_eq!(seen, "0 1 127.0.0.1");
}

#[test]
fn an_inherited_leader_yields_to_a_flag_and_is_never_loopback() {
    let slurm = "SLURM_JOB_ID=1 SLURM_STEP_NODELIST=a,b";
    for (vars, args) in [
        ("MASTER_ADDR=old", "--hosts a,b"),
        ("MASTER_ADDR=b TRAINIT_HOSTS=a,b", ""),
        (&format!("{slurm} MASTER_ADDR=localhost JAX_COORDINATOR_ADDRESS=127.0.0.1:1"), ""),
        (slurm, "--leader localhost"),
    ] {
        let plan = Machine::new("b").vars(vars).plan(&format!("{args} -- x"));
        assert_eq!(plan.var("MASTER_ADDR"), "a", "{vars}");
        assert_eq!(plan.var("JAX_COORDINATOR_ADDRESS"), format!("a:{}", plan["base_port"]));
        assert!(!plan.warns("MASTER_ADDR"));
    }
}

#[test]
fn paddle_refuses_ipv6_before_the_join() {
    let args = "--hosts fd00::1,fd00::2 --node-rank 0 --framework paddle -- x";
    Machine::new("a").refuses(args, &["Paddle cannot use IPv6", "fd00::1"]);
    let pod =
        Machine::new("j-worker-1").vars(POD).vars("PADDLE_NNODES=2 PADDLE_MASTER=[fd00::1]:7");
    pod.refuses("-- x", &["Paddle cannot use IPv6"]);
}

#[test]
fn a_slurm_task_can_use_its_local_rank_as_its_device() {
    let step = "SLURM_JOB_ID=1 SLURM_STEP_NODELIST=a SLURM_STEP_TASKS_PER_NODE=4 SLURM_LOCALID=3";
    for (visible, device) in [("3", "0"), ("0", "0"), ("6,7", "1"), ("0,1,2,3", "3"), ("", "3")] {
        let plan = Machine::new("a").vars(step).var("CUDA_VISIBLE_DEVICES", visible).plan("-- x");
        assert_eq!([plan.var("RANK"), plan.var("LOCAL_RANK")], ["3", device], "{visible}");
    }
    let whole_node = Machine::new("a").gpus(1).plan("--nproc-per-node 2 -- x");
    assert_eq!(whole_node.var("LOCAL_RANK"), "0 1");
}

#[test]
fn the_workers_of_kubeflow_trainers_mpi_jobs_run_their_command() {
    let pod = || Machine::new("j-node-0-1").vars(POD).vars("JOB_COMPLETION_INDEX=1");
    let with_keys = pod().file("home/mpiuser/.ssh/..data/authorized_keys", "");
    for plan in [
        pod().plan("-- /usr/sbin/sshd -De"),
        pod().plan("-- sh -c 'mkdir /run/sshd&&sshd -D'"),
        with_keys.plan("-- ./start.sh"),
    ] {
        assert_eq!(plan["gang_port"], Value::Null);
        assert_eq!(plan.envs(), [Texts::new()]);
    }
    pod().refuses("-- python train.py", &["--nnodes"]);
}

#[test]
fn a_variable_that_the_job_does_not_read_may_hold_anything() {
    let job = "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=m";
    let slurm = "SLURM_JOB_ID=1 SLURM_NODELIST=m,a SLURM_NODEID=1";
    for vars in [
        format!("{job} NUM_PROCESSES=auto"),
        format!("{POD} {job} PROCESS_ID=run-7 rank=x"),
        format!("{slurm} SLURM_SLURM_NODEID=x SLURM_nodeid=x"),
    ] {
        let place = Machine::new("a").vars(&vars).plan("-- x").place();
        assert!(place.ends_with("worker 1 of 2, led by m"), "{vars}: {place}");
    }
}
