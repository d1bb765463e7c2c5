//! JAX, TensorFlow and PaddlePaddle.

use crate::support::{free_ports, need};
use crate::{assert_learned, assert_trained_together, in_examples, run, weights};

fn trains_on_two_nodes(framework: &str, args: &str) {
    let prefix = need(framework);
    let finished = run(&mut in_examples(&prefix, &format!("local -n 2 {args}")));
    assert_trained_together(&finished.assert_success().stdout, 2);
}

#[test]
fn jax_trains_on_two_nodes() {
    trains_on_two_nodes("jax", "-- python jax_data_parallel.py");
}

#[test]
#[ignore = "heavy: installs PaddlePaddle"]
fn paddle_trains_collectively() {
    trains_on_two_nodes("paddle3", "--framework paddle -- python paddle_collective.py");
}

#[test]
#[ignore = "heavy: installs TensorFlow"]
fn tensorflow_trains_on_mirrored_workers() {
    trains_on_two_nodes("tensorflow", "--framework tensorflow -- python tf_multi_worker.py");
}

/// The workers and the server never return, so the job ends only if trainit stops them.
#[test]
#[ignore = "heavy: installs TensorFlow"]
fn tensorflow_trains_with_a_parameter_server() {
    let prefix = need("tensorflow");
    let port = free_ports(5);
    let args = format!("-f parameter-server.yaml --gang-port {port} --base-port {}", port + 1);
    let finished = run(&mut in_examples(&prefix, &args));
    assert_learned(&weights(&finished.assert_success().stdout, "variables on /job:ps"));
}
