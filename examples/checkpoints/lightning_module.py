"""Lightning: one `.ckpt` file for each epoch, which replaces the one before, beside a CSV log."""

import argparse

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = toy.network()

    def training_step(self, _: torch.Tensor) -> torch.Tensor:
        loss = toy.loss_at(self.global_step, self.network)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        toy.end_step(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def train(resume: str | None) -> None:
    model = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=toy.STEPS // toy.SAVE_EVERY,
        limit_train_batches=toy.SAVE_EVERY,
        callbacks=[ModelCheckpoint("out")],
        logger=CSVLogger("out", flush_logs_every_n_steps=1),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(1000)), ckpt_path=resume)
    toy.report(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--ckpt_path", help="a save's file")
    train(parser.parse_args().ckpt_path)
