"""The arithmetic of each op, and the shards that can't be right."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from trainshape.domain.errors import InvalidArgument
from trainshape.unshard import Op, Plan, Step, execute, mesh, plan_unshard, unshard
from trainshape.v1.unshard_pb2 import PlanUnshardResponse, UnshardStep

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"]


def over_x(dims, shards, dtype=None, **options):
    arrays = [np.array(shard, dtype) for shard in shards]
    return unshard(dims, mesh(x=len(shards)), arrays, **options)


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "uint64", "bool", "complex64"])
def test_joining_keeps_the_dtype(dtype):
    full = over_x("s[x:zigzag]", [[1, 0], [0, 1]], dtype)
    assert (full.dtype, full.tolist()) == (np.dtype(dtype), [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("kind", "dtype", "terms", "result_dtype", "result"),
    [
        ("partial", "int8", [127, 127], "int64", 254),
        ("partial", "bool", [True, True], "int64", 2),
        ("partial", "uint64", [2**62, 1], "int64", 2**62 + 1),
        ("partial", "int64", [-(2**63) + 1, -1], "int64", -(2**63)),
        ("avg", "int32", [1, 2], "float64", 1.5),
        ("partial", "bfloat16", [256, 1, 1], "bfloat16", 258),
        ("partial", "float32", [1e30, -1e30, 1], "float32", 1),
        ("partial", "float64", [1, 1e30, -1e30], "float64", 0),
        ("avg", "float16", [60000, 60000], "float16", 60000),
        ("partial", "float16", [60000, 60000], "float16", np.inf),
        ("avg", "complex64", [1j, 1], "complex64", 0.5 + 0.5j),
    ],
)
@pytest.mark.filterwarnings("error")
def test_sums_are_wide_and_in_order(kind, dtype, terms, result_dtype, result):
    full = over_x(f"# x:{kind}", terms, dtype)
    assert (full.dtype, full.shape, full.item()) == (np.dtype(result_dtype), (), result)


def test_floats_are_rounded_only_after_the_last_step():
    shards = list(np.array([[256], [1], [1], [0]], ml_dtypes.bfloat16))
    assert unshard("h # a:partial b:partial", mesh(a=2, b=2), shards).tolist() == [258]


@pytest.mark.parametrize(
    ("dtype", "terms"),
    [("int64", [2**62, 2**62]), ("int64", [-(2**63), -1]), ("uint64", [2**63, 0])],
)
def test_an_integer_sum_never_wraps(dtype, terms):
    with pytest.raises(InvalidArgument, match="rank 0's shard does not fit in int64"):
        over_x("# x:partial", terms, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_replicas_may_share_a_nan_but_not_differ(dtype):
    same = over_x("h # x:replicated", [[np.nan, 1], [np.nan, 1]], dtype)
    assert str(same.tolist()) == "[nan, 1.0]"
    with pytest.raises(InvalidArgument, match=r"ranks 0 and 2 .* \[1\]: 1.0 and nan") as refusal:
        over_x("h # x:replicated", [[np.nan, 1], [np.nan, 1], [np.nan, np.nan]], dtype)
    assert refusal.value.reason == "REPLICA_MISMATCH"


def test_replicas_are_compared_exactly():
    with pytest.raises(InvalidArgument, match="differ in 1 of 1"):
        over_x("# x:replicated", [1.0, np.nextafter(1.0, 2.0)])


@pytest.mark.parametrize(
    ("dims", "shards", "options", "cause"),
    [
        ("a[x] b", [[[1, 2]], [[1]]], {}, r"shape \(1, 1\) from rank 1 does not match \(1, 2\)"),
        ("a[x:partial]", [[1, 2], [1]], {}, "does not match"),
        ("a # x:replicated", [[1, 1], [1]], {}, "does not match"),
        ("a[x:zigzag]", [[1, 2], [1, 2, 3, 4]], {}, "does not match"),
        ("a[x:zigzag]", [[1, 2, 3], [4, 5, 6]], {}, "two equal halves, not 3"),
        ("a[x:zigzag]", [[1, 2, 3, 4]] * 2, {"sequence_lengths": [4]}, "2 entries, but one has 4"),
        ("a[x:zigzag]", [[1, 2]] * 2, {"sequence_lengths": [2**62]}, "but one has 2"),
        ("a[x]", [[1, 2], [3]], {"fused_parts": {"a": [1, 1]}}, "1 entries do not divide"),
        ("a[x]", [[1], [2]], {"true_sizes": {"a": 3}}, "true size is 3, .* only 2"),
        ("a[x]", [[[1]], [[2]]], {}, r"shape \(1, 1\), but needs 1 dims"),
        ("a[x]", [[1], [2.0]], {}, "is float64, but rank 0's is int64"),
        ("a[x]", [["a"], ["b"]], {}, "must hold numbers"),
        ("a[x]", [[None], [None]], {}, "must hold numbers"),
    ],
)
def test_refuses_shards_that_do_not_fit(dims, shards, options, cause):
    with pytest.raises(InvalidArgument, match=cause) as refusal:
        over_x(dims, shards, **options)
    assert refusal.value.reason == "INVALID_SHARDS"


@pytest.mark.parametrize("shards", [[[1]], [[1], [2], [3]], {1: [1], 2: [2]}])
def test_needs_one_shard_a_rank(shards):
    with pytest.raises(InvalidArgument, match=r"takes 2 shards|ranks 0 to 1"):
        unshard("h[x]", mesh(x=2), shards)


def test_shards_by_rank_in_any_byte_order():
    shards = {1: np.array([3, 4], ">i4"), 0: np.array([2, 1], "<i4")[::-1]}
    assert unshard("h[x]", mesh(x=2), shards).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(("dims", "count"), [("h", 1), ("h # x:replicated", 2), ("h[x:avg]", 2)])
def test_the_shards_are_neither_changed_nor_shared(dims, count):
    shard = np.ones(3)
    shard.flags.writeable = False
    assert not np.shares_memory(unshard(dims, mesh(x=count), [shard] * count), shard)


_JOIN = Step(op=Op.CONCAT, dim=0, groups=((0, 1),))


@pytest.mark.parametrize(
    "plan",
    [
        Plan((replace(_JOIN, groups=((0, 0),)),)),
        Plan((replace(_JOIN, groups=((0,), (1,))),)),
        Plan((replace(_JOIN, part_weights=(1, -1)),)),
        Plan((replace(_JOIN, op=Op.TRIM, size=1),)),
        PlanUnshardResponse(steps=[UnshardStep(op=99)]),
    ],
)
def test_refuses_a_damaged_plan(plan):
    with pytest.raises(InvalidArgument) as refusal:
        execute(plan, [[1], [2]])
    assert refusal.value.reason == "INVALID_PLAN"


@pytest.mark.parametrize(
    ("dims", "most"), [("a[v,w] b[x:zigzag,y] c[z]", 1.1), ("a[v,w] b[x,y] c # z:partial", 1.4)]
)
def test_no_step_makes_a_copy_of_its_own(dims, most):
    plan = plan_unshard(dims, mesh(v=2, w=2, x=2, y=2, z=2))
    shards = [np.ones((16, 32, 64), np.float32)] * 32
    tracemalloc.start()
    full = execute(plan, shards)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < most * full.nbytes
