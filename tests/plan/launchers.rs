//! Known launchers as the command, or behind it: what they are given, and what is refused.

use crate::machine::Machine;

fn second() -> Machine {
    Machine::new("b").var("TRAINIT_HOSTS", "a,b")
}

fn first() -> Machine {
    Machine::new("a").var("TRAINIT_HOSTS", "a,b")
}

#[track_caller]
fn line(machine: &Machine, args: &str) -> String {
    machine.plan(args).argv(0).join(" ")
}

const ACCELERATE_FLAGS: &str = "--num_machines 2 --machine_rank 1 --num_processes 8 \
                                --main_process_ip a --main_process_port 29500";

#[test]
fn accelerate_is_given_the_job() {
    let machine = second().gpus(4);
    assert_eq!(
        line(&machine, "-- accelerate launch --mixed_precision bf16 t.py --num_machines 9"),
        format!(
            "accelerate launch {ACCELERATE_FLAGS} --multi_gpu --mixed_precision bf16 t.py \
             --num_machines 9"
        )
    );
    let five = "--num_machines %{num_nodes} --machine_rank %{node_rank} --num_processes \
                %{world_size} --main_process_ip %{leader} --main_process_port %{port}";
    assert_eq!(
        line(&machine, &format!("-- accelerate launch {five} t.py")),
        format!("accelerate launch --multi_gpu {ACCELERATE_FLAGS} t.py")
    );
    let on_cpus = machine.plan("-- accelerate launch --cpu t.py");
    assert_eq!(
        on_cpus.argv(0).join(" "),
        format!("accelerate launch {ACCELERATE_FLAGS} --multi_gpu t.py")
    );
    assert_eq!(on_cpus.var("ACCELERATE_USE_CPU"), "true");
}

#[test]
fn accelerates_configuration_keeps_its_distributed_type() {
    let config = |kind| {
        format!("distributed_type: {kind}\nnum_machines: 1\nnum_processes: 2\ngpu_ids: all\n")
    };
    for (kind, last) in [
        ("FSDP", "29500"),
        ("MULTI_GPU", "29500"),
        ("DEEPSPEED", "--deepspeed_multinode_launcher standard"),
        ("'NO'", "--multi_gpu"),
        ("NO", "--multi_gpu"),
        ("MULTI_CPU", "--multi_gpu"),
    ] {
        let named = second().gpus(4).file("c.yaml", config(kind));
        let named = line(&named, "-- accelerate launch --config_file c.yaml t.py");
        assert!(named.contains(ACCELERATE_FLAGS), "{named}");
        assert!(named.ends_with(&format!("{last} --config_file c.yaml t.py")), "{named}");
        let default = second().gpus(4).var("HF_HOME", "hf");
        let default = default.file("hf/accelerate/default_config.yaml", config(kind));
        assert!(line(&default, "-- accelerate launch t.py").ends_with(&format!("{last} t.py")));
    }
}

#[test]
fn deepspeed_runs_once_a_node_on_the_gpus_that_are_visible() {
    let flags = "--no_ssh --node_rank 1 --master_addr a --master_port 29500 t.py";
    let hostfile = "deepspeed --hostfile <run-dir>/deepspeed-hostfile";
    assert_eq!(line(&second().gpus(2), "-- deepspeed t.py"), format!("{hostfile} {flags}"));
    assert_eq!(
        line(&second().var("CUDA_VISIBLE_DEVICES", "4,5"), "-- deepspeed --num_gpus=2 t.py"),
        format!("{hostfile} --include node0:0,1@node1:4,5 {flags}")
    );
    assert_eq!(first().plan("-- deepspeed --hostfile mine t.py")["launcher"], "leader");
    assert_eq!(
        line(&first(), "--launcher leader -- deepspeed t.py"),
        "deepspeed --hostfile <run-dir>/hostfile --master_addr a --master_port 29500 t.py"
    );
}

#[test]
fn mpirun_and_horovodrun_run_on_the_leader_with_its_hosts() {
    let machine = first().gpus(4);
    assert_eq!(
        line(&machine, "-- horovodrun --gloo python t.py"),
        "horovodrun -np 8 --hostfile <run-dir>/hostfile --gloo python t.py"
    );
    let mpirun = machine.plan("-- mpirun --mca pml ob1 -np 4 python t.py -np 3");
    assert_eq!((&mpirun["launcher"], &mpirun["nproc_per_node"]), (&"leader".into(), &2.into()));
    assert_eq!(mpirun.var("OMPI_MCA_orte_default_hostfile"), "<run-dir>/hostfile");
    assert_eq!(machine.plan("-- mpirun -H a:1,b:1 x").var("OMPI_MCA_orte_default_hostfile"), "-");
    assert_eq!(second().plan("-- mpirun python t.py").envs(), []);
}

