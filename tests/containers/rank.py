"""A stand-in for a training program that fails on request. scripts/reliability runs it too.

It takes steps, each with an all-reduce, until /shared/finish exists. A rank runs and removes the
Python code that appears in /shared/order-RANK.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from array import array
from pathlib import Path

SHARED = Path("/shared")
STEP = 0.05

parser = argparse.ArgumentParser()
parser.add_argument("--collective", choices=["none", "mpi", "gloo"], default="none")
parser.add_argument("--checkpoint", type=int, help="on SIGTERM, save for this many seconds")
parser.add_argument("--stray", action="store_true", help="leave a daemon behind")
args = parser.parse_args()


def poll(is_done):
    """A blocking collective would burn a core and keep Python from running signal handlers."""
    while not is_done():
        time.sleep(STEP / 2)


if args.collective == "mpi":
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

    def total(value):
        cell = array("i", [value])
        poll(MPI.COMM_WORLD.Iallreduce(MPI.IN_PLACE, cell).Test)
        return cell[0]

elif args.collective == "gloo":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    def total(value):
        cell = torch.tensor([value])
        work = dist.all_reduce(cell, async_op=True)
        poll(work.is_completed)
        work.wait()
        return int(cell)

else:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def total(value):
        return value * size


def say(text):
    os.write(1, f"{text}\n".encode())


def die(code=None):
    """Ends at once, with a code or by SIGKILL, and records when."""
    print("the loss is NaN", file=sys.stderr, flush=True)
    (SHARED / "died").write_text(str(time.time()))
    if code is None:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(code)


def save(*_):
    """Each SIGTERM leaves a line, so a second one shows."""
    with open(SHARED / f"checkpoint-{rank}", "a", buffering=1) as checkpoint:
        checkpoint.write("begun\n")
        time.sleep(args.checkpoint)
        checkpoint.write("whole\n")
    os._exit(0)


if args.checkpoint is not None:
    signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: say(f"rank {rank} was warned"))
if args.stray:
    subprocess.run(["setsid", "--fork", "sleep", "1000"], check=True)

assert total(1) == size
say(f"rank {rank} of {size} trains, attempt {os.environ.get('TRAINIT_ATTEMPT')}")
(SHARED / f"training-{rank}").touch()
order = SHARED / f"order-{rank}"
while total(int((SHARED / "finish").exists())) < size:
    if order.exists():
        code = order.read_text()
        order.unlink()
        exec(code)
    time.sleep(STEP)
say(f"rank {rank} finished")
if args.collective == "gloo":
    # Gloo's threads can abort Python as it exits.
    dist.destroy_process_group()
