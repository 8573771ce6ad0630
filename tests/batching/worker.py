"""One rank of a job: plans for itself, and all-reduces after every batch."""

import json
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from trainshape.batching import plan_batches


def main(rank, rendezvous, strategy, lengths):
    dist.init_process_group(
        "gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timedelta(seconds=90)
    )
    plan = plan_batches(lengths, 64, strategy=strategy, data_parallel_size=2)
    # Every token of a sample is that sample's index.
    dataset = [torch.full((length,), index) for index, length in enumerate(lengths)]
    loader = DataLoader(dataset, batch_sampler=plan.for_rank(rank), collate_fn=torch.cat)
    seen = torch.zeros(len(lengths), dtype=torch.int64)
    for tokens in loader:
        counts = torch.bincount(tokens, minlength=len(lengths))
        dist.all_reduce(counts)
        seen += counts
    dist.destroy_process_group()
    print(json.dumps({"steps": len(loader), "tokens_seen": seen.tolist()}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], json.loads(sys.argv[4]))
