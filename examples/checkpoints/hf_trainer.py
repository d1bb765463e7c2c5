"""The Transformers Trainer: a tiny GPT-2 that keeps two saves, and also saves at SIGTERM."""

import argparse
from typing import Any

import torch
import torch.distributed as dist
import toy
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Progress(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        toy.end_step(state.global_step)


def train(resume: str | None) -> None:
    arguments = TrainingArguments(
        "out",
        max_steps=toy.STEPS,
        save_steps=toy.SAVE_EVERY,
        save_total_limit=2,
        enable_jit_checkpoint=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    torch.manual_seed(0)
    # GPT-2 has dropout, so an exact resume needs each rank's random state.
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (1024, 8))]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Progress()])
    trainer.train(resume_from_checkpoint=resume)
    toy.report(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume_from_checkpoint", help="a save's folder")
    train(parser.parse_args().resume_from_checkpoint)
    dist.barrier()
    dist.destroy_process_group()
