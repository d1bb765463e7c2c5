//! Shared downloads between containers, from a real S3 server whose interface counts its bytes.

use crate::support::{Node, NodeSpec, Random, Rig, TRAINIT, need, wait_until};

const KEY: &str = "minio-test-key";
/// What each rank runs.
const LIST: &str = "cd /data && find . -type f ! -name '.trainit*' | sort | xargs cat | cksum";

struct Site {
    rig: Rig,
    store: Node,
    size: f64,
    /// What `LIST` prints for the whole set.
    sum: String,
}

fn with_keys(node: NodeSpec) -> NodeSpec {
    let node = node.env("AWS_ACCESS_KEY_ID", KEY).env("AWS_SECRET_ACCESS_KEY", KEY);
    node.env("AWS_REGION", "us-east-1").env("AWS_ENDPOINT_URL", "http://store:9000")
}

/// A command that limits what its container sends.
fn limit(megabits: u32) -> String {
    format!("tc qdisc replace dev eth0 root tbf rate {megabits}mbit burst 256kb latency 200ms")
}

impl Site {
    /// The set has a large file, an archive and small files.
    fn new(mib: usize) -> Self {
        let (rig, mut random) = (Rig::new("image-shaping"), Random(5));
        rig.write("set/large", random.bytes((1 << 20) + 1).repeat(mib / 2));
        rig.write("packed/inner", random.bytes((1 << 20) + 1).repeat(mib / 2));
        (0..100)
            .for_each(|at| drop(rig.write(&format!("set/small/{at}"), random.bytes(4000 + at))));
        let store = with_keys(rig.node("store"))
            .with_prefix(&need("minio"))
            .env("MINIO_ROOT_USER", KEY)
            .env("MINIO_ROOT_PASSWORD", KEY)
            .env("S3_ENDPOINT_URL", "http://127.0.0.1:9000")
            .options(
                ["UPDATE", "CALLHOME_ENABLE", "BROWSER"].map(|it| format!("--env=MINIO_{it}=off")),
            )
            .options(["--cap-add=NET_ADMIN", "--tmpfs=/disk", "--env=CI=true"])
            .entrypoint("minio")
            .args(["server", "/disk"])
            .start();
        let make = ["s5cmd", "--retry-count=0", "mb", "s3://bucket"];
        wait_until("MinIO has made the bucket", || store.exec(make).code == 0);
        let fill = format!(
            "cp -r /shared/set /data; tar -cC /shared/packed inner | gzip -1 >/data/packed.tar.gz
             s5cmd --log error cp /data/ s3://bucket/set/; du -sb /data | cut -f1
             rm /data/packed.tar.gz; cp /shared/packed/inner /data; {LIST}"
        );
        let filled = store.exec(["sh", "-ec", &fill]).assert_success().stdout.clone();
        let (size, sum) = filled.split_once('\n').unwrap();
        Self { size: size.parse().unwrap(), sum: sum.trim().into(), rig, store }
    }

    fn copies_sent(&self) -> f64 {
        let sent = self.store.exec(["cat", "/sys/class/net/eth0/statistics/tx_bytes"]);
        sent.assert_success().stdout.trim().parse::<f64>().unwrap() / self.size
    }

    /// The node runs `before` first.
    fn start(&self, rank: usize, nodes: usize, before: &str) -> Node {
        let hosts = Vec::from_iter((0..nodes).map(|rank| format!("n{rank}"))).join(",");
        let options = "--max-restarts=1 --log-level=debug --data /data=s3://bucket/set";
        let command = format!("{before}\nexec {TRAINIT} --hosts={hosts} {options} -- sh -c \"$0\"");
        with_keys(self.rig.node(&format!("n{rank}")))
            .env("TRAINIT_TOKEN", "a-token-for-this-test")
            .option("--cap-add=NET_ADMIN")
            .entrypoint("sh")
            .args(["-ec", &command, LIST])
            .start()
    }

    /// In this order in the line.
    fn start_in_turn(&self, rank: usize, nodes: usize, before: &str) -> Node {
        let node = self.start(rank, nodes, before);
        node.wait_for("stands in line");
        node
    }

    #[track_caller]
    fn assert_all_have_it(&self, nodes: &[Node]) {
        for node in nodes {
            node.wait().assert_success().assert_stdout_has(&self.sum);
        }
    }
}

fn take_about_one_copy(nodes: usize) {
    let site = Site::new(32);
    site.store.exec(limit(100).split(' ')).assert_success();
    let nodes = Vec::from_iter((0..nodes).map(|rank| site.start(rank, nodes, "")));
    site.assert_all_have_it(&nodes);
    let copies = site.copies_sent();
    assert!((1.0..=1.25).contains(&copies), "the store sent {copies} copies");
}

#[test]
fn eight_nodes_take_about_one_copy() {
    take_about_one_copy(8);
}

#[test]
#[ignore = "it starts 33 containers"]
fn thirty_two_nodes_take_about_one_copy() {
    take_about_one_copy(32);
}

#[test]
fn a_node_behind_a_firewall_is_done_without() {
    let site = Site::new(4);
    // Only the control port's answers get out, and what goes to the store.
    let firewall = format!(
        "ip rule add pref 1 sport 29300 lookup main; ip rule add pref 2 to {} lookup main
         ip rule add pref 3 to {} blackhole",
        site.rig.address("store"),
        site.rig.address("n1"),
    );
    let nodes = [site.start_in_turn(0, 2, &firewall), site.start(1, 2, "")];
    site.assert_all_have_it(&nodes);
    nodes[1].wait_for("cannot get data from node n0");
    assert!(site.copies_sent() >= 2.0);
}

#[test]
#[ignore = "it waits for slow links"]
fn a_slow_node_is_passed_over() {
    for slow in [0, 1] {
        let site = Site::new(64);
        site.store.exec(limit(200).split(' ')).assert_success();
        let before = |rank| if rank == slow { limit(2) } else { String::new() };
        let nodes = [0, 1, 2].map(|rank| site.start_in_turn(rank, 3, &before(rank)));
        // At its pace the set would take over four minutes, which is past every deadline here.
        nodes[slow + 1].wait_for(&format!("node n{slow} passes data on slowly"));
        site.assert_all_have_it(&nodes);
    }
}

#[test]
#[ignore = "it waits for slow links"]
fn a_killed_node_costs_no_second_copy_and_its_replacement_none() {
    let site = Site::new(64);
    site.store.exec(limit(40).split(' ')).assert_success();
    let [leader, killed, last] = [0, 1, 2].map(|rank| site.start_in_turn(rank, 3, ""));
    killed.kill();
    assert!(!killed.stderr().contains("fetched"), "it was killed too late");
    drop(killed);
    last.wait_for("fetched");
    let nodes = [leader, site.start(1, 3, ""), last];
    site.assert_all_have_it(&nodes);
    assert!(site.copies_sent() <= 1.25, "the store sent {} copies", site.copies_sent());
}
