//! The README's commands, with the binary under test in place of the release build.

use std::process::Command;
use std::time::Duration;

use crate::support::{Finished, Process, binary, free_port, image, need, repo};

fn make(target: &str, variables: &[String]) -> Finished {
    let mut make = Command::new("make");
    make.current_dir(repo("")).arg(target).args(variables).env_remove("MAKEFLAGS");
    make.arg(format!("TRAINIT_BIN={}", binary().display()));
    let end = Process::spawn(&mut make).deadline(Duration::from_secs(1200)).wait();
    end.assert_success().assert_stdout_has("rank 3 of 4 has 375 images");

    let losses =
        end.stdout.lines().filter_map(|line| line.split_once(" loss ")?.1.trim().parse().ok());
    let losses: Vec<f64> = losses.collect();
    assert!(losses.len() == 11 && losses.is_sorted_by(|a, b| a > b), "{end}");
    end
}

#[test]
fn make_demo_prints_a_falling_loss() {
    need("demo-python");
    need("digits");
    make("demo", &[]);
}

#[test]
#[ignore = "heavy: builds the images"]
fn make_demo_cluster_trains_from_hdfs_when_the_base_cannot_be_pulled() {
    image("image-mpi");
    need("hadoop");
    // No registry listens there.
    let base = format!("BASE_IMAGE=127.0.0.1:{}/debian", free_port());
    make("demo-cluster", &[base]).assert_stderr_has("built from Debian's packages");
}
