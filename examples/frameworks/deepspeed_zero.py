"""Linear regression with DeepSpeed's ZeRO-2. With --until-stopped it saves at SIGTERM."""

import deepspeed
import torch
import torch.distributed as dist
from stopping import STEPS, StopRequest, batch, report, say_training


def main() -> None:
    model, stop = torch.nn.Linear(3, 1), StopRequest()
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
        config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}},
    )
    for step in range(STEPS):
        inputs, targets = (part.to(engine.device) for part in batch())
        engine.backward(torch.nn.functional.mse_loss(engine(inputs), targets))
        engine.step()
        say_training(step)
        if stop.is_agreed():
            engine.save_checkpoint("checkpoint")
            break
    report(dist.get_rank(), dist.get_world_size(), model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
