//! Jobs of several containers, which all have the same host name, as they may on SageMaker.

use serde_json::{Value, json};

use crate::base::{SHOW, Seen, assert_has, merged};
use crate::support::{Node, NodeSpec, Rig, Signal, need};

const TWO: [&str; 2] = ["algo-1", "algo-2"];

/// The container of `host`. All share `/shared/code`, and each has a base folder of its own.
fn host(rig: &Rig, host: &str, hyperparameters: &Value, resources: Value) -> NodeSpec {
    let program =
        json!({"sagemaker_program": "train.py", "sagemaker_submit_directory": "/shared/code"});
    for (name, content) in [
        ("hyperparameters", merged(program, hyperparameters.clone())),
        ("resourceconfig", merged(json!({"current_host": host, "hosts": TWO}), resources)),
        ("inputdataconfig", json!({})),
    ] {
        rig.write(&format!("{host}/{name}.json"), content.to_string());
    }
    let config = rig.shared().join(host);
    rig.node(host).option("--hostname=aws").mount(config, "/opt/ml/input/config").args(["train"])
}

fn pair(rig: &Rig, script: &str, hyperparameters: Value) -> [NodeSpec; 2] {
    rig.write("code/train.py", script);
    TWO.map(|name| host(rig, name, &hyperparameters, json!({})))
}

fn two_each(switch: &str) -> Value {
    json!({format!("sagemaker_{switch}_enabled"): "true", "sagemaker_mpi_num_of_processes_per_host": "2"})
}

