"""Torch tensors, and real DTensors from a job that one of our launch plans starts."""

from pathlib import Path

import pytest

from tests.launch.processes import launch_response, loopback_hostfile, run_nodes
from tests.support.ports import free_port
from trainshape.domain.errors import InvalidArgument
from trainshape.launch import Launcher, Script
from trainshape.server.services.plans import plan_unshard
from trainshape.slots import resolve_slots
from trainshape.unshard import execute, mesh, unshard
from trainshape.v1.unshard_pb2 import PlanUnshardRequest

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch", reason="needs torch")

WORKER = str(Path(__file__).with_name("dtensor_worker.py"))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "int32", "bool"])
def test_torch_in_torch_out(name):
    full = torch.arange(24).reshape(4, 6).to(getattr(torch, name))
    rebuilt = unshard("a b[tp]", mesh(tp=3), full.chunk(3, dim=1))
    assert (rebuilt.dtype, rebuilt.tolist()) == (full.dtype, full.tolist())


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_scalars_that_need_gradients(name):
    dtype = getattr(torch, name)
    terms = [torch.tensor(term, dtype=dtype, requires_grad=True) for term in (256, 1, 1)]
    total = unshard("# dp:partial", mesh(dp=3), terms)
    assert (total.dtype, total.shape, total.item()) == (dtype, (), 258)


def test_a_tensor_without_dense_values_is_refused():
    for shard in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(InvalidArgument, match="Rank 0's shard is not a dense array"):
            unshard("h", [{}], [shard])


def layout(kinds):
    """DTensor cuts a dim by its mesh's axes from left to right, as a list in `dims` does."""
    uses = list(zip(("dp", "tp"), kinds, strict=True))
    cuts = {dim: ",".join(axis for axis, kind in uses if kind == dim) for dim in ("rows", "cols")}
    dims = [f"{dim}[{axes}]" if axes else dim for dim, axes in cuts.items()]
    return " ".join([*dims, "#", *(f"{axis}:{kind}" for axis, kind in uses if kind not in cuts)])


def test_dtensors_are_rebuilt_as_full_tensor_does(tmp_path):
    scheme = {"tensor_parallelism": 2}
    snapshot = {"node_count": 2, "accelerator_count": 2, "trainer_sharding_scheme": scheme}
    launch = launch_response(
        snapshot,
        resolve_slots(loopback_hostfile(2, 2)),
        Script([WORKER], Launcher.TORCHRUN, free_port()),
    )
    run_nodes([node.shell for node in launch.nodes], tmp_path)

    saved = [torch.load(tmp_path / f"rank{rank}.pt", weights_only=True) for rank in range(4)]
    assert len(saved[0]) == 23 * 3
    assert any(local.numel() == 0 for _, local, _ in saved[3])
    for by_rank in zip(*saved, strict=True):
        kinds, _, expected = by_rank[0]
        plan = plan_unshard(PlanUnshardRequest(dims=layout(kinds), ranks=launch.ranks))
        full = execute(plan, [local for _, local, _ in by_rank])
        assert full.dtype == expected.dtype
        assert torch.equal(full, expected), (kinds, expected.shape)
