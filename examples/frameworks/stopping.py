"""What the examples for Transformers, Accelerate, Lightning and DeepSpeed share."""

import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist

UNTIL_STOPPED = "--until-stopped" in sys.argv
STEPS = 10**6 if UNTIL_STOPPED else 10


class StopRequest:
    """Notes SIGTERM. Ranks get it at different steps, so they agree on where to stop."""

    def __init__(self) -> None:
        self.is_asked = False
        signal.signal(signal.SIGTERM, self.ask)

    def ask(self, *_: object) -> None:
        self.is_asked = True

    def is_agreed(self) -> bool:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        votes = torch.tensor(float(self.is_asked), device=device)
        if dist.is_initialized():
            dist.all_reduce(votes)
        return bool(votes > 0)


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    """Each process draws its own data, so equal weights show that gradients were exchanged."""
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(os.getpid()))
    return inputs, inputs @ torch.tensor([[1.0], [-2.0], [3.0]])


def say(line: str) -> None:
    # One write: a launcher's ranks share a stream, and print() sends the newline apart.
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def say_training(step: int) -> None:
    if step == 3:
        say("training")


def report(rank: int, size: int, model: torch.nn.Module) -> None:
    weights = torch.cat([part.detach().flatten().cpu() for part in model.parameters()])
    say(
        f"rank {rank} of {size}: weights {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}"
    )
