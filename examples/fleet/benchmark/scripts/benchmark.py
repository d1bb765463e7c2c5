"""Measures training throughput, with the cluster flags and the output of tf_cnn_benchmarks."""

import argparse
import time
from pathlib import Path
from typing import Any

import convnet
import tensorflow.compat.v1 as tf
from tensorflow.python.client import timeline

WARMUP_BATCHES = 3


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job_name", choices=["ps", "worker", "controller"])
    parser.add_argument("--task_index", type=int, default=0)
    parser.add_argument("--ps_hosts", default="")
    parser.add_argument("--worker_hosts", default="")
    parser.add_argument("--variable_update", default="parameter_server")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--num_batches", type=int, default=100)
    parser.add_argument("--trace_file", type=Path)
    parser.add_argument("--graph_file", type=Path)
    return parser.parse_args()


def measure(session: Any, step: Any, images_per_step: int, flags: argparse.Namespace) -> None:
    for _ in range(WARMUP_BATCHES):
        session.run(step)
    start = time.perf_counter()
    for _ in range(flags.num_batches):
        session.run(step)
    rate = flags.num_batches * images_per_step / (time.perf_counter() - start)
    print(f"total images/sec: {rate:.2f}")
    if flags.trace_file:
        metadata = tf.RunMetadata()
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        session.run(step, options=options, run_metadata=metadata)
        trace = timeline.Timeline(metadata.step_stats)
        flags.trace_file.write_text(trace.generate_chrome_trace_format())
    if flags.graph_file:
        flags.graph_file.write_text(str(session.graph_def))


def train_on(devices: list[str], target: str, flags: argparse.Namespace) -> None:
    """One client: each device takes a batch, and their gradients are summed."""
    losses = []
    for device in devices:
        with tf.device(device):
            losses.append(convnet.loss(flags.batch_size))
    optimizer = tf.train.GradientDescentOptimizer(0.01)
    step = optimizer.minimize(tf.add_n(losses), colocate_gradients_with_ops=True)
    with tf.Session(target) as session:
        session.run(tf.global_variables_initializer())
        measure(session, step, flags.batch_size * len(devices), flags)


def train_with_servers(server: Any, cluster: Any, config: Any, flags: argparse.Namespace) -> None:
    """Each worker is a client of its own, and the variables live on the servers."""
    me = f"/job:worker/task:{flags.task_index}"
    with tf.device(tf.train.replica_device_setter(worker_device=me, cluster=cluster)):
        step = tf.train.GradientDescentOptimizer(0.01).minimize(convnet.loss(flags.batch_size))
    missing = tf.report_uninitialized_variables()
    with tf.Session(server.target, config=config) as session:
        if flags.task_index == 0:
            session.run(tf.global_variables_initializer())
        while len(session.run(missing)):
            time.sleep(0.1)
        measure(session, step, flags.batch_size, flags)


def main() -> None:
    flags = parse_flags()
    tf.disable_eager_execution()
    workers = flags.worker_hosts.split(",")
    if flags.job_name is None:
        return train_on([""], "", flags)
    if flags.job_name == "controller":
        devices = [f"/job:worker/task:{index}" for index in range(len(workers))]
        return train_on(devices, f"grpc://{workers[0]}", flags)

    servers = {"ps": flags.ps_hosts.split(",")} if flags.ps_hosts else {}
    cluster = tf.train.ClusterSpec({"worker": workers, **servers})
    # A worker that has finished is gone, so the others must not depend on it.
    visible = ["/job:ps", f"/job:{flags.job_name}/task:{flags.task_index}"] if servers else []
    config = tf.ConfigProto(device_filters=visible)
    server = tf.distribute.Server(cluster, flags.job_name, flags.task_index, config=config)
    if flags.job_name == "ps" or flags.variable_update == "distributed_all_reduce":
        server.join()
    else:
        train_with_servers(server, cluster, config, flags)


if __name__ == "__main__":
    main()
