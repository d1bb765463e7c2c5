//! Devices and limits, on made-up `/dev`, `/sys` and `/proc` trees and under real cgroups.

use crate::machine::Machine;
use crate::support::{Rig, write_program};

fn auto(machine: Machine) -> u64 {
    machine.plan("--nproc-per-node auto")["nproc_per_node"].as_u64().unwrap()
}

fn node() -> Machine {
    Machine::new("a")
}

#[test]
fn only_visible_gpus_count_and_the_list_is_left_alone() {
    assert_eq!(auto(node().gpus(8).file("dev/nvidia-uvm", "")), 8);
    for (visible, count) in [("7,2,5", 3), ("GPU-8f6,MIG-1c2", 2), ("1,-1,2", 1), ("3,", 1)] {
        let plan = node().var("CUDA_VISIBLE_DEVICES", visible).plan("--nproc-per-node gpu -- x");
        assert_eq!(plan["nproc_per_node"], count);
        assert!(plan.envs().iter().all(|env| !env.contains_key("CUDA_VISIBLE_DEVICES")));
    }
    for hidden in ["", "-1", "NoDevFiles"] {
        node()
            .gpus(8)
            .var("CUDA_VISIBLE_DEVICES", hidden)
            .refuses("--nproc-per-node gpu", &["no GPU is visible"]);
    }
    assert_eq!(
        node().gpus(8).plan("--nproc-per-node gpu --env CUDA_VISIBLE_DEVICES=4,5")["nproc_per_node"],
        2
    );
}

#[test]
fn amd_and_neuron_devices_count() {
    let render = |machine: Machine, (node, vendor): (u32, &str)| {
        let machine = machine.file(&format!("dev/dri/renderD{node}"), "");
        machine.file(&format!("sys/class/drm/renderD{node}/device/vendor"), vendor)
    };
    let cards = [(128, "0x8086\n"), (129, "0x1002\n"), (130, "0x1002\n")];
    assert_eq!(auto(cards.into_iter().fold(node().file("dev/kfd", ""), render)), 2);

    let neuron = || {
        node()
            .file("dev/neuron0", "")
            .file("dev/neuron1", "")
            .file("sys/class/neuron_device/neuron0/core_count", "4\n")
    };
    assert_eq!(auto(neuron()), 6);
    assert_eq!(auto(neuron().var("NEURON_RT_VISIBLE_CORES", "1-3")), 3);
}

#[test]
fn trainium2_pairs_its_cores_unless_told_not_to() {
    let device = |machine: Machine, n| {
        let count = format!("sys/class/neuron_device/neuron{n}/core_count");
        machine.file(&format!("dev/neuron{n}"), "").file(&count, "8\n")
    };
    let trn2 = || (0..16).fold(node(), device);
    assert_eq!(auto(trn2()), 64);
    assert_eq!(auto(trn2().vars("NEURON_LOGICAL_NC_CONFIG=2")), 64);
    assert_eq!(auto(trn2().vars("NEURON_LOGICAL_NC_CONFIG=1")), 128);
    assert_eq!(auto(trn2().job("env: {NEURON_LOGICAL_NC_CONFIG: '1'}")), 128);
    assert_eq!(auto(trn2().vars("NEURON_RT_VISIBLE_CORES=0-7")), 8);
    assert_eq!(auto(node().file("dev/neuron0", "").vars("NEURON_LOGICAL_NC_CONFIG=2")), 2);
}

#[test]
fn under_wsl_nvidias_driver_counts_the_gpus() {
    let wsl = || node().file("dev/dxg", "").var("PATH", "/no/such/folder");
    let gpus = |machine: Machine| machine.plan("--nproc-per-node gpu")["nproc_per_node"].clone();
    let with_tool = wsl().var("TRAINIT_TOKEN", "s3cret");
    let lists = "#!/bin/sh\n[ -z \"$TRAINIT_TOKEN\" ] && printf 'GPU 0: A\\nGPU 1: B\\n'";
    write_program(&with_tool.root().join("usr/lib/wsl/lib/nvidia-smi"), lists, 0o755);
    assert_eq!(gpus(with_tool), 2);
    assert_eq!(gpus(wsl().file("usr/lib/wsl/drivers/nv_dispi.inf/libcuda.so.1.1", "")), 1);
    wsl().refuses("--nproc-per-node gpu", &["no GPU is visible"]);
}

#[test]
fn the_platforms_figure_comes_first_and_idle_gpus_earn_a_hint() {
    let pod = || {
        node()
            .gpus(8)
            .vars("KUBERNETES_SERVICE_HOST=k PET_NNODES=1 PET_NODE_RANK=0 PET_NPROC_PER_NODE=2")
    };
    assert_eq!(auto(pod()), 2);
    assert_eq!(pod().plan("--launcher mpi")["nproc_per_node"], 2);
    let plan = node().gpus(8).plan("--hosts a,b");
    assert!(plan["nproc_per_node"] == 1 && plan.warns("could run 8"));
    assert!(!node().gpus(8).plan("--hosts a,b --nproc-per-node 1").warns("could run"));
}

