//! The report names the resource behind a failure, and reaches the places that platforms show.

use crate::job::{Job, WORKER, assert_fails};
use crate::support::Rig;

for_each_launcher![the_memory_limit_is_named, every_nodes_termination_log_has_the_cause];

fn the_memory_limit_is_named(job: Job) {
    let nodes =
        job.train(|job, name| job.node(name).options(["--memory=300m", "--memory-swap=300m"]));
    job.order(3, "hoard = [b'x' * 2**24 for _ in range(64)]");
    for node in &nodes {
        assert_fails(node, 137, &["rank 3", WORKER, "memory limit"]);
    }
}

fn every_nodes_termination_log_has_the_cause(job: Job) {
    let nodes = job.train(|job, name| {
        // As the kubelet does it.
        let log = job.rig.write(&format!("{name}.log"), "");
        let node = job.node(name).env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        node.option(format!("--volume={}:/dev/termination-log", log.display()))
    });
    job.order(2, "print('noise ' * 5000, file=sys.stderr); die(9)");
    for node in &nodes {
        node.wait().assert_code(9);
        let log = job.rig.shared().join(format!("{}.log", node.name));
        let log = std::fs::read_to_string(log).unwrap();
        for part in ["rank 2", WORKER, "code 9", "the loss is NaN"] {
            assert!(log.contains(part), "{}'s log lacks {part:?}: {log}", node.name);
        }
        assert!(log.len() <= 4096, "Kubernetes would cut {} bytes", log.len());
    }
}

#[test]
fn a_small_dev_shm_is_named_before_the_launch_and_after_a_bus_error() {
    let job = Job::new("process", "image-mpi");
    let nodes = job.train(|job, name| job.node(name).option("--shm-size=4m"));
    assert!(nodes[1].wait_for("/dev/shm").contains("warning"));
    let share_a_batch = "from multiprocessing.shared_memory import SharedMemory\n\
                         batch = SharedMemory(create=True, size=2**25)\n\
                         batch.buf[:] = bytes(2**25)";
    job.order(3, share_a_batch);
    for node in &nodes {
        assert_fails(node, 135, &["rank 3", "SIGBUS", "/dev/shm", "--shm-size"]);
    }
}

#[test]
fn a_full_disk_is_named() {
    let job = Job::new("process", "image-mpi");
    let nodes =
        job.train(|job, name| job.node(name).options(["--tmpfs=/work:size=1m", "--workdir=/work"]));
    // Like torch.save, it does not pass on the system's own words.
    job.order(3, "os.system('head -c 2000000 /dev/zero >model 2>/dev/null'); die(1)");
    for node in &nodes {
        assert_fails(node, 1, &["rank 3", "/work", "full"]);
    }
}

#[test]
fn an_ordinary_failure_is_not_put_down_to_a_resource() {
    let rig = Rig::new("image-busybox");
    let node = rig.node("a").options(["--memory=300m", "--shm-size=4m"]);
    let node = node.args(["--nproc-per-node=2", "--", "sh", "-c", "exit 5"]).start();
    let end = assert_fails(&node, 5, &["code 5"]);
    for resource in ["memory", "/dev/shm", "full"] {
        assert!(!crate::job::verdict(&end).contains(resource), "{end}");
    }
}
