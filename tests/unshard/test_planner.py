"""What the planner accepts, in which order it refuses, and what a request may cost."""

import tracemalloc

import numpy as np
import pytest

from trainshape.domain.errors import InvalidArgument
from trainshape.unshard import mesh, plan_unshard
from trainshape.v1.mesh_pb2 import AxisRank, Rank

HUGE = 2**31 - 1


def refusal(dims, ranks, **options):
    with pytest.raises(InvalidArgument) as caught:
        plan_unshard(dims, ranks, **options)
    return caught.value


def test_inputs_follow_the_axis_rank():
    (step,) = plan_unshard("h(tp)", [{"tp": (rank, 4)} for rank in (2, 0, 3, 1)]).steps
    assert step.groups == ((1, 3, 0, 2),)


def test_step_order():
    plan = plan_unshard(
        "a[x,y] b[z:partial] # v:replicated w:avg",
        mesh(x=2, y=2, z=2, v=2, w=2),
        true_sizes={"b": 1, "a": 1},
    )
    assert [step.axis or step.dim_name for step in plan.steps] == list("vwyxzab")


@pytest.mark.parametrize(
    "ranks",
    [
        [{"tp": [1, 2]}, {"tp": np.array([0, 2])}],
        [{"tp": (1, 2)}, {"tp": {"size": 2}, "dp": (0, 1)}],
        [{"axes": {"tp": {"rank": 1, "size": 2}}}, {"rank": 1, "axes": {"tp": {"size": 2}}}],
        [Rank(rank=rank, axes={"tp": AxisRank(rank=1 - rank, size=2)}) for rank in (0, 1)],
    ],
)
def test_ranks_come_in_any_form(ranks):
    assert plan_unshard("h[tp]", ranks).steps[0].groups == ((1, 0),)


@pytest.mark.parametrize(
    "entry", [3, None, {"tp": 1}, {"tp": (0.0, 1)}, {"tp": "01"}, {"tp": {"rnak": 0, "size": 1}}]
)
def test_a_malformed_rank_is_named(entry):
    error = refusal("h[tp]", [{"tp": (0, 1)}, entry])
    assert (error.reason, str(error)[:8]) == ("INVALID_RANKS", "ranks[1]")


@pytest.mark.parametrize("stated", [(1, 0), (4, 5), (0, 2)])
def test_stated_ranks_must_be_the_positions(stated):
    ranks = [Rank(rank=r, axes={"tp": AxisRank(rank=i, size=2)}) for i, r in enumerate(stated)]
    assert refusal("h[tp]", ranks).reason == "MISPLACED_RANK"


@pytest.mark.parametrize(
    ("dims", "ranks", "reason"),
    [
        ("h[", [], "INVALID_DIMS"),
        ("h[x]", [{"a": (0, 2)}, {"a": (0, 3), "b": (-1, 2)}], "RANK_OUT_OF_RANGE"),
        ("h", [{"a": (0, 0)}], "RANK_OUT_OF_RANGE"),
        ("h[x]", [{"a": (0, 1)}, {"a": (0, 2)}], "INCONSISTENT_AXIS_SIZE"),
        ("h[x]", mesh(a=2), "AXIS_NOT_FOUND"),
        ("h", [{"a": (0, 2)}, *mesh(a=2)], "UNDECLARED_AXIS"),
        ("h", [{}, {"a": (0, 1)}], "DUPLICATE_RANK"),
        ("h[a]", [{"a": (0, 2)}], "MISSING_RANK"),
        ("h[a]", mesh(a=2), "INVALID_SEQUENCE_LENGTHS"),
        ("h[cp]", mesh(cp=2), "INVALID_FUSED_PARTS"),
    ],
)
def test_the_first_kind_of_mistake_wins(dims, ranks, reason):
    also_wrong = {"sequence_lengths": [2], "fused_parts": {"no": [1]}, "true_sizes": {"no": 1}}
    assert refusal(dims, ranks, **also_wrong).reason == reason