/// Checks that each rank sees its own host, and returns what the ranks saw.
#[track_caller]
fn seen_on(node: &Node, count: usize) -> Vec<Seen> {
    let finished = node.wait();
    let ranks = Seen::all(finished.assert_success());
    assert_eq!(ranks.len(), count, "{finished}");
    for seen in &ranks {
        assert_eq!((&seen.hostname, &seen.env["SM_CURRENT_HOST"]), (&node.name, &node.name));
        assert_has(&seen.env["SM_TRAINING_ENV"], &[&format!(r#""current_host":"{}""#, node.name)]);
    }
    ranks
}

#[test]
fn mpi_ranks_reduce_across_hosts_with_or_without_ssh() {
    let script = format!("from mpi4py import MPI\nassert MPI.COMM_WORLD.allreduce(1) == 4\n{SHOW}");
    for (image, switch) in [("image-mpi", "mpi"), ("image-mpi-no-ssh", "distributed_dataparallel")]
    {
        let rig = Rig::new(image);
        let nodes = pair(&rig, &script, two_each(switch)).map(NodeSpec::start);
        seen_on(&nodes[0], 2);
        let seen = seen_on(&nodes[1], 2).remove(0);
        nodes[1].wait().assert_stdout_has("[1,mpirank:3,algo-2]<stdout>:SEEN");
        seen.assert_env(&["NCCL_SOCKET_IFNAME=eth0", "OMPI_COMM_WORLD_LOCAL_SIZE=2"]);
        if switch != "mpi" {
            seen.assert_env(&["SMDATAPARALLEL_USE_HOMOGENEOUS=1", "SAGEMAKER_INSTANCE_TYPE=local"]);
            seen.assert_env(&[
                "SMDATAPARALLEL_SERVER_ADDR=algo-1",
                "SMDATAPARALLEL_SERVER_PORT=7592",
            ]);
        }
    }
}

#[test]
fn every_host_reports_the_rank_that_failed_first() {
    let rig = Rig::new("image-mpi");
    let script = "from mpi4py import MPI\n\
                  MPI.COMM_WORLD.barrier()\n\
                  if MPI.COMM_WORLD.rank == 3: raise ValueError('a corrupt batch')\n\
                  MPI.COMM_WORLD.barrier()";
    for node in pair(&rig, script, two_each("mpi")).map(NodeSpec::start) {
        node.wait().assert_code(1);
        let text = node.read("/opt/ml/output/failure").unwrap();
        assert_has(text.lines().next().unwrap(), &["ExecuteUserScriptError", "rank 3", "algo-2"]);
        assert_has(&text, &["ExitCode 1", "ValueError: a corrupt batch"]);
        assert_eq!(node.read("/opt/ml/output/success"), None);
    }
}

#[test]
fn a_stop_reaches_every_rank_and_leaves_it_time_to_save() {
    let rig = Rig::new("image-mpi");
    let script = "import signal, time\n\
                  signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n\
                  print('training', flush=True)\n\
                  signal.sigwait([signal.SIGTERM])\n\
                  time.sleep(2)\n\
                  print('saved')";
    let nodes = pair(&rig, script, two_each("mpi")).map(NodeSpec::start);
    nodes.iter().for_each(|node| drop(node.wait_for_count("<stdout>:training", 2)));
    nodes[0].signal(Signal::SIGTERM);
    for node in &nodes {
        assert_eq!(node.wait().assert_code(143).stdout.matches("saved").count(), 2);
    }
}

#[test]
fn only_the_chosen_group_is_distributed_and_in_its_own_order() {
    let rig = Rig::new("image-mpi");
    // The data server outlives the others: they must not wait for it, nor stop it.
    let wait =
        "while os.environ['CURRENT_HOST'] == 'algo-1' and not os.path.exists('/shared/over'):";
    rig.write("code/train.py", format!("{SHOW}\nimport time\n{wait} time.sleep(0.05)"));
    let hyperparameters = merged(
        two_each("torch_distributed"),
        json!({"sagemaker_distribution_instance_groups": "[\"gpu\"]"}),
    );
    let nodes = [("algo-1", "data"), ("algo-2", "gpu"), ("algo-3", "gpu")].map(|(name, group)| {
        let resources = json!({
            "hosts": ["algo-1", "algo-2", "algo-3"],
            "current_group_name": group,
            "instance_groups": [
                {"instance_group_name": "data", "hosts": ["algo-1"]},
                {"instance_group_name": "gpu", "hosts": ["algo-3", "algo-2"]},
            ],
        });
        // A name here resolves only while its container runs.
        let known = |other| format!("--add-host={other}:{}", rig.address(other));
        let others = ["algo-1", "algo-2", "algo-3"].map(known);
        host(&rig, name, &hyperparameters, resources).options(others).start()
    });
    for (node, node_rank) in [(&nodes[2], "GROUP_RANK=0"), (&nodes[1], "GROUP_RANK=1")] {
        for seen in seen_on(node, 2) {
            seen.assert_env(&[node_rank, "WORLD_SIZE=4", "MASTER_ADDR=algo-3", "MASTER_PORT=7777"]);
        }
    }
    assert!(nodes[0].is_running());
    rig.write("over", "");
    seen_on(&nodes[0], 1)[0].assert_env(&["RANK", "SM_IS_HETERO=true"]);
}

#[test]
fn a_plain_job_waits_for_every_name() {
    let rig = Rig::new("image-mpi");
    let [first, _] = pair(&rig, SHOW, json!({}));
    let impatient = first.clone().env("TRAINIT_JOIN_TIMEOUT", "1s").start();
    impatient.wait().assert_code(75).assert_lacks("SEEN");
    assert_has(&impatient.read("/opt/ml/output/failure").unwrap(), &["algo-2", "never resolved"]);

    let first = first.start();
    first.wait_for("waiting for these hosts to resolve: algo-2");
    let _second = rig.node("algo-2").args(["sleep", "600"]).start();
    seen_on(&first, 1)[0].assert_env(&["RANK", "WORLD_SIZE", "NCCL_SOCKET_IFNAME"]);
}

#[test]
fn mirrored_and_xla_describe_the_cluster_as_the_images_do() {
    let rig = Rig::new("image-mpi");
    let mirrored = json!({"sagemaker_multi_worker_mirrored_strategy_enabled": "true"});
    let nodes = pair(&rig, SHOW, mirrored).map(NodeSpec::start);
    assert_eq!(
        seen_on(&nodes[1], 1)[0].env["TF_CONFIG"],
        r#"{"cluster": {"worker": ["algo-1:8890", "algo-2:8890"]}, "environment": "cloud", "task": {"index": 1, "type": "worker"}}"#
    );
    drop(nodes);

    rig.write("code/torch_xla/distributed/xla_spawn.py", SHOW);
    let smi = rig.write("nvidia-smi", "#!/bin/sh\necho 'GPU 0: A100'");
    let nodes = pair(&rig, "", json!({"sagemaker_pytorch_xla_multi_worker_enabled": "true"}))
        .map(|node| node.mount(&smi, "/usr/bin/nvidia-smi").start());
    seen_on(&nodes[1], 1)[0].assert_env(&[
        "XRT_HOST_ORDINAL=1",
        "XRT_SHARD_WORLD_SIZE=2",
        "XRT_WORKERS=localservice:0;algo-1:43857|localservice:1;algo-2:43857",
        "XRT_MESH_SERVICE_ADDRESS=algo-1:53957",
    ]);
}

#[test]
fn parameter_servers_need_tensorflow() {
    let rig = Rig::new("image-mpi");
    for node in pair(&rig, SHOW, two_each("parameter_server")).map(NodeSpec::start) {
        node.wait().assert_code(2).assert_stderr_has("`sagemaker_parameter_server_enabled`");
    }
}

#[test]
#[ignore = "heavy: installs PyTorch"]
fn real_pytorch_reduces_across_hosts() {
    let (rig, torch) = (Rig::new("image-base"), need("torch"));
    let script = format!(
        "import os, torch, torch.distributed as dist\n\
         dist.init_process_group('gloo')\n\
         total = torch.tensor([dist.get_rank()]); dist.all_reduce(total); assert total == 6\n\
         assert os.environ['SM_DLC_TORCH_VERSION'] == torch.__version__\n\
         dist.destroy_process_group()\n{SHOW}"
    );
    let nodes = pair(&rig, &script, two_each("torch_distributed")).map(|node| {
        let module = "sagemaker_pytorch_container.training:main";
        node.with_prefix(&torch).env("SAGEMAKER_TRAINING_MODULE", module).start()
    });
    nodes.iter().for_each(|node| drop(seen_on(node, 2)));
}

#[test]
#[ignore = "heavy: installs TensorFlow"]
fn real_tensorflow_uses_parameter_servers_and_mirrors() {
    let (rig, tensorflow) = (Rig::new("image-mpi"), need("tensorflow"));
    let packages = tensorflow.join("lib/python3.11/site-packages");
    let script = format!("{}\n{SHOW}", include_str!("programs/tensorflow_sum.py"));
    for switch in ["parameter_server", "multi_worker_mirrored_strategy"] {
        let nodes = pair(&rig, &script, two_each(switch))
            .map(|node| node.mount(&packages, "/packages").env("PYTHONPATH", "/packages").start());
        for node in &nodes {
            node.wait_for("imported TensorFlow");
            seen_on(node, 1);
            node.wait().assert_stdout_has("sum 3");
        }
    }
}
