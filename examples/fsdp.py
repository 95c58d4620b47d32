"""Sharded training that resumes on any number of processes: torchrun --nproc-per-node=2 examples/fsdp.py DIR"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nesterov.torch import NAdamW

folder, device = Path(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 1)), mesh=mesh)
optimizer = NAdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0, state_dtype=torch.bfloat16)


def checkpoint():
    weights, state = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": state}


if folder.exists():
    dcp.load(saved := checkpoint(), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

torch.manual_seed(1 + dist.get_rank())
for step in range(60):
    inputs = torch.randn(64, 16, device=device)
    loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"step {step} loss {loss.item():.4f} gradient norm {optimizer.grad_norm.item():.3f}", flush=True)

dcp.save(checkpoint(), checkpoint_id=folder)
dist.barrier()
os._exit(0)  # gloo may abort in a normal exit
