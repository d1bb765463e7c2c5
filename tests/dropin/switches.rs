//! Each launcher switch on one host. GPUs, Neuron cores and AWS's own libraries are stand-ins.

use serde_json::{Value, json};

use crate::base::{Base, SHOW, Seen, assert_has, merged};
use crate::support::{Finished, need, run};

const PYTORCH_IMAGE: &str = "sagemaker_pytorch_container.training:main";
const TENSORFLOW_IMAGE: &str = "sagemaker_tensorflow_container.training:main";
const TWO_GPUS: &str = "echo 'GPU 0: A100'; echo '  MIG 1g.5gb Device 0'; echo 'GPU 1: A100'";

fn mpi_base() -> Base {
    Base::new().with_python(need("openmpi"))
}

fn with(switch: &str, more: Value) -> Value {
    merged(json!({format!("sagemaker_{switch}_enabled"): "true"}), more)
}

#[track_caller]
fn ranks(finished: &Finished, variable: &str, count: usize) -> Vec<Seen> {
    let mut ranks = Seen::all(finished.assert_success());
    ranks.sort_by_key(|seen| seen.env[variable].clone());
    let numbers: Vec<usize> =
        ranks.iter().map(|seen| seen.env[variable].parse().unwrap()).collect();
    assert_eq!(numbers, Vec::from_iter(0..count), "{finished}");
    ranks
}

#[test]
fn a_switch_that_is_off_in_any_spelling_selects_nothing() {
    let base = Base::new();
    base.tool("nvidia-smi", TWO_GPUS);
    for off in ["false", "False", "\"false\"", "0", "null", ""] {
        let seen = Seen::one(&base.hyperparameters(json!({"sagemaker_mpi_enabled": off})).run());
        seen.assert_env(&["SM_DISTRIBUTION_INSTANCE_GROUPS=[]", "SM_NUM_GPUS=2", "NCCL_DEBUG"]);
    }
}

#[test]
fn a_switch_without_effect_is_named() {
    let base = Base::new();
    let all = ["parameter_server", "torch_distributed", "pytorch_xla_multi_worker", "future"];
    let finished = base.hyperparameters(all.iter().fold(json!({}), |more, s| with(s, more))).run();
    Seen::one(&finished).assert_env(&["RANK=0"]);
    assert_has(
        &finished.stderr,
        &[
            "`sagemaker_parameter_server_enabled` has no effect: it needs two or more hosts",
            "`sagemaker_pytorch_xla_multi_worker_enabled` has no effect",
            "`sagemaker_future_enabled` names no launcher",
        ],
    );
}

#[test]
fn an_unknown_switch_is_refused_on_several_hosts() {
    let base = Base::new();
    base.resources(json!({"current_host": "127.0.0.1", "hosts": ["127.0.0.1", "127.0.0.2"]}));
    let plan = |switch| {
        run(base.hyperparameters(with(switch, json!({}))).trainit().args(["plan", "train"]))
    };
    plan("torch_distribted")
        .assert_code(2)
        .assert_stderr_has("did you mean `sagemaker_torch_distributed_enabled`");
    plan("training_compiler").assert_success();
}

#[test]
fn a_switch_that_cannot_be_honoured_is_refused_by_name() {
    let base = Base::new();
    base.write("code/run.sh", "echo SEEN");
    let refused = |switch: &str, more: Value, why: &str| {
        base.hyperparameters(with(switch, more));
        let python_alone = format!("{}:{}/bin", base.path("bin").display(), need("pip").display());
        run(base.train().env("PATH", python_alone)).assert_code(2).assert_lacks("SEEN");
        assert_has(&base.failure(), &[&format!("`sagemaker_{switch}_enabled`"), why]);
    };
    for switch in ["mpi", "pytorch_ddp", "distributed_dataparallel"] {
        refused(switch, json!({}), "mpirun");
    }
    refused("torch_distributed", json!({"sagemaker_program": "run.sh"}), "needs a Python script");
    refused("pytorch_xla_multi_worker", json!({}), "needs a GPU");
    base.tool("nvidia-smi", TWO_GPUS);
    refused("pytorch_xla_multi_worker", json!({}), "torch_xla");
}

