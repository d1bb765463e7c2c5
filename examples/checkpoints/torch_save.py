"""Plain `torch.save`: rank 0 overwrites one file, and every rank loads it if it is there."""

from pathlib import Path

import torch
import torch.distributed as dist

# The optimizer imports this too. Done after init_process_group(), that keeps the group alive for
# good, and Gloo's threads can then abort Python as it exits.
import torch.distributed.nn
import toy
from torch.nn.parallel import DistributedDataParallel

SAVE = Path("out/state.pt")


def train() -> None:
    model = DistributedDataParallel(toy.network())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    done = 0
    if SAVE.exists():
        state = torch.load(SAVE)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]

    for step in range(done + 1, toy.STEPS + 1):
        optimizer.zero_grad()
        toy.loss_at(step, model).backward()
        optimizer.step()
        toy.end_step(step)
        if step % toy.SAVE_EVERY == 0 and dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            SAVE.parent.mkdir(exist_ok=True)
            torch.save(state, SAVE)
    toy.report(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.barrier()
    dist.destroy_process_group()
