"""Random jobs are rebuilt exactly, and a damaged list of ranks gets the right error."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from tests.unshard.sharder import random_job
from trainshape.domain.errors import InvalidArgument
from trainshape.unshard import Op, execute, plan_unshard, unshard


@pytest.fixture(scope="module")
def jobs():
    return [random_job(Random(seed)) for seed in range(1000)]


@pytest.mark.slow
def test_any_job_is_rebuilt_exactly(jobs):
    for seed, job in enumerate(jobs):
        full = unshard(job.dims, job.ranks, job.shards, **job.options)
        assert np.array_equal(full, job.full), f"seed {seed}: {job.dims} {job.options}"


def test_the_jobs_cover_every_kind_of_step(jobs):
    kinds = Counter(
        (step.op, bool(step.part_weights), bool(step.sequence_lengths))
        for job in jobs
        for step in plan_unshard(job.dims, job.ranks, **job.options).steps
    )
    assert set(kinds) == {(op, op is Op.REGROUP, False) for op in Op} | {
        (Op.CONCAT, True, False),
        (Op.CONCAT, False, True),
        (Op.ZIGZAG_CONCAT, False, True),
    }
    assert min(kinds.values()) >= 30


def test_groups_are_in_order_of_their_smallest_input(jobs):
    for job in jobs:
        for step in plan_unshard(job.dims, job.ranks, **job.options).steps:
            assert list(step.groups) == sorted(step.groups, key=min)


def test_swapped_shards_would_be_noticed(jobs):
    """The first test can fail: its tensors tell one order from another."""
    tried = 0
    for job in jobs:
        plan = plan_unshard(job.dims, job.ranks, **job.options)
        only_cuts = {step.op for step in plan.steps} == {Op.ZIGZAG_CONCAT}
        if only_cuts and job.full.size and len({shard.shape for shard in job.shards}) == 1:
            tried += 1
            assert not np.array_equal(execute(plan, job.shards[::-1]), job.full)
    assert tried >= 5


def remove(ranks, victim, axis):
    del ranks[victim]


def repeat(ranks, victim, axis):
    ranks.append(ranks[victim])


def move(ranks, victim, axis):
    rank, size = ranks[victim][axis]
    ranks[victim] = ranks[victim] | {axis: ((rank + 1) % size, size)}


def overshoot(ranks, victim, axis):
    size = ranks[victim][axis][1]
    ranks[victim] = ranks[victim] | {axis: (size, size)}


def resize(ranks, victim, axis):
    rank, size = ranks[victim][axis]
    ranks[victim] = ranks[victim] | {axis: (rank, size + 1)}


def omit(ranks, victim, axis):
    ranks[victim] = {name: place for name, place in ranks[victim].items() if name != axis}


def omit_everywhere(ranks, victim, axis):
    for rank in range(len(ranks)):
        omit(ranks, rank, axis)


def repeat_on_another_axis(ranks, victim, axis):
    ranks[:] = [axes | {"pp": (0, 2)} for axes in ranks] + [ranks[victim] | {"pp": (1, 2)}]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (remove, "MISSING_RANK"),
        (repeat, "DUPLICATE_RANK"),
        (move, "DUPLICATE_RANK"),
        (overshoot, "RANK_OUT_OF_RANGE"),
        (resize, "INCONSISTENT_AXIS_SIZE"),
        (omit, "INCONSISTENT_AXIS_SIZE"),
        (omit_everywhere, "AXIS_NOT_FOUND"),
        (repeat_on_another_axis, "UNDECLARED_AXIS"),
    ],
)
def test_a_damaged_entry_is_refused(jobs, damage, reason):
    random = Random(0)
    for job in [job for job in jobs if len(job.ranks) > 1][:300]:
        ranks = list(job.ranks)
        axis = random.choice([axis for axis in job.axes if ranks[0][axis][1] > 1])
        damage(ranks, random.randrange(len(ranks)), axis)
        with pytest.raises(InvalidArgument) as refusal:
            plan_unshard(job.dims, ranks, **job.options)
        assert refusal.value.reason == reason, job.dims
