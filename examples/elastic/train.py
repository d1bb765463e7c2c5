"""A DistributedDataParallel script that learns the same at any size. It calls nothing of trainit."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# Of the whole job, so that neither it nor the learning rate changes with the size.
BATCH = 24
SAVE_EVERY = 20
OUT = Path("out")


def own_share(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The step alone decides the batch, so no sampler has a place to save."""
    inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    inputs = inputs[dist.get_rank() :: dist.get_world_size()]
    return inputs, inputs.sum(dim=1, keepdim=True).sin()


def save(state: dict[str, object], step: int) -> None:
    """One rank writes all of it, so that a job of any size can load it."""
    if dist.get_rank() == 0:
        folder = OUT / f"step-{step}"
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / "state.pt")
        (folder / "DONE").touch()
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--pause", type=float, default=0.05, help="stands in for a larger model")
    options = parser.parse_args()

    # Ranks get a notice at different moments, so they vote on where to stop.
    vote = torch.zeros(1)
    notices: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: notices.append(number))

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    step = 0
    if last := os.environ.get("TRAINIT_RESUME_FROM"):
        state = torch.load(Path(last) / "state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    parallel, size = DistributedDataParallel(model), dist.get_world_size()
    print(f"rank {dist.get_rank()} of {size} starts after step {step}")

    while step < options.steps and not vote.item():
        step += 1
        inputs, targets = own_share(step)
        optimizer.zero_grad()
        # DDP averages over the ranks, whose shares need not be equal.
        loss = (parallel(inputs) - targets).square().sum() * size / BATCH
        loss.backward()
        optimizer.step()
        time.sleep(options.pause)
        dist.all_reduce(vote.fill_(len(notices)))
        if vote.item() or step % SAVE_EVERY == 0:
            parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({**parts, "step": step}, step)

    total = sum(float(part.detach().abs().sum()) for part in model.parameters())
    print(f"rank {dist.get_rank()} of {size} ends at step {step} with weights {total:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
