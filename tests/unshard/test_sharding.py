"""Fused dims with groups and copies, and `shard` as the inverse of `unshard`."""

from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict

from tests.unshard.sharder import random_job
from trainshape.domain.errors import InvalidArgument
from trainshape.server.services import plans
from trainshape.unshard import FusedParts, Op, Plan, execute, mesh, plan_unshard, shard, unshard
from trainshape.unshard.dtensors import Placement, Spec, read_layout
from trainshape.v1 import messages as pb

HEAD = 8


def heads(q, kv):
    """Q, K and V as heads of rows, and the three one after another."""
    full = np.arange((q + 2 * kv) * HEAD * 3).reshape(-1, 3)
    return [part.reshape(-1, HEAD, 3) for part in np.split(full, [q * HEAD, (q + kv) * HEAD])], full


def interleaved(q, kv, tp):
    """As Megatron holds them."""
    parts, full = heads(q, kv)
    by_group = np.concatenate([part.reshape(kv, -1, 3) for part in parts], axis=1)
    return np.split(by_group.reshape(-1, 3), tp), full


def copied(q, kv, tp):
    """As vLLM and SGLang hold them when tp is above the KV heads."""
    (queries, keys, values), full = heads(q, kv)
    shards = [
        np.concatenate([own.reshape(-1, 3), keys[rank * kv // tp], values[rank * kv // tp]])
        for rank, own in enumerate(np.split(queries, tp))
    ]
    return shards, full


def both_ways(shards, full, parts):
    ranks, options = mesh(tp=len(shards)), {"fused_parts": {"qkv": parts}}
    assert np.array_equal(unshard("qkv[tp] h", ranks, shards, **options), full)
    assert np.array_equal(shard("qkv[tp] h", ranks, full, **options), shards)
    listed = [{"axes": {"tp": {"rank": rank, "size": len(ranks)}}} for rank in range(len(ranks))]
    request = ParseDict({"dims": "qkv[tp] h", "ranks": listed, **options}, pb.PlanUnshardRequest())
    response = plans.plan_unshard(request)
    assert np.array_equal(execute(response, shards), full)


@pytest.mark.parametrize("tp", [1, 2, 4, 8])
@pytest.mark.parametrize("kv", [1, 2, 4, 8])
def test_groups(tp, kv):
    both_ways(*interleaved(8, kv, tp), {"weights": [8 // kv, 1, 1], "groups": kv})


@pytest.mark.parametrize("groups", [0, 1, 2])
@pytest.mark.parametrize("tp", [4, 8, 16])
def test_copies(tp, groups):
    parts = {"weights": [16, 2, 2], "copies": [1, tp // 2, tp // 2], "groups": groups}
    both_ways(*copied(16, 2, tp), parts)


def test_copies_must_be_equal_and_of_one_length():
    shards, _ = copied(16, 2, 8)
    options = {"fused_parts": {"qkv": FusedParts([8, 1, 1], copies=[1, 4, 4])}}
    shards[6][-1, 2] += 1
    with pytest.raises(InvalidArgument, match="part 2 from ranks 4 and 6 differ in 1 of") as raised:
        unshard("qkv[tp] h", mesh(tp=8), shards, **options)
    assert raised.value.reason == "REPLICA_MISMATCH"
    with pytest.raises(InvalidArgument, match="of one length, not 16 to 32"):
        unshard("qkv[tp] h", mesh(tp=8), [*shards[:7], shards[7][:16]], **options)


@pytest.mark.parametrize(
    ("dims", "parts", "problem"),
    [
        ("x[tp] y[dp]", {"weights": [1, 1], "copies": [2]}, "2 weights, but 1 copies"),
        ("x[tp] y[dp]", {"weights": [1, 1], "copies": [1, 3]}, "cut in 4, which can't hold 3"),
        ("x[tp] y[dp]", {"weights": [1, 1], "copies": [1, 0]}, "the least is 1"),
        ("x[tp] y[dp]", {"weights": [1, 1], "copies": [1, 2], "groups": 4}, "each of 4 groups"),
        ("x[tp,dp]", {"weights": [1, 1], "copies": [1, 2]}, "only one axis"),
        ("x[tp] y[dp]", {"weights": [1, 1], "groups": -1}, "the least is 0"),
        ("x[tp] y[dp]", {"weights": [1, 1], "group": 2}, "weights, groups and copies"),
        ("x[tp] y[dp]", {"weights": [1, 1], "copies": 2}, "weights, groups and copies"),
    ],
)
def test_parts_that_cannot_be_right(dims, parts, problem):
    with pytest.raises(InvalidArgument, match=problem) as raised:
        plan_unshard(dims, mesh(tp=4, dp=2), fused_parts={"x": parts})
    assert raised.value.reason == "INVALID_FUSED_PARTS"


@pytest.mark.parametrize(
    "edit", [{"part_copies": (1, 3)}, {"part_copies": (2,)}, {"op": Op.REGROUP, "part_groups": 1}]
)
def test_an_edited_plan_is_checked(edit):
    (step,) = plan_unshard("x[tp]", mesh(tp=2), fused_parts={"x": [1, 1]}).steps
    with pytest.raises(InvalidArgument, match="out of range"):
        execute(Plan((replace(step, **edit),)), [np.ones(4)] * 2)


@pytest.mark.slow
def test_sharding_and_then_unsharding_gives_the_tensor_back():
    seen = Counter()
    for seed in range(1500):
        job = random_job(Random(seed))
        ops = {step.op for step in plan_unshard(job.dims, job.ranks, **job.options).steps}
        if ops & {Op.SUM, Op.AVERAGE}:
            continue
        shards = shard(job.dims, job.ranks, job.full, **job.options)
        full = unshard(job.dims, job.ranks, shards, **job.options)
        assert np.array_equal(full, job.full), f"seed {seed}: {job.dims} {job.options}"
        # Where the tests' own sharder cuts at the same places, it must give the same shards.
        if Op.TRIM not in ops and [s.shape for s in shards] == [s.shape for s in job.shards]:
            assert all(map(np.array_equal, shards, job.shards)), f"seed {seed}"
            ops.add("same")
        seen.update(ops)
    assert min(seen[op] for op in ("same", *set(Op) - {Op.SUM, Op.AVERAGE})) >= 20, seen


def test_uneven_cuts_and_padding():
    def cut(**options):
        return [each.tolist() for each in shard("v[tp]", mesh(tp=4), np.arange(1, 6), **options)]

    assert cut() == [[1, 2], [3, 4], [5], []]
    assert cut(true_sizes={"v": 5}) == [[1, 2], [3, 4], [5, 0], [0, 0]]
    assert cut(true_sizes={"v": 5}, pad_to_multiple_of={"v": 3})[1:3] == [[4, 5, 0], [0, 0, 0]]


def test_shards_share_no_memory():
    full = np.arange(4)
    first, second = shard("v # dp:replicated", mesh(dp=2), full)
    assert not np.shares_memory(first, second)
    assert not np.shares_memory(first, full)


@pytest.mark.parametrize(
    ("dims", "options", "problem"),
    [
        ("x # tp:partial", {}, "doesn't tell its terms"),
        ("x[tp] y", {}, "the layout has 2 dims"),
        ("x[tp:zigzag]", {}, "two equal halves"),
        ("x[tp]", {"fused_parts": {"x": FusedParts([1, 1], copies=[1, 2])}}, "3 entries do"),
        ("x[tp]", {"fused_parts": {"x": FusedParts([1], groups=4)}}, "into 4 groups"),
        ("x[tp]", {"true_sizes": {"x": 5}}, "the tensor has 6"),
        ("x[tp]", {"pad_to_multiple_of": {"x": 4}}, "needs a true size"),
    ],
)
def test_what_cannot_be_cut(dims, options, problem):
    with pytest.raises(InvalidArgument, match=problem):
        shard(dims, mesh(tp=2), np.arange(6), **options)


def strided(factor):
    return Placement("_StridedShard", 0, factor)


@pytest.mark.parametrize(
    ("placements", "dims"),
    [
        ((Placement("Shard"),) * 3, "d0[a,b,c]"),
        ((Placement("Replicate"), strided(4), Placement("Shard")), "d0[c,b] # a:replicated"),
        ((strided(4), strided(4), Placement("Shard")), "d0[c,a,b]"),
        ((strided(12), strided(4), Placement("Shard")), "d0[c,b,a]"),
    ],
)
def test_the_order_of_strided_cuts(placements, dims):
    spec = Spec((24,), (2, 3, 4), ("a", "b", "c"), placements)
    local = (2,) if "#" in dims else (1,)
    assert read_layout(spec, (1, 2, 3), local) == (dims, {"a": (1, 2), "b": (2, 3), "c": (3, 4)})


def test_placements_that_no_layout_states():
    spec = Spec((9,), (4, 2), ("dp", "tp"), (strided(2), Placement("Shard")))
    # `distribute_tensor` gives this rank the last row, and FSDP2 gives it to the next.
    with pytest.raises(InvalidArgument, match="nested cuts give"):
        read_layout(spec, (3, 0), (1,))
    with pytest.raises(InvalidArgument, match="no product of the later cuts"):
        read_layout(spec._replace(placements=(strided(3), Placement("Shard"))), (0, 0), (2,))
    reordered = spec._replace(placements=(Placement("Shard"),) * 2, shard_order=((1, 0),))
    with pytest.raises(InvalidArgument, match="shard order"):
        read_layout(reordered, (0, 0), (2,))
