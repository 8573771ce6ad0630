"""PlanBatches, from its request to its response."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainshape.batching import BatchPlan, Strategy
from trainshape.batching.arrays import Integers, Lengths
from trainshape.batching.lengths import checked_lengths
from trainshape.batching.options import Options, invalid_budget
from trainshape.batching.planner import plan_checked
from trainshape.domain.errors import InvalidArgument, NotFound, quote, refuse
from trainshape.v1.batching_pb2 import PlanBatchesRequest, PlanBatchesResponse
from trainshape.wire.limits import MAX_MESSAGE_BYTES, limit_violations

MAX_SAMPLES = 5_000_000

_USE_THE_LIBRARY = "plan fewer at a time, or use trainshape.batching, which has no such limit"


def plan_batches(
    request: PlanBatchesRequest, shape_context_length: int | None
) -> PlanBatchesResponse:
    """Answer `request`. The context length is None unless its `shape` is set and was found."""
    count = len(request.sample_lengths)
    if count > MAX_SAMPLES:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"{count:,} samples are over the limit of {MAX_SAMPLES:,}; {_USE_THE_LIBRARY}",
        )
    refuse(limit_violations(request))
    options = Options.checked(
        strategy=Strategy.QUEUE if request.strategy == request.QUEUE else Strategy.BEST_FIT,
        data_parallel_size=request.data_parallel_size,
        warmup_steps=request.warmup_steps,
        warmup_initial_tokens=request.warmup_initial_tokens,
        buffer_size=request.buffer_size,
        seed=request.seed,
        allow_oversize=request.allow_oversize,
    )
    budget = options.budget(_token_budget(request, shape_context_length))
    lengths = checked_lengths(
        np.asarray(request.sample_lengths, np.int32), budget.full, options.allow_oversize
    )
    _check_size(_least_bytes(lengths, budget.full, options.ranks))
    plan = plan_checked(lengths, budget, options)
    response = PlanBatchesResponse(token_budget=plan.token_budget, efficiency=plan.efficiency)
    _check_size(response.ByteSize() + _plan_bytes(plan))
    add = response.batches.add
    for samples, tokens, step, rank, oversize in plan:
        add(samples=samples, tokens=tokens, step=step, rank=rank, oversize=oversize)
    return response


def _token_budget(request: PlanBatchesRequest, shape_context_length: int | None) -> int:
    if bool(request.token_budget) == bool(request.shape):
        raise invalid_budget("set exactly one of token_budget and shape")
    if not request.shape:
        return request.token_budget
    if request.allow_oversize:
        raise invalid_budget(
            "allow_oversize can't be used with shape: it is not validated for longer samples"
        )
    if shape_context_length is None:
        raise NotFound("VERSION_NOT_FOUND", f"{quote(request.shape)} is not a validated version")
    return shape_context_length


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise InvalidArgument(
            "LIMIT_EXCEEDED",
            f"the plan for these samples is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB for "
            f"a message; {_USE_THE_LIBRARY}",
        )


def _least_bytes(lengths: Lengths, budget: int, ranks: int) -> int:
    """A size known before planning: no two samples over half the budget share a batch."""
    apart = np.flatnonzero(lengths > budget // 2)
    return _batches_bytes(_varint_bytes(apart), lengths[apart], budget, ranks)


def _plan_bytes(plan: BatchPlan) -> int:
    """The encoded size of the batches. Building them to find out would take many seconds."""
    samples = np.add.reduceat(_varint_bytes(plan.samples), plan.offsets[:-1])
    return _batches_bytes(samples, plan.tokens, plan.token_budget, plan.data_parallel_size)


def _batches_bytes(samples: Lengths, tokens: Integers | Lengths, budget: int, ranks: int) -> int:
    """The size of batches whose lists of samples take `samples` bytes."""
    steps_and_ranks = np.divmod(np.arange(len(tokens), dtype=np.int32), ranks)
    sizes = 1 + _varint_bytes(samples) + samples
    for field in tokens, *steps_and_ranks, tokens > budget:
        sizes += (field != 0) * (1 + _varint_bytes(field))  # a zero is left out, with its tag
    return int((1 + _varint_bytes(sizes) + sizes).sum())


def _varint_bytes(values: NDArray[Any]) -> Lengths:
    sizes = np.ones(len(values), np.int32)
    for bits in 7, 14, 21, 28:
        sizes += values >= 1 << bits
    return sizes
