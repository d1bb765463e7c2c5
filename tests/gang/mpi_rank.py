"""A rank that ends in the way its first argument names."""

import os
import signal
import sys
import time


def train_until_stopped(seconds_to_save):
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\n"))
    os.write(1, b"training\n")
    while not stops:
        time.sleep(0.05)
    time.sleep(seconds_to_save)
    os.write(1, f"saved after {len(stops)} signal\n".encode())


mode = sys.argv[1]
if mode == "without-mpi":
    train_until_stopped(1)
    sys.exit()

from mpi4py import MPI  # noqa: E402

world = MPI.COMM_WORLD
total = world.allreduce(world.rank)
if mode == "succeed":
    assert sys.argv[2:] == [str(world.rank), os.environ["ODD-NAME"]], sys.argv
    assert os.environ["RANK"] == str(world.rank)
    assert os.path.isdir("run dir")
    neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
    print(f"sum {total}, node {os.environ['NODE']}, {neighbours} on this machine")
elif mode == "checkpoint":
    # Rank 0 leaves at once and without finalising, which makes a bare mpirun kill the rest.
    train_until_stopped(2.5 if world.rank else 0)
    os._exit(0)
elif mode == "outlast":
    train_until_stopped(2.5)
elif world.rank != 3:
    world.barrier()
elif mode == "abort":
    world.Abort(3)
elif mode == "abort-and-linger":
    world.Abort(3)
    time.sleep(60)
else:
    os._exit(0 if mode == "vanish" else 3)