#[test]
fn cpus_follow_the_quota_and_the_cpuset() {
    let v2 = |limit| node().file("proc/self/cgroup", "0::/\n").file("sys/fs/cgroup/cpu.max", limit);
    let v1 = |quota| {
        let machine = node().file("proc/self/cgroup", "4:cpuset:/x\n3:cpu,cpuacct:/docker/3f2a\n");
        let machine = machine.file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
        machine.file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", quota)
    };
    let nested = node()
        .file("proc/self/cgroup", "0::/pod/box\n")
        .file("sys/fs/cgroup/pod/cpu.max", "300000 100000")
        .file("sys/fs/cgroup/pod/box/cpu.max", "max 100000");
    let cpuset = v2("800000 100000").file("proc/self/status", "Cpus_allowed_list:\t2-4,9\n");
    let cases = [
        (v2("max 100000"), 16),
        (v2("650000 100000"), 6),
        (v2("5000 100000"), 1),
        (v1("400000"), 4),
        (v1("-1"), 16),
        (nested, 3),
        (cpuset, 4),
    ];
    for (machine, cpus) in cases {
        assert_eq!(machine.plan("--nproc-per-node cpu")["nproc_per_node"], cpus);
        let threads = (cpus / 2).max(1);
        assert_eq!(
            machine.plan("--nproc-per-node 2 -- x").var("OMP_NUM_THREADS"),
            format!("{threads} {threads}")
        );
    }
    assert_eq!(v2("400000 100000").plan("--hosts a,b -- x").var("OMP_NUM_THREADS"), "4");
    assert_eq!(v2("max 100000").plan("--hosts a,b -- x").var("OMP_NUM_THREADS"), "-");
}

#[test]
fn a_real_containers_limits_are_seen() {
    let rig = Rig::new("image-busybox");
    let plan =
        |option: &str, args: [&str; 2]| rig.node("a").option(option).args(args).start().wait();
    for limit in ["--cpus=1.5", "--cpuset-cpus=0"] {
        plan(limit, ["plan", "--nproc-per-node=cpu"]).assert_stdout_has("nproc_per_node  1 ");
    }
    plan("--shm-size=64m", ["plan", "--nproc-per-node=2"]).assert_stdout_has("--shm-size");
    plan("--shm-size=1g", ["plan", "--nproc-per-node=2"])
        .assert_success()
        .assert_lacks("--shm-size");

    rig.write("root/sys/class/infiniband/mlx5_0/node_type", "");
    let rdma =
        rig.node("a").env("TRAINIT_SYSROOT", "/shared/root").option("--ulimit=memlock=65536");
    rdma.args(["plan", "--hosts=a,b"]).start().wait().assert_stdout_has("memlock=-1");
}

#[test]
fn an_interface_leads_to_its_rdma_port() {
    let rdma = |machine: Machine| {
        let plan = machine.plan("--hosts a,b --interface lo -- x");
        assert_eq!(plan.var("GLOO_SOCKET_IFNAME"), "lo");
        ["UCX_NET_DEVICES", "RDMA_DEVICE", "RDMA_DEVICE_PORT"].map(|name| plan.var(name))
    };
    let adapter = || {
        node()
            .file("sys/class/infiniband/mlx4_0/ports/1/state", "")
            .file("sys/class/infiniband/mlx4_0/ports/2/state", "")
    };
    let own = adapter()
        .file("sys/class/net/lo/device/infiniband/mlx4_0/uevent", "")
        .file("sys/class/net/lo/dev_port", "1\n");
    assert_eq!(rdma(own), ["mlx4_0:2", "mlx4_0", "2"]);
    let vlan = adapter().file("sys/class/infiniband/mlx4_0/ports/1/gid_attrs/ndevs/3", "lo\n");
    assert_eq!(rdma(vlan), ["mlx4_0:1", "mlx4_0", "1"]);
    let several = adapter()
        .file("sys/class/net/lo/device/infiniband/mlx4_0/uevent", "")
        .file("sys/class/infiniband/mlx4_1/ports/1/state", "");
    assert_eq!(rdma(several), ["-", "mlx4_0", "1"], "UCX must keep every adapter");
    assert_eq!(rdma(adapter()), ["-"; 3], "UCX must stay free to use the adapter");
    assert_eq!(rdma(node()), ["lo", "-", "-"]);
}

#[test]
fn frameworks_get_the_interface_that_reaches_the_peers() {
    let rig = Rig::new("image-busybox");
    // The default route leads into a bridge, whose name begins like the real interface's.
    let script = "ip link add eth00 type bridge && ip addr add 192.0.2.1/24 dev eth00 && ip link set eth00 up \
        && ip route replace default dev eth00 && exec trainit --hosts=a,b -- \
        sh -c 'echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME $UCX_NET_DEVICES.'";
    let start = |name: &str| {
        let node = rig
            .node(name)
            .options(["--cap-add=NET_ADMIN".into(), format!("--add-host={name}:127.0.1.1")]);
        node.entrypoint("sh").args(["-c", script]).start()
    };
    for node in ["a", "b"].map(start) {
        node.wait().assert_success().assert_stdout_has("=eth0 eth0 eth0.");
    }
}