#[test]
fn mpi_runs_under_mpi4py_with_the_toolkits_variables_and_tags() {
    let base = mpi_base();
    base.tool("nvidia-smi", TWO_GPUS)
        .resources(json!({"current_instance_type": "ml.p4d.24xlarge"}));
    let finished = base.hyperparameters(with("mpi", json!({"note": "a 'b' %{rank}"}))).run();
    finished.assert_stdout_has("[1,mpirank:1,localhost]<stdout>:SEEN");
    for seen in ranks(&finished, "OMPI_COMM_WORLD_RANK", 2) {
        assert_eq!(seen.argv[1..], ["-m", "mpi4py", "train.py", "--note", "a 'b' %{rank}"]);
        assert_eq!((&*seen.hostname, &seen.cwd), ("localhost", &base.path("code")));
        seen.assert_env(&["NCCL_MIN_NRINGS=4", "NCCL_SOCKET_IFNAME=lo", "NCCL_DEBUG=INFO"]);
        seen.assert_env(&["FI_PROVIDER=efa", "NCCL_PROTO=simple", "FI_EFA_USE_DEVICE_RDMA=1"]);
        seen.assert_env(&["OMPI_MCA_pml=ob1", "OMPI_MCA_btl=^openib", "RANK", "MASTER_ADDR"]);
    }
}

#[test]
fn only_visible_gpus_get_a_rank() {
    let base = Base::new();
    base.tool("nvidia-smi", TWO_GPUS).hyperparameters(with("torch_distributed", json!({})));
    let finished = run(base.train().env("CUDA_VISIBLE_DEVICES", "1"));
    ranks(&finished, "RANK", 1)[0].assert_env(&["CUDA_VISIBLE_DEVICES=1", "SM_NUM_GPUS=2"]);
}

#[test]
fn efa_is_detected_on_an_instance_type_that_no_list_has() {
    let base = mpi_base();
    base.resources(json!({"current_instance_type": "ml.p9.new"}))
        .hyperparameters(with("mpi", json!({})));
    let on_this_machine = || run(base.train().env("TRAINIT_SYSROOT", base.path("root")));
    Seen::one(&on_this_machine()).assert_env(&["FI_PROVIDER"]);
    base.write("root/sys/class/infiniband/efa_0/node_type", "");
    Seen::one(&on_this_machine()).assert_env(&["FI_PROVIDER=efa", "NCCL_PROTO"]);
}

#[test]
fn custom_options_and_the_users_variables_replace_the_defaults() {
    let base = mpi_base();
    base.resources(json!({"current_instance_type": "ml.g5.48xlarge"})).hyperparameters(with(
        "mpi",
        json!({
            "sagemaker_mpi_num_of_processes_per_host": "3",
            "sagemaker_mpi_num_processes": "2",
            "sagemaker_mpi_custom_mpi_options":
                "--NCCL_DEBUG WARN --mca btl self,tcp -x 'NOTE=a b' -mca a #b -x PATH -x FI_PROVIDER=tcp --tag-output",
        }),
    ));
    let finished = run(base.train().env("NCCL_PROTO", "LL").env("NCCL_DEBUG", "TRACE"));
    finished.assert_lacks("[1,0]");
    for seen in ranks(&finished, "OMPI_COMM_WORLD_RANK", 2) {
        seen.assert_env(&["NCCL_DEBUG=WARN", "OMPI_MCA_btl=self,tcp", "NOTE=a b"]);
        seen.assert_env(&["FI_PROVIDER=tcp", "NCCL_PROTO=LL", "FI_EFA_USE_DEVICE_RDMA"]);
    }
}

