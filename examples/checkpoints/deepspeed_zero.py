"""DeepSpeed's ZeRO-2: every rank saves its part of the optimizer, and `latest` names the save."""

import deepspeed
import torch
import torch.distributed as dist
import toy


def train() -> None:
    model = toy.network()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
        config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}},
    )
    # With no `out/latest`, this only warns.
    engine.load_checkpoint("out")

    for step in range(engine.global_steps + 1, toy.STEPS + 1):
        engine.backward(toy.loss_at(step, engine))
        engine.step()
        toy.end_step(step)
        if step % toy.SAVE_EVERY == 0:
            engine.save_checkpoint("out")
    toy.report(model)


if __name__ == "__main__":
    train()
    dist.barrier()
    dist.destroy_process_group()
