"""Plans the batches of a whole data set."""

from array import array
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from trainshape.batching.arrays import Groups, Integers, Lengths
from trainshape.batching.best_fit import pack
from trainshape.batching.buffer import LengthBuffer
from trainshape.batching.last_step import fill_last_step
from trainshape.batching.lengths import checked_lengths
from trainshape.batching.options import DEFAULT_BUFFER_SIZE, Budget, Options, Strategy
from trainshape.batching.plan import BatchPlan


def plan_batches(
    lengths: ArrayLike,
    token_budget: int,
    *,
    strategy: Strategy | str = Strategy.BEST_FIT,
    data_parallel_size: int = 1,
    warmup_steps: int = 0,
    warmup_initial_tokens: int = 0,
    buffer_size: int = DEFAULT_BUFFER_SIZE,
    seed: int = 0,
    allow_oversize: bool = False,
) -> BatchPlan:
    """Group samples into batches of at most `token_budget` tokens, equally many for every rank.

    Each sample is in exactly one batch, and the same arguments give the same plan on every
    machine, so each rank can plan for itself.

    Args:
        lengths: The tokens in each sample. Batches name samples by their index here.
        token_budget: The tokens that a batch may hold, not counting padding.
        strategy: `BEST_FIT` packs tightest; `QUEUE` stays close to the order of the samples.
        data_parallel_size: The ranks that each take one batch a step.
        warmup_steps: The steps over which the budget rises to `token_budget`.
        warmup_initial_tokens: The budget of step 0; 0 means 200, or `token_budget` if less.
        buffer_size: The samples that the queue chooses from.
        seed: Fixes the order of `BEST_FIT`'s batches.
        allow_oversize: Give a sample beyond the budget its own batch, in place of an error.

    Raises:
        InvalidArgument: A `ValueError` with a `reason`, such as `SAMPLE_TOO_LONG`.

    >>> plan = plan_batches([30, 40, 15, 5, 10], 50, strategy="QUEUE")
    >>> list(plan.for_rank(0))
    [[0, 2, 3], [1, 4]]
    """
    options = Options(
        strategy=strategy,
        data_parallel_size=data_parallel_size,
        warmup_steps=warmup_steps,
        warmup_initial_tokens=warmup_initial_tokens,
        buffer_size=buffer_size,
        seed=seed,
        allow_oversize=allow_oversize,
    )
    budget = options.budget(token_budget)
    return plan_checked(checked_lengths(lengths, budget.full, allow_oversize), budget, options)


def plan_checked(lengths: Lengths, budget: Budget, options: Options) -> BatchPlan:
    """`plan_batches`, for a caller that has checked the arguments itself."""
    if options.strategy is Strategy.QUEUE:
        groups = _queue(lengths, budget, options, limit=len(lengths))
    else:
        groups = _best_fit(lengths, budget, options)
    samples, offsets, tokens = fill_last_step(groups, lengths, options.ranks)
    for held in samples, offsets, tokens:
        held.setflags(write=False)
    efficiency = _efficiency(tokens, budget, options.ranks)
    return BatchPlan(samples, offsets, tokens, budget.full, options.ranks, efficiency)


def _queue(lengths: Lengths, budget: Budget, options: Options, limit: int) -> Groups:
    """The first `limit` batches that the queue gives."""
    buffer = LengthBuffer()

    def turns() -> Iterator[None]:
        buffer_size, full = options.buffer_size, budget.full
        for length in lengths.data:
            buffer.append(length)
            while buffer.is_full(buffer_size, full):
                yield
        while buffer.count:
            yield

    samples, offsets = array("q"), array("q", [0])
    for batch, _ in enumerate(islice(turns(), limit)):
        samples += buffer.take(budget.at(batch // options.ranks))
        buffer.flush()
        offsets.append(len(samples))
    tokens = np.add.reduceat(lengths[samples], offsets[:-1], dtype=np.int64)
    return Groups(np.asarray(samples), np.asarray(offsets), tokens)


def _best_fit(lengths: Lengths, budget: Budget, options: Options) -> Groups:
    if not budget.warmup_steps:
        return pack(lengths, budget.full, options.seed)
    limit = min(budget.warmup_steps * options.ranks, len(lengths))
    warmup = _queue(lengths, budget, options, limit)
    rest = np.delete(np.arange(len(lengths)), warmup.samples)
    packed = pack(lengths[rest], budget.full, options.seed)
    return Groups(
        np.concatenate([warmup.samples, rest[packed.samples]]),
        np.concatenate([warmup.offsets, packed.offsets[1:] + len(warmup.samples)]),
        np.concatenate([warmup.tokens, packed.tokens]),
    )


def _efficiency(tokens: Integers, budget: Budget, ranks: int) -> float:
    # Python's integers, since a budget may be of any size.
    warmup, rest = np.split(tokens, [min(budget.warmup_steps * ranks, len(tokens))])
    filled = int(rest.clip(max=min(budget.full, np.iinfo(np.int64).max)).sum())
    offered = budget.full * len(rest)
    for batch, held in enumerate(warmup.data):
        room = budget.at(batch // ranks)
        filled += min(held, room)
        offered += room
    return filled / offered if offered else 0.0