@pytest.mark.parametrize(
    ("dims", "options", "reason", "cause"),
    [
        ("t[cp,x]", {"sequence_lengths": [4, -2]}, "SEQUENCE_LENGTHS", "is -2"),
        ("t[cp,x]", {"sequence_lengths": [4.5]}, "SEQUENCE_LENGTHS", "an integer"),
        ("t[cp,x]", {"sequence_lengths": [4, 3]}, "SEQUENCE_LENGTHS", "sequence 1"),
        ("t[cp,x:zigzag]", {"sequence_lengths": [4]}, "SEQUENCE_LENGTHS", "gets 2 entries"),
        ("t[cp:partial,x]", {"sequence_lengths": [4]}, "SEQUENCE_LENGTHS", "need a context cut"),
        ("t[cp] u[x:zigzag]", {"sequence_lengths": [8]}, "SEQUENCE_LENGTHS", "'t' and 'u'"),
        ("t[x,cp]", {"sequence_lengths": [8]}, "SEQUENCE_LENGTHS", "can't follow 'x'"),
        ("t[cp,x]", {"fused_parts": {"t": []}}, "FUSED_PARTS", "no weights"),
        ("t[cp,x]", {"fused_parts": {"t": [2**63]}}, "FUSED_PARTS", "64 bits"),
        ("t[cp,x:zigzag]", {"fused_parts": {"t": [1]}}, "FUSED_PARTS", "zigzag"),
        ("t[cp,x]", {"fused_parts": {"t": [1]}, "sequence_lengths": [4]}, "FUSED_PARTS", "by seq"),
        ("1 t[cp,x]", {"true_sizes": {"1": 1}}, "TRUE_SIZE", "No dim is named '1'"),
        ("1 t[cp,x]", {"true_sizes": {"": 1}}, "TRUE_SIZE", "No dim is named ''"),
        ("t[cp,x]", {"true_sizes": {"t": 0}}, "TRUE_SIZE", "is 0"),
        ("t[cp,x]", {"true_sizes": {"t": 1}, "fused_parts": {"t": [1]}}, "TRUE_SIZE", "fused"),
    ],
)
def test_refuses_options_that_cannot_be_right(dims, options, reason, cause):
    error = refusal(dims, mesh(cp=2, x=2), **options)
    assert error.reason == f"INVALID_{reason}"
    assert cause in str(error)


@pytest.mark.parametrize(
    ("dims", "options"),
    [
        ("t[one,cp]", {"sequence_lengths": [2]}),
        ("t[cp] u[one:zigzag]", {"sequence_lengths": [2], "fused_parts": {"u": [1, 1]}}),
        ("t[cp,one:zigzag]", {"fused_parts": {"t": [1, 1]}}),
    ],
)
def test_an_axis_of_size_one_constrains_nothing(dims, options):
    assert [step.axis for step in plan_unshard(dims, mesh(cp=2, one=1), **options).steps] == ["cp"]


@pytest.mark.parametrize(
    ("ranks", "options", "limit"),
    [
        ([{}] * 131_073, {}, "131,072 ranks"),
        ([{"x" * 1025: (0, 1)}], {}, "1,024 characters"),
        (mesh(cp=1), {"sequence_lengths": range(2**40)}, "1,048,576 sequence"),
        (mesh(cp=1), {"fused_parts": {"t": [1] * 65_537}}, "65,536 parts"),
    ],
)
def test_limits(ranks, options, limit):
    error = refusal("t[cp]", ranks, **options)
    assert error.reason == "LIMIT_EXCEEDED"
    assert limit in str(error)


def test_the_most_ranks():
    plan = plan_unshard("b[dp] h[tp]", mesh(tp=8, dp=16_384))
    assert plan.steps[0].groups[7] == tuple(range(7, 131_072, 8))


def test_a_mesh_is_counted_before_it_is_built():
    with pytest.raises(InvalidArgument, match="131,072 ranks"):
        mesh(tp=HUGE, dp=HUGE)


def peak_bytes(dims, ranks):
    tracemalloc.start()
    try:
        return refusal(dims, ranks), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_huge_stated_size_allocates_nothing():
    error, peak = peak_bytes("h[a,b,c]", [dict.fromkeys("abc", (HUGE - 1, HUGE))])
    assert str(error) == "No rank has c=0, b=0, a=0, so a shard is missing"
    assert peak < 100_000


def test_axes_that_few_ranks_list_make_no_table_of_ranks_by_axes():
    error, peak = peak_bytes("h", [{f"axis{rank}": (0, 1)} for rank in range(5000)])
    assert error.reason == "DUPLICATE_RANK"
    assert peak < 5000 * 1000