#[test]
fn the_other_launchers_are_given_the_job_too() {
    assert_eq!(
        line(&second().gpus(2), "-- fabric run t.py"),
        "fabric run --num-nodes 2 --node-rank 1 --devices 2 --main-address a --main-port 29500 t.py"
    );
    assert_eq!(second().plan("-- fleetrun t.py").var("PADDLE_NNODES"), "2");
    assert_eq!(
        line(&second(), "-- torchrun --rdzv-backend=c10d t.py"),
        "torchrun --rdzv_endpoint a:29500 --rdzv-backend=c10d t.py"
    );
}

#[test]
fn flags_that_contradict_the_job_are_refused() {
    for (command, words) in [
        ("torchrun --standalone t.py", ["`--standalone`", "has 2 nodes"]),
        ("torchrun --nnodes=1 t.py", ["`--nnodes=1`", "has 2 nodes"]),
        ("torchrun --nnode 3:4 t.py", ["`--nnode 3:4`", "has 2 nodes"]),
        ("torchrun --node_rank 1 t.py", ["`--node_rank 1`", "is node 0"]),
        ("torchrun --nproc_per_node 4 t.py", ["`--nproc_per_node 4`", "gives this node 2"]),
        ("torchrun --master_addr 127.0.0.1 t.py", ["127.0.0.1`", "the leader is a"]),
        ("torchrun --rdzv-endpoint=localhost:0 t.py", ["localhost:0`", "the leader is a"]),
        ("python -um torch.distributed.run --standalone t.py", ["`--standalone`", "2 nodes"]),
        ("accelerate launch --num-machines 1 t.py", ["`--num-machines 1`", "has 2 nodes"]),
        ("accelerate launch --num_processes 3 t.py", ["`--num_processes 3`", "2 equal nodes"]),
        ("deepspeed --num_nodes 1 t.py", ["`--num_nodes 1`", "has 2 nodes"]),
        ("deepspeed --include localhost:0,1 t.py", ["localhost:0,1`", "has 2 nodes"]),
        ("torchrun --rdzv-endpoint a:0 t.py", ["a:0`", "know the port"]),
        ("torchrun --master_addr=b t.py", ["=b`", "the leader is a"]),
        ("fabric run t.py --num-nodes=1", ["`--num-nodes=1`", "has 2 nodes"]),
        ("mpirun -npernode 1 x", ["`-npernode 1`", "4 ranks on 2 nodes"]),
        ("mpirun -H 127.0.0.1:2,127.0.0.1:2 x", ["`-H 127", "2 nodes"]),
        ("mpirun -np 2 python t.py", ["`-np 2`", "4 ranks on 2 nodes"]),
        ("horovodrun -np 4 -H localhost:4 python t.py", ["`-H localhost:4`", "2 nodes"]),
    ] {
        first().refuses(&format!("--nproc-per-node 2 -- {command}"), &words);
    }
    first().refuses("--launcher node -- mpirun x", &["on every node", "--launcher leader"]);
    first().refuses("--launcher leader -- torchrun t.py", &["on the leader alone"]);
    first().refuses("--launcher leader -- accelerate launch t.py", &["on the leader alone"]);
    first().refuses("--launcher mpi -- deepspeed t.py", &["for every rank", "--launcher node"]);
    assert_eq!(first().plan("-- mpirun --map-by ppr:3:node x")["nproc_per_node"], 3);
    assert_eq!(first().plan("-- mpirun -np 3 x")["nproc_per_node"], 2);
    let agreeing = "torchrun --nnodes 1:2 --node-rank 0 --nproc 2 t.py --standalone";
    assert_eq!(line(&first(), &format!("--nproc-per-node 2 -- {agreeing}")), agreeing);
    let copies = "torchrun --standalone t.py";
    assert_eq!(line(&first(), &format!("--launcher process -- {copies}")), copies);
}

