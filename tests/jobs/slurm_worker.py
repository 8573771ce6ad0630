"""A stand-in for a training script. It forms the planned groups, and says what it was given."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

ranks = json.loads(Path("plan.json").read_text(encoding="utf-8"))["ranks"]
dist.init_process_group("gloo")
me = ranks[dist.get_rank()]
assert dist.get_world_size() == len(ranks)
assert int(os.environ["LOCAL_RANK"]) == me["local_rank"]

sums = {}
for axis in ("tp", "dp"):
    groups = {}
    for rank in ranks:
        elsewhere = tuple(rank["axes"][name]["rank"] for name in sorted(me["axes"].keys() - {axis}))
        groups.setdefault(elsewhere, []).append(rank["rank"])
    group, _ = dist.new_subgroups_by_enumeration(list(groups.values()))
    # A power of ten for each rank, so that a sum's digits show who took part.
    total = torch.tensor([10 ** dist.get_rank()])
    dist.all_reduce(total, group=group)
    sums[axis] = total.item()
dist.barrier()
dist.destroy_process_group()

report = {"argv": sys.argv[1:], "env": dict(os.environ), "sums": sums}
Path(f"rank-{me['rank']}.json").write_text(json.dumps(report), encoding="utf-8")