#[test]
fn mpi_needs_no_mpi4py() {
    let (base, mpi) = (Base::new(), need("openmpi"));
    base.tool("mpirun", &format!("exec {}/bin/mpirun \"$@\"", mpi.display()));
    assert_eq!(
        Seen::one(&base.hyperparameters(with("mpi", json!({}))).run()).argv[1..],
        ["train.py"]
    );
}

#[test]
fn open_mpi_5_takes_the_toolkits_options() {
    let (base, mpi) = (Base::new(), need("openmpi5"));
    let base = base.with_python(mpi);
    let more = json!({
        "sagemaker_mpi_num_of_processes_per_host": "2",
        "sagemaker_mpi_custom_mpi_options": "-bind-to none -map-by slot -verbose",
    });
    for switch in ["mpi", "pytorch_ddp"] {
        base.hyperparameters(with(switch, more.clone()));
        ranks(&base.run(), "OMPI_COMM_WORLD_RANK", 2);
    }
}

#[test]
fn data_parallel_and_ddp_go_through_smddprun() {
    let base = mpi_base();
    base.tool("nvidia-smi", TWO_GPUS).tool("smddprun", "WRAPPED=yes exec \"$@\"");
    for switch in ["distributed_dataparallel", "pytorch_ddp"] {
        let more = json!({
            "sagemaker_instance_type": "ml.p4d.24xlarge",
            "sagemaker_distributed_dataparallel_custom_mpi_options": "--NCCL_DEBUG=WARN",
        });
        let finished = base.hyperparameters(with(switch, more)).run();
        for seen in ranks(&finished, "OMPI_COMM_WORLD_RANK", 2) {
            seen.assert_env(&["WRAPPED=yes", "SMDATAPARALLEL_USE_SINGLENODE=1", "NCCL_DEBUG=WARN"]);
            seen.assert_env(&["FI_PROVIDER=efa", "RDMAV_FORK_SAFE=1", "FI_EFA_USE_DEVICE_RDMA=1"]);
            seen.assert_env(&["SMDATAPARALLEL_SERVER_ADDR", "NCCL_MIN_NRINGS"]);
        }
    }
}

