"""A small click-through model on parameter servers, for PaddlePaddle 2.6.

It takes the flags of PaddleCloud's start script and knows nothing of trainit.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

SLOTS = ["user", "advert", "site"]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train_data_path", type=Path, required=True)
    parser.add_argument("--test_data_path", type=Path, required=True)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--embedding_size", type=int, default=8)
    parser.add_argument("--num_passes", type=int, default=5)
    parser.add_argument("--sparse_feature_dim", type=int, default=1000)
    parser.add_argument("--async_mode", action="store_true", help="the only mode of this model")
    parser.add_argument("--is_local", type=int, choices=[0], required=True)
    parser.add_argument("--cloud_train", type=int, choices=[1], required=True)
    parser.add_argument("--role", choices=["pserver", "trainer"], required=True)
    parser.add_argument("--endpoints", type=lambda text: text.split(","), required=True)
    parser.add_argument("--current_endpoint", required=True)
    parser.add_argument("--trainer_id", type=int, required=True)
    parser.add_argument("--trainers", type=int, required=True)
    return parser.parse_args()


def join_cluster(args: argparse.Namespace) -> None:
    is_server = args.role == "pserver"
    role = fleet.UserDefinedRoleMaker(
        role=fleet.Role.SERVER if is_server else fleet.Role.WORKER,
        current_id=args.endpoints.index(args.current_endpoint) if is_server else args.trainer_id,
        worker_num=args.trainers,
        server_endpoints=args.endpoints,
    )
    fleet.init(role)


def build_model(args: argparse.Namespace) -> tuple[list[Any], Any]:
    """Returns the inputs, in the order of a line's slots, and the loss."""
    ids = [paddle.static.data(name, [None, 1], "int64") for name in SLOTS]
    click = paddle.static.data("click", [None, 1], "int64")
    size = [args.sparse_feature_dim, args.embedding_size]
    table = paddle.ParamAttr("table", initializer=paddle.nn.initializer.Uniform(-0.1, 0.1))
    vectors = [paddle.static.nn.embedding(slot, size, True, param_attr=table) for slot in ids]
    flat = paddle.concat([paddle.reshape(v, [-1, args.embedding_size]) for v in vectors], axis=1)
    logits = paddle.static.nn.fc(paddle.static.nn.fc(flat, 16, activation="relu"), 2)
    return [*ids, click], paddle.nn.functional.cross_entropy(logits, click)


def main() -> None:
    args = parse_args()
    paddle.enable_static()
    join_cluster(args)
    inputs, loss = build_model(args)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    fleet.distributed_optimizer(paddle.optimizer.Adam(0.01), strategy).minimize(loss)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    program = paddle.static.default_main_program()

    with tempfile.NamedTemporaryFile("w") as share:
        lines = args.train_data_path.read_text().splitlines(keepends=True)
        share.writelines(lines[args.trainer_id :: args.trainers])
        share.flush()
        dataset = paddle.distributed.QueueDataset()
        dataset.init(batch_size=args.batch_size, thread_num=1, use_var=inputs, pipe_command="cat")
        dataset.set_filelist([share.name])
        for _ in range(args.num_passes):
            executor.train_from_dataset(program, dataset)

    rows = np.loadtxt(args.test_data_path, dtype=np.int64)[:, 1::2]
    feed = {slot.name: rows[:, [i]] for i, slot in enumerate(inputs)}
    (test_loss,) = executor.run(program.clone(for_test=True), feed, [loss], use_prune=True)
    print(f"trainer {args.trainer_id} test loss {float(test_loss):.4f}")
    fleet.stop_worker()


if __name__ == "__main__":
    main()
