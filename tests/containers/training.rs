//! The main job: data from HDFS, then mpi4py on four ranks in two containers, over the image's sshd.

use crate::job::assert_fails;
use crate::support::{Finished, Node, NodeSpec, Rig, need, repo};

const HOSTS: [&str; 2] = ["algo-1", "algo-2"];
const TRAIN: [&str; 2] = ["python3", "/example/train.py"];
/// Rank 3 leaves while the others wait for it in their first all-reduce.
const FAIL: &str = "import os, runpy; from mpi4py import MPI
if MPI.COMM_WORLD.rank == 3: os._exit(3)
runpy.run_path('/example/train.py', run_name='__main__')";

fn sagemaker(_: &Rig, node: NodeSpec, index: usize) -> NodeSpec {
    node.env("SM_HOSTS", r#"["algo-1","algo-2"]"#)
        .env("SM_CURRENT_HOST", HOSTS[index])
        .args(["--data=hdfs://hdfs:8020/data"])
}

fn paddlecloud(rig: &Rig, node: NodeSpec, index: usize) -> NodeSpec {
    let addresses = HOSTS.map(|host| rig.address(host).to_string());
    node.env("TRAINING_ROLE", "TRAINER")
        .env("PADDLE_IS_LOCAL", 0)
        .env("POD_IP", &addresses[index])
        .env("PADDLE_TRAINERS", addresses.join(","))
        .env("PADDLE_TRAINERS_NUM", 2)
        .env("PADDLE_TRAINER_ID", index)
        .env("NEED_CUSTOM_DOWNLOAD", 1)
        .env("DATA_FS_NAME", "hdfs://hdfs:8020")
        .env("DATA_FS_UGI", "reader,not-for-logs")
        .env("TRAIN_DATA_HDFS", "/data")
}

fn losses(end: &Finished) -> Vec<f64> {
    end.stdout.lines().filter_map(|line| line.split_once(" loss ")?.1.parse().ok()).collect()
}

/// One test, since HDFS takes longer to start than all the jobs take to run.
#[test]
fn each_platform_trains_from_hdfs_to_the_loss_of_one_process() {
    let (rig, digits) = (Rig::new("image-mpi"), need("digits"));
    let _hdfs = rig.hdfs(&digits.join("parts"));
    let node =
        |name| rig.node(name).mount(repo("examples/digits"), "/example").option("--workdir=/job");

    let alone = node("alone").mount(digits.join("data"), "/job/data").entrypoint(TRAIN[0]);
    let expected = losses(alone.args([TRAIN[1]]).start().wait().assert_success());
    assert!(expected.len() == 11 && expected[10] < expected[0] / 10.0, "{expected:?}");

    for platform in [sagemaker, paddlecloud] {
        let start = |order: [usize; 2], command: &[&str]| -> [Node; 2] {
            order.map(|index| {
                platform(&rig, node(HOSTS[index]), index)
                    // Both nodes share this machine's cores.
                    .env("OMPI_MCA_mpi_yield_when_idle", 1)
                    .args(["--launcher=mpi", "--nproc-per-node=2", "--"])
                    .args(command.iter().copied())
                    .start()
            })
        };

        let [worker, leader] = start([1, 0], &TRAIN).map(|node| node.wait());
        worker.assert_success().assert_lacks("not-for-logs");
        leader.assert_success().assert_stderr_has("sshd").assert_lacks("not-for-logs");
        let both = format!("{}{}", leader.stdout, worker.stdout);
        assert_eq!(both.matches("of 4 has 375 images").count(), 4, "{both}");
        let reached = losses(&leader);
        let same = expected.iter().zip(&reached).filter(|(a, b)| (*a - *b).abs() < 2e-6).count();
        assert_eq!(same, expected.len(), "{reached:?} against {expected:?}");

        for node in &start([0, 1], &["python3", "-c", FAIL]) {
            assert_fails(node, 3, &["rank 3", "code 3"]);
        }
    }
}
