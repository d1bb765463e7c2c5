//! A real framework's sharded checkpoint, from nodes with disks of their own to others, through S3.

use std::time::Duration;

use crate::kit::Scratch;
use crate::s3::Minio;
use crate::support::{Process, free_ports, need, path_with, repo};

#[test]
fn a_sharded_torch_checkpoint_loads_on_new_nodes() {
    let (s, torch) = (Scratch::new(), need("torch"));
    let minio = Minio::start(&s);
    let job = |action: &str, option: &str| {
        let port = free_ports(2);
        let nodes = [0, 1].map(|rank| {
            let disk = s.path(&format!("{action}{rank}"));
            std::fs::create_dir(&disk).unwrap();
            let mut node = s.trainit();
            node.current_dir(disk).env("PATH", path_with(&torch));
            node.args(["--hosts=127.0.0.1,127.0.0.2", &format!("--node-rank={rank}"), option]);
            node.args([format!("--gang-port={port}"), format!("--base-port={}", port + 1)]);
            node.args(["--", "python"]).arg(repo("tests/data/programs/sharded.py"));
            // The first import compiles PyTorch's byte code.
            Process::spawn(minio.aim(node.args([action, "out/step1"])))
                .deadline(Duration::from_secs(600))
        });
        nodes.map(|node| node.wait().assert_success().stdout.clone())
    };
    job("save", "--output=out=s3://bucket/run");
    assert_eq!(s.files("save0/out"), "step1/.metadata step1/__0_0.distcp");
    assert_eq!(s.files("save1/out"), "step1/__1_0.distcp");
    for printed in job("load", "--data=out=s3://bucket/run") {
        assert!(printed.contains("equal: True"), "{printed}");
    }
}
