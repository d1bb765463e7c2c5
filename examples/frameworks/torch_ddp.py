"""Linear regression with DistributedDataParallel, as written for torchrun."""

import sys

import torch
import torch.distributed as dist

# The optimizer imports this too. Done after init_process_group(), that keeps the group alive for
# good, and Gloo's threads can then abort Python as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel


def train() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    x = torch.randn(64, 3)
    y = x @ torch.tensor([[1.0], [-2.0], [3.0]]) + 0.1 * torch.randn(64, 1)

    linear = torch.nn.Linear(3, 1, bias=False)
    model = DistributedDataParallel(linear)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()

    weights = " ".join(f"{weight:.5f}" for weight in linear.weight.flatten().tolist())
    # One write: torchrun's ranks share an unbuffered stream, where print() sends the newline apart.
    sys.stdout.write(f"rank {rank} of {size}: weights {weights}\n")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.barrier()
    dist.destroy_process_group()