#[test]
fn with_no_cluster_a_launcher_keeps_its_own() {
    for command in [
        "torchrun --nnodes 2 --node-rank 1 --master-addr elsewhere t.py",
        "accelerate launch --num_processes 4 t.py",
        "deepspeed --include localhost:1 t.py",
        "mpirun -np 4 -H x,y python t.py",
    ] {
        assert_eq!(line(&Machine::new("a").gpus(8), &format!("-- {command}")), command);
    }
    assert_eq!(Machine::new("a").plan("-- mpirun x")["launcher"], "process");
    let hidden = Machine::new("a").gpus(4).plan("-- sh -c 'torchrun t.py'");
    assert_eq!(hidden.var("PET_NPROC_PER_NODE"), "4");
}

#[test]
fn a_launcher_is_found_behind_wrappers_and_scripts() {
    let machine = second()
        .file("outer.sh", "set -e\n# mpirun x\npip install deepspeed\nbash inner.sh \"$@\"\n")
        .file("inner.sh", "if true; then A=1 exec \\\n  torchrun t.py 2>&1 | tee log; fi\n")
        .file("launch", "#!/usr/bin/env bash\naccelerate launch t.py\n")
        .file("either.sh", "[ -n \"$LOCAL_RANK\" ] && exec python t.py\ntorchrun t.py\n");
    for (command, launcher) in [
        ("gosu deepspeed torchrun t.py", "node"),
        ("gosu deepspeed python t.py", "process"),
        ("conda run --no-capture-output -n x torchrun t.py", "node"),
        ("conda run -n deepspeed python t.py", "process"),
        ("timeout -k 5 1h nice -n 5 /opt/bin/torchrun t.py", "node"),
        ("bash -euo pipefail -c 'cd x && torchrun t.py'", "node"),
        ("bash outer.sh", "node"),
        ("./launch", "node"),
        ("bash either.sh", "process"),
        ("sh -c 'if [ $A ]; then deepspeed t.py; else python t.py; fi'", "process"),
        ("sh -c 'python prepare.py; deepspeed t.py'", "node"),
        ("sh -c 'deepspeed --num_gpus $(nvidia-smi -L | wc -l) t.py'", "node"),
        ("sh -c 'loss=$(torchrun t.py)'", "node"),
        ("sh -c 'torchrun --help > usage; python t.py'", "process"),
        ("sh -c 'bash <<END\ntorchrun t.py\nEND'", "node"),
        (r#"sh -c 'echo "usage: (torchrun t.py)"'"#, "process"),
        ("bash -c 'pip install deepspeed; python t.py --deepspeed c.json'", "process"),
    ] {
        let plan = machine.plan(&format!("--nproc-per-node 2 -- {command}"));
        assert_eq!(plan["launcher"], launcher, "{command}");
    }
    // A node's only process keeps the variables of a rank, which such scripts often read.
    let plan = machine.gpus(4).plan("-- bash outer.sh");
    let names = ["RANK", "WORLD_SIZE", "PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE"];
    assert_eq!(names.map(|name| plan.var(name)), ["1", "2", "2", "1", "4"]);
    assert!(!plan.warns("starting 1 process"));
}

#[test]
fn bare_lightning_and_accelerate_are_told_to_join() {
    let names = ["PL_TRAINER_NUM_NODES", "PL_TRAINER_DEVICES", "LT_DEVICES", "ACCELERATE_USE_CPU"];
    let values = |machine: Machine, options: &str| {
        let env = machine.plan(&format!("{options} -- python t.py")).envs().remove(0);
        names.map(|name| env.get(name).cloned().unwrap_or("-".into())).join(" ")
    };
    assert_eq!(values(second(), "--nproc-per-node 3"), "2 3 3 true");
    assert_eq!(values(second(), "--launcher node --nproc-per-node 3"), "2 3 3 true");
    assert_eq!(values(second().gpus(4), "--nproc-per-node 2"), "2 2 - -");
    assert_eq!(values(second().gpus(4), "--nproc-per-node auto"), "2 - - -");
    for device in ["dev/accel0", "dev/davinci0", "dev/dri/renderD128", "dev/vfio/0"] {
        assert_eq!(values(second().file(device, ""), ""), "2 - - -", "{device}");
    }
    assert_eq!(values(Machine::new("a"), "--nproc-per-node 1"), "- - - -");
}

#[test]
fn one_rank_by_request_has_its_variables() {
    let plan = Machine::new("a").plan("--nproc-per-node 1 -- x");
    assert_eq!(["RANK", "WORLD_SIZE", "LOCAL_RANK"].map(|name| plan.var(name)), ["0", "1", "0"]);
    assert_eq!(Machine::new("a").plan("-- x").var("RANK"), "-");
}
