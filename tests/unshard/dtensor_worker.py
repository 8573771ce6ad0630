"""One rank of a 2x2 job. It saves its local shard, and `full_tensor()`, of many DTensors."""

import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

PLACEMENTS = {
    "rows": Shard(0),
    "cols": Shard(1),
    "replicated": Replicate(),
    "partial": Partial("sum"),
    "avg": Partial("avg"),
}
# Even, uneven, and so small that some shards are empty.
TENSORS = [((8, 4), torch.bfloat16), ((7, 5), torch.float32), ((1, 3), torch.float64)]


def make(mesh, kinds, shape, dtype):
    # Ranks that differ on a partial axis hold different terms. Small integers add up exactly.
    placements = [PLACEMENTS[kind] for kind in kinds]
    summed = [i for i, placement in enumerate(placements) if placement.is_partial()]
    torch.manual_seed(sum(mesh.get_coordinate()[i] << i for i in summed))
    term = torch.randint(-30, 30, shape).to(dtype)
    cuts = [Replicate() if placement.is_partial() else placement for placement in placements]
    local = distribute_tensor(term, mesh, cuts, src_data_rank=None).to_local()
    return DTensor.from_local(local, mesh, placements, shape=term.shape, stride=term.stride())


def main():
    dist.init_process_group("gloo")
    tp = int(os.environ["TRAINSHAPE_TP"])
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    saved = []
    for kinds in itertools.product(PLACEMENTS, repeat=2):
        if set(kinds) == {"partial", "avg"}:
            continue  # torch refuses to mix them
        for shape, dtype in TENSORS:
            tensor = make(mesh, kinds, shape, dtype)
            saved.append((kinds, tensor.to_local().clone(), tensor.full_tensor()))
    torch.save(saved, f"rank{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
