"""Linear regression with a plain `Accelerator()`. With --until-stopped it saves at SIGTERM."""

import torch
from accelerate import Accelerator
from stopping import STEPS, StopRequest, batch, report, say_training


def main() -> None:
    accelerator, stop = Accelerator(), StopRequest()
    model = torch.nn.Linear(3, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for step in range(STEPS):
        inputs, targets = (part.to(accelerator.device) for part in batch())
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        say_training(step)
        if stop.is_agreed():
            accelerator.save_state("checkpoint")
            break
    report(accelerator.process_index, accelerator.num_processes, model)
    accelerator.end_training()


if __name__ == "__main__":
    main()
