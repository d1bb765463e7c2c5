"""The training script of the restart suite: a small GPT-2 under DDP, which may crash once."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel


def say(event: str) -> None:
    os.write(1, f"{event} {time.time()}\n".encode())


def main(crashed: Path, seconds_to_crash: float) -> None:
    say("started")
    is_restart = crashed.exists()
    dist.init_process_group("gloo")
    config = GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=100, n_positions=16)
    model = DistributedDataParallel(GPT2LMHeadModel(config))
    optimizer = torch.optim.AdamW(model.parameters())
    first: float | None = None
    while True:
        tokens = torch.randint(100, (4, 16))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if first is None:
            first = time.time()
            say("resumed" if is_restart else "training")
        if dist.get_rank() == 1 and not is_restart and time.time() > first + seconds_to_crash:
            crashed.touch()
            say("crashing")
            os._exit(1)
        # Stands in for a GPU's share of the step, during which the processor is free.
        time.sleep(0.05)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
