"""Linear regression with Lightning's bare `Trainer()`. With --until-stopped it saves at SIGTERM."""

import time

import lightning
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from stopping import STEPS, UNTIL_STOPPED, batch, report, say_training


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, _: torch.Tensor) -> torch.Tensor:
        say_training(self.global_step)
        # Lightning's handler runs a collective, so the signal must find all ranks between the same
        # two. Real steps are long enough for that; this one has to be made so.
        while UNTIL_STOPPED and self.global_step == 3 and not self.trainer.received_sigterm:
            time.sleep(0.05)
        inputs, targets = (part.to(self.device) for part in batch())
        return torch.nn.functional.mse_loss(self.layer(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main() -> None:
    model = Regression()
    # Lightning's own handler ends the loop with an exception, at which this callback saves.
    trainer = lightning.Trainer(
        max_steps=STEPS,
        callbacks=[OnExceptionCheckpoint("checkpoint")],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(model, torch.utils.data.DataLoader(range(10**5)))
    finally:
        report(trainer.global_rank, trainer.world_size, model)


if __name__ == "__main__":
    main()
