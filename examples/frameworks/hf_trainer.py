"""A tiny GPT-2 under the Transformers Trainer. With --until-stopped it saves at SIGTERM."""

from typing import Any

import torch
import torch.distributed as dist
from stopping import UNTIL_STOPPED, StopRequest, report, say_training
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class SaveAtStop(TrainerCallback):
    def __init__(self) -> None:
        self.stop = StopRequest()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        say_training(state.global_step)
        if self.stop.is_agreed():
            control.should_save = control.should_training_stop = True


def main() -> None:
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    tokens = torch.randint(32, (256, 8), generator=torch.Generator().manual_seed(0))
    arguments = TrainingArguments(
        "checkpoint",
        max_steps=10**6 if UNTIL_STOPPED else 10,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    model = GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in tokens]
    Trainer(model, arguments, train_dataset=data, callbacks=[SaveAtStop()]).train()
    report(arguments.process_index, arguments.world_size, model)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
