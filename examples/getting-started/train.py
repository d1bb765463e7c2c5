"""Fits a line to data/points.csv and saves out/model.pt. It knows nothing of trainit."""

import csv
from pathlib import Path

import torch
import torch.distributed as dist

# The optimizer imports this too. Done after init_process_group(), that keeps the group alive for
# good, and Gloo's threads can then abort Python as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel


def train() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    with open("data/points.csv") as file:
        points = torch.tensor([[float(x), float(y)] for x, y in csv.reader(file)])
    x, y = points[rank::size].split(1, dim=1)
    print(f"rank {rank} of {size} has {len(x)} points")

    line = torch.nn.Linear(1, 1)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    if rank == 0:
        print(f"y = {line.weight.item():.2f} x + {line.bias.item():.2f}")
        Path("out").mkdir(exist_ok=True)
        torch.save(line.state_dict(), "out/model.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.barrier()
    dist.destroy_process_group()
