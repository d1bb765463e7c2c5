"""`torch.distributed.checkpoint`: a folder for each save, in which every rank writes a part."""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import toy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel


def train(resume: str | None) -> None:
    model = DistributedDataParallel(toy.network())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    done = 0
    if resume:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": 0}
        dcp.load(state, checkpoint_id=resume)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        done = state["step"]

    for step in range(done + 1, toy.STEPS + 1):
        optimizer.zero_grad()
        toy.loss_at(step, model).backward()
        optimizer.step()
        toy.end_step(step)
        if step % toy.SAVE_EVERY == 0:
            weights, moments = get_state_dict(model, optimizer)
            state = {"model": weights, "optimizer": moments, "step": step}
            dcp.save(state, checkpoint_id=f"out/step-{step}")
    toy.report(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resume", help="a save's folder")
    resume = parser.parse_args().resume
    dist.init_process_group("gloo")
    train(resume)
    dist.barrier()
    dist.destroy_process_group()
