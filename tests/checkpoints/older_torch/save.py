"""Wrote the folders beside it: `torchrun --nproc-per-node 4 save.py`, under each release of torch.

Each of those releases pickles a mesh in another way.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
model = torch.nn.Linear(1, 8, bias=False)
model.weight.data = torch.arange(8.0)[:, None]
fully_shard(parallelize_module(model, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
folder = Path(__file__).with_name(".".join(torch.__version__.split(".")[:2]))
folder.mkdir(exist_ok=True)
torch.save(model.state_dict(), folder / f"rank{dist.get_rank()}.pt")
dist.barrier()
