"""The model, the data and the progress lines that these examples share."""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist

STEPS = 60
SAVE_EVERY = 4
# A real step takes time, and these would not. The pause leaves you time to kill the job.
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", "1"))


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def loss_at(step: int, model: torch.nn.Module) -> torch.Tensor:
    """The step and the rank decide the batch, so a resumed run sees the same data."""
    seed = step * dist.get_world_size() + dist.get_rank()
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(seed))
    targets = inputs @ torch.tensor([[1.0], [-2.0], [3.0]])
    return torch.nn.functional.mse_loss(model(inputs), targets)


def say(text: str) -> None:
    # One write: a launcher's ranks share a stream, and print() sends the newline apart.
    sys.stdout.write(f"rank {dist.get_rank()}: {text}\n")
    sys.stdout.flush()


def end_step(step: int) -> None:
    say(f"step {step} done")
    time.sleep(STEP_SECONDS)


def report(model: torch.nn.Module) -> None:
    weights = torch.cat([part.detach().flatten() for part in model.parameters()])
    say(f"weights {hashlib.sha256(weights.numpy().tobytes()).hexdigest()}")