#[test]
fn model_parallel_goes_through_smddpmprun_unless_a_backend_is_chosen() {
    let base = mpi_base();
    base.tool("smddpmprun", "export WRAPPED=\"$1 $2 $3\"; shift 3; exec \"$@\"");
    base.write("site/torch/__init__.py", "raise SystemExit('importing torch takes seconds')");
    base.write("site/torch/version.py", "__version__ = '2.3.0+cu121'");
    for (parameters, expected) in [
        (r#"{"partitions": 2}"#, ["WRAPPED=-i local --allow-bypass", "NCCL_ALGO=ring"]),
        (r#"{"ddp_dist_backend": "nccl"}"#, ["WRAPPED", "NCCL_PROTO=simple"]),
        ("{}", ["WRAPPED", "NCCL_ALGO"]),
    ] {
        base.hyperparameters(with("mpi", json!({"mp_parameters": parameters})));
        let seen = Seen::one(&run(base.train().env("SAGEMAKER_TRAINING_MODULE", PYTORCH_IMAGE)));
        seen.assert_env(&expected);
        seen.assert_env(&["SM_DLC_TORCH_VERSION=2.3.0+cu121", "NCCL_DEBUG=INFO"]);
    }
}

#[test]
fn torch_distributed_starts_a_rank_for_each_neuron_core() {
    let base = Base::new();
    base.tool("neuron-ls", r#"echo '[{"nc_count": 2}, {}, {"nc_count": 1}]'"#)
        .tool("nvidia-smi", "exit 9");
    base.resources(json!({"current_instance_type": "ml.trn1.32xlarge"}));
    let finished = base.hyperparameters(with("torch_distributed", json!({}))).run();
    assert!(finished.stdout.lines().all(|line| line.starts_with("SEEN")), "{finished}");
    for (rank, seen) in ranks(&finished, "RANK", 3).iter().enumerate() {
        assert_eq!(seen.argv[1..], ["-u", "train.py"]);
        seen.assert_env(&[&format!("LOCAL_RANK={rank}"), "WORLD_SIZE=3", "LOCAL_WORLD_SIZE=3"]);
        seen.assert_env(&[
            "SM_NUM_NEURONS=3",
            "SM_NUM_GPUS=0",
            "GROUP_RANK=0",
            "OMP_NUM_THREADS=1",
        ]);
        seen.assert_env(&["NCCL_SOCKET_IFNAME=lo", "NCCL_PROTO=simple", "RDMAV_FORK_SAFE=1"]);
        seen.assert_env(&["JAX_PROCESS_ID", "GLOO_SOCKET_IFNAME"]);
    }

    base.tool("neuron_parallel_compile", "echo compiling \"$@\"");
    let compiled = run(base.train().env("RUN_NEURON_PARALLEL_COMPILE", "1"));
    assert_eq!(compiled.stdout, "compiling torchrun --nnodes 1 --nproc_per_node 3 train.py\n");
}

#[test]
fn xla_hands_the_script_to_xla_spawn() {
    let base = Base::new();
    base.tool("nvidia-smi", TWO_GPUS).write("site/torch_xla/distributed/xla_spawn.py", SHOW);
    let seen =
        Seen::one(&base.hyperparameters(with("pytorch_xla_multi_worker", json!({"n": "1"}))).run());
    assert_eq!(seen.args, ["--num_gpus", "2", "train.py", "-n", "1"]);
    seen.assert_env(&["GPU_NUM_DEVICES=2", "OFI_NCCL_NIC_DUP_CONNS=2", "NCCL_DEBUG=info"]);
    seen.assert_env(&["XRT_WORKERS=localservice:0;localhost:43857", "XRT_MESH_SERVICE_ADDRESS"]);
}

#[test]
fn the_pytorch_image_always_names_a_master() {
    let base = Base::new();
    let mut train = base.train();
    train.env("SAGEMAKER_TRAINING_MODULE", PYTORCH_IMAGE).env("NCCL_IB_DISABLE", "0");
    let seen = Seen::one(&run(&mut train));
    seen.assert_env(&["MASTER_ADDR=localhost", "MASTER_PORT=7777", "NCCL_SOCKET_IFNAME=lo"]);
    seen.assert_env(&["NCCL_DEBUG=WARN", "NCCL_IB_DISABLE=0", "SM_DLC_TORCH_VERSION", "RANK"]);
}

#[test]
fn the_tensorflow_image_gives_each_tuning_trial_its_own_model_folder() {
    let base = Base::new();
    for (given, seen_by_script) in [("/fsx/a", "/fsx/a/trial-3/model"), ("/opt/ml/m", "/opt/ml/m")]
    {
        base.hyperparameters(
            json!({"model_dir": given, "_tuning_objective_metric": "auc", "sagemaker_region": "eu-west-1"}),
        );
        let mut train = base.train();
        train
            .env("SAGEMAKER_TRAINING_MODULE", TENSORFLOW_IMAGE)
            .env("TRAINING_JOB_NAME", "trial-3");
        let seen = Seen::one(&run(&mut train));
        assert_eq!(seen.args, ["--model_dir", seen_by_script]);
        seen.assert_env(&["S3_REGION=eu-west-1", "S3_USE_HTTPS=1", "TF_CPP_MIN_LOG_LEVEL=1"]);
    }
}

#[test]
fn a_distributed_setting_needs_a_switch() {
    let base = Base::new();
    base.resources(json!({"hosts": ["localhost", "127.0.0.2"]}));
    for (name, value) in [("TRAINIT_LAUNCHER", "mpi"), ("TRAINIT_FRAMEWORK", "torch")] {
        run(base.train().env(name, value)).assert_code(2).assert_stderr_has(name);
    }
}
