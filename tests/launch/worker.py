"""A stand-in for a training script. It checks that it was started as `plan.json` says."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

plan = json.loads(Path("plan.json").read_text(encoding="utf-8"))
ranks = plan["ranks"]
me = ranks[int(os.environ["RANK"])]
(node,) = (node for node in plan["nodes"] if node["hostname"] == me["hostname"])

assert int(os.environ["WORLD_SIZE"]) == len(ranks)
assert int(os.environ["LOCAL_RANK"]) == me["local_rank"]
assert {name: os.environ[name] for name in node["env"]} == node["env"]
assert int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[me["local_rank"]]) == me["slot"]

dist.init_process_group("gloo")
sums = {}
for axis in ("tp", "dp"):
    groups = {}
    for rank in ranks:
        elsewhere = tuple(rank["axes"][name]["rank"] for name in sorted(me["axes"].keys() - {axis}))
        groups.setdefault(elsewhere, []).append(rank["rank"])
    group, _ = dist.new_subgroups_by_enumeration(list(groups.values()))
    assert dist.get_rank(group) == me["axes"][axis]["rank"]
    # A power of ten for each rank, so that a sum's digits show who took part.
    total = torch.tensor([10 ** dist.get_rank()])
    dist.all_reduce(total, group=group)
    sums[axis] = total.item()
dist.barrier()
dist.destroy_process_group()

report = {"argv": sys.argv[1:], "mask": os.environ["CUDA_VISIBLE_DEVICES"], "sums": sums}
Path(f"rank-{me['rank']}.json").write_text(json.dumps(report), encoding="utf-8")
