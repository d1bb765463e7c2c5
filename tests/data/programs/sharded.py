"""Saves or loads a tensor of which each rank holds only its own rows."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

action, folder = sys.argv[1:]
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
whole = torch.rand(6000, 1000, generator=torch.Generator().manual_seed(1))
start = whole if action == "save" else torch.zeros_like(whole)
state = {"weights": distribute_tensor(start, mesh, [Shard(0)])}
if action == "save":
    dcp.save(state, checkpoint_id=folder)
else:
    dcp.load(state, checkpoint_id=folder)
    print("equal:", torch.equal(state["weights"].full_tensor(), whole), flush=True)
dist.barrier()
dist.destroy_process_group()
