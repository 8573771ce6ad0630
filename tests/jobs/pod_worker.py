"""A stand-in for a training script. It forms the groups in `groups.json`, and reports."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
sums = {}
for axis, groups in json.loads(Path("groups.json").read_text()).items():
    group, _ = dist.new_subgroups_by_enumeration(groups)
    # A power of ten for each rank, so that a sum's digits show who took part.
    total = torch.tensor([10 ** dist.get_rank()])
    dist.all_reduce(total, group=group)
    sums[axis] = total.item()
seen = ("TEXT_", "TRAINSHAPE_", "JOB_", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "OUT")
env = {name: value for name, value in os.environ.items() if name.startswith(seen)}
report = {"argv": sys.argv[1:], "env": env, "sums": sums}
Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
