"""Fits a line, with the data split among MPI ranks. An ordinary SageMaker script."""

import argparse
import os
from pathlib import Path

import numpy as np
from mpi4py import MPI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()

world = MPI.COMM_WORLD
inputs = np.random.default_rng(world.rank).normal(size=(256, 2))
targets = inputs @ [2.0, -3.0]
weights = np.zeros(2)
for step in range(args.steps):
    errors = inputs @ weights - targets
    if not np.abs(errors).max() < 1e6:
        raise FloatingPointError(f"diverged at step {step}")
    weights -= args.lr * world.allreduce(inputs.T @ errors / len(errors)) / world.size

print(f"rank {world.rank} of {world.size} on {os.environ['SM_CURRENT_HOST']}: {weights.round(3)}")
if world.rank == 0:
    np.savetxt(Path(os.environ["SM_MODEL_DIR"], "weights.txt"), weights, "%.3f")
