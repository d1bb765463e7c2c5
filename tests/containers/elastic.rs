//! Containers come and go while a job runs.

use crate::job::{Job, LEADER, WORKER};
use crate::support::{Finished, Node, NodeSpec, Rig, Signal, need, repo};

const SPARE: &str = "node-c";

for_each_launcher![a_spare_takes_a_killed_nodes_place, a_short_cut_leaves_the_ranks_alone];

fn with_spare(job: &Job, name: &str) -> NodeSpec {
    job.node(name).env("TRAINIT_HOSTS", format!("{LEADER},{WORKER},{SPARE}"))
}

/// Under `mpi` the ranks all-reduce through mpi4py.
fn a_spare_takes_a_killed_nodes_place(job: Job) {
    let job = job.set("--nnodes=2:2");
    let [leader, worker] = job.train(with_spare);
    let spare = with_spare(&job, SPARE).start();
    spare.wait_for("this node is a spare");
    worker.kill();
    let nodes = [leader, spare];
    job.wait_until_training(&nodes);
    for end in job.assert_succeeds(&nodes) {
        end.assert_stderr_has("attempt 1 has 2 nodes: lost node node-b: its connection closed");
        end.assert_stderr_has("node-c comes in with node rank 1").assert_lacks("restart");
    }
}

/// TCP's own next try would come after 12.8 s.
fn a_short_cut_leaves_the_ranks_alone(job: Job) {
    let job = job.set("--peer-timeout=12s");
    let nodes = job.train(Job::node);
    nodes[1].cut_off_for(7);
    // A link that has not come back both ways is given up by then.
    std::thread::sleep(std::time::Duration::from_secs(6));
    for end in job.assert_succeeds(&nodes) {
        end.assert_lacks("attempt 1").assert_lacks("stopping");
    }
}

#[test]
fn a_node_that_is_cut_off_kills_its_ranks_before_the_job_goes_on_and_comes_back() {
    let rig = Rig::new("image-busybox");
    // The ranks ignore SIGTERM on the node that is cut off, and write for as long as they live.
    let script = "[ $(hostname) = b ] && [ $TRAINIT_ATTEMPT = 0 ] && trap '' TERM
        echo size $WORLD_SIZE; until [ -e /shared/end ]; do echo $TRAINIT_ATTEMPT >>/shared/beats; sleep 0.02; done";
    let [a, b] = ["a", "b"].map(|name| {
        let options = ["--leader=a", "--nnodes=1:2", "--peer-timeout=3s"];
        rig.node(name).args(options).args(["--", "sh", "-c", script]).start()
    });
    b.wait_for("size 2");
    b.cut_off();
    a.wait_for("size 1");
    b.wait_for("the job may go on without this node");
    b.reconnect();
    b.wait_for_count("size 2", 2);
    rig.write("end", "");
    [a, b].iter().for_each(|node| _ = node.wait().assert_success());
    let beats = std::fs::read_to_string(rig.shared().join("beats")).unwrap();
    assert!(beats.lines().is_sorted(), "attempts overlapped");
}

#[test]
fn a_leader_that_comes_back_at_another_address_is_found_before_the_peer_timeout() {
    let rig = Rig::new("image-busybox");
    let node = |name: &str| {
        let options = ["--leader=chief", "--nnodes=2:2", "--peer-timeout=1h"];
        let script = "echo up; [ $TRAINIT_ATTEMPT = 1 ] || exec sleep 600";
        rig.node(name).args(options).args(["--", "sh", "-c", script])
    };
    let leads = ["--network-alias=chief", "--env=TRAINIT_NODE_RANK=0"];
    let (first, worker) = (node("a").options(leads).start(), node("b").start());
    worker.wait_for("] up");
    first.cut_off();
    first.kill();
    let second = node("c").options(leads).start();
    for node in [second, worker] {
        node.wait().assert_success().assert_stderr_has("the leader is back");
    }
}

#[test]
fn a_module_that_opens_a_gpu_is_not_imported_ahead() {
    let rig = Rig::new("image-mpi");
    rig.write(
        "lib/eager.py",
        "import os\nprint('eager in', os.environ['RANK'])\ngpu = open('/dev/nvidia0', 'w')",
    );
    rig.write("job/train.py", "import sys\nprint('ahead:', [it in sys.modules for it in ('numpy', 'eager')])\nimport eager");
    let node = rig.node("a").env("PYTHONPATH", "/shared/lib");
    let options = ["--nproc-per-node=1", "--preload=numpy,eager"];
    let end = node.args(options).args(["--", "python3", "/shared/job/train.py"]).start().wait();
    end.assert_success().assert_stdout_has("ahead: [True, False]");
    end.assert_stderr_has("`eager` is left to the script: importing it opens /dev/nvidia0");
    assert_eq!(end.stdout.matches("eager in 0").count(), 1, "{end}");
}

#[test]
fn preloaded_mpi_ranks_form_one_job() {
    let rig = Rig::new("image-mpi");
    let script = "import sys\nahead = 'numpy' in sys.modules\nimport numpy\nfrom mpi4py import MPI\nimport os\n\
        print('attempt', os.environ['TRAINIT_ATTEMPT'], 'sum', MPI.COMM_WORLD.allreduce(1), ahead)";
    rig.write("train.py", script);
    let nodes = ["a", "b"].map(|name| {
        let options = ["--hosts=a,b", "--launcher=mpi", "--nproc-per-node=2", "--preload=auto"];
        rig.node(name).args(options).args(["--", "python3", "/shared/train.py"]).start()
    });
    for end in nodes.iter().map(|node| node.wait()) {
        end.assert_success().assert_stderr_has("importing it starts MPI");
        assert_eq!(end.stdout.matches("attempt 0 sum 4 True").count(), 2, "{end}");
    }
}

fn weights(end: &Finished) -> f64 {
    let line = end.stdout.lines().rfind(|line| line.contains("ends at step 400 with weights"));
    line.unwrap_or_else(|| panic!("{end}")).rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "heavy: PyTorch in five containers"]
fn ddp_goes_from_three_nodes_to_a_spare_to_two_and_back_to_three() {
    let (rig, torch) = (Rig::new("image-base"), need("torch"));
    let machine = |name: &str| {
        let node = rig.node(name).with_prefix(&torch).mount(repo("examples/elastic"), "/example");
        node.option("--workdir=/job")
    };
    let start = |name: &str| -> Node {
        let options =
            ["--leader=a", "--nnodes=2:3", "--checkpoint=out=/shared/store", "--preload=auto"];
        machine(name).args(options).args(["--", "python", "/example/train.py"]).start()
    };
    let [a, b, c] = ["a", "b", "c"].map(start);
    a.wait_for("rank 0 of 3 starts after step 0");
    let d = start("d");
    d.wait_for("this node is a spare");
    a.wait_for("is safe at");

    b.kill();
    assert!(!d.wait_for("of 3 starts after step").ends_with(" 0"), "{}", *d);

    c.signal(Signal::SIGTERM);
    c.wait().assert_code(143);
    let resumed = a.wait_for("rank 0 of 2 starts after step");
    let step = resumed.rsplit(' ').next().unwrap();
    a.wait_for(&format!("rank 0 of 3 ends at step {step} "));

    let e = start("e");
    e.wait_for("rank 2 of 3 starts after step");
    let ends = [a, d, e].map(|node| node.wait());
    let alone = ["--nproc-per-node=1", "--", "python", "/example/train.py", "--pause=0"];
    let unbroken = weights(machine("alone").args(alone).start().wait().assert_success());
    for end in &ends {
        end.assert_success().assert_stdout_has("of 3 ends at step 400").assert_lacks("restart 1");
        assert!((weights(end) - unbroken).abs() < 1e-3, "{} against {unbroken}", weights(end));
    }
    ends[0].assert_stderr_has("attempt 3 has 3 nodes, after 2");
}
