"""Plans the batches of a whole data set."""

from array import array
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from trainshape.batching import best_fit, padding
from trainshape.batching.arrays import (
    Floats,
    Groups,
    Integers,
    Lengths,
    permutation,
    stable_order,
    totals,
)
from trainshape.batching.balance import balanced_order, batch_costs, idle_share
from trainshape.batching.buffer import LengthBuffer
from trainshape.batching.fixed_steps import fixed_steps
from trainshape.batching.last_step import fill_last_step
from trainshape.batching.lengths import checked_lengths, rounded_up
from trainshape.batching.options import DEFAULT_BUFFER_SIZE, Budget, Options, Strategy
from trainshape.batching.plan import BatchPlan
from trainshape.batching.repack import repack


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
    pad_to_multiple_of: int = 0,
    padded: bool = False,
    gradient_accumulation_steps: int = 1,
    balance: bool = False,
    hidden_size: int = 0,
    repack: bool = False,
    samples_per_step: int = 0,
) -> BatchPlan:
    """Group samples into batches of at most `token_budget` tokens, equally many for every rank.

    Each sample is in exactly one batch, and the same arguments give the same plan on every
    machine, so each rank can plan for itself.

    Args:
        lengths: The tokens in each sample. Batches name samples by their index here.
        token_budget: The tokens that a batch may hold, with the padding that the options name.
        strategy: `BEST_FIT` packs tightest; `QUEUE` stays close to the order of the samples.
        data_parallel_size: The ranks that each take one batch a step.
        warmup_steps: The steps over which the budget rises to `token_budget`.
        warmup_initial_tokens: The budget of step 0; 0 means 200, or `token_budget` if less.
        buffer_size: The samples that the queue chooses from.
        seed: Fixes the order of `BEST_FIT`'s batches.
        allow_oversize: Give a sample beyond the budget its own batch, in place of an error.
        pad_to_multiple_of: Each sample counts as its length, rounded up to this.
        padded: For trainers that pad: a batch counts as its samples times its longest.
        gradient_accumulation_steps: The steps in an optimizer step. The last one is whole too.
        balance: Give the ranks of a step batches of about the same cost.
        hidden_size: A sample of L tokens costs L·(6·`hidden_size` + L); 0 means 4,096.
        repack: Let `seed` also change which samples share a batch.
        samples_per_step: Each optimizer step takes the next this many samples, and is balanced.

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
        pad_to_multiple_of=pad_to_multiple_of,
        padded=padded,
        gradient_accumulation_steps=gradient_accumulation_steps,
        balance=balance,
        hidden_size=hidden_size,
        repack=repack,
        samples_per_step=samples_per_step,
    )
    budget = options.budget(token_budget)
    checked = checked_lengths(lengths, budget.full, allow_oversize, budget.multiple)
    return plan_checked(checked, budget, options)


def plan_checked(lengths: Lengths, budget: Budget, options: Options) -> BatchPlan:
    """`plan_batches`, for a caller that has checked the arguments itself."""
    ranks, sizes = options.ranks, rounded_up(lengths, budget.multiple)
    if options.samples_per_step:
        groups, step_offsets = fixed_steps(sizes, budget, options)
    else:
        groups = fill_last_step(
            _grouped(sizes, budget, options), sizes, ranks, options.accumulation
        )
        step_offsets = np.arange(0, len(groups.tokens) // ranks + 1, options.accumulation)
    idle = 0.0
    if ranks > 1 and len(lengths):
        costs = batch_costs(groups, sizes, budget.hidden_size, options.padded)
        if options.balance and not options.samples_per_step:
            order = _balanced(costs, budget, options)
            groups, costs = groups.reordered(order), costs[order]
        idle = idle_share(costs, ranks, step_offsets)
    samples, offsets, padded_tokens = groups
    tokens = padded_tokens if sizes is lengths else totals(lengths[samples], offsets)
    if options.padded:
        padded_tokens = np.maximum.reduceat(sizes[samples], offsets[:-1]) * np.diff(offsets)
    for held in samples, offsets, tokens, padded_tokens, step_offsets:
        held.setflags(write=False)
    efficiency = _efficiency(tokens, budget, ranks)
    return BatchPlan(
        samples, offsets, tokens, budget.full, ranks, efficiency, padded_tokens, step_offsets, idle
    )


def _grouped(lengths: Lengths, budget: Budget, options: Options) -> Groups:
    if options.strategy is Strategy.QUEUE:
        return _queue(lengths, budget, options, limit=len(lengths))
    if not budget.warmup_steps:
        return _pack(lengths, budget.full, options)
    limit = min(budget.warmup_steps * options.ranks, len(lengths))
    warmup = _queue(lengths, budget, options, limit)
    rest = np.delete(np.arange(len(lengths)), warmup.samples)
    packed = _pack(lengths[rest], budget.full, options, len(warmup.tokens))
    return Groups(
        np.concatenate([warmup.samples, rest[packed.samples]]),
        np.concatenate([warmup.offsets, packed.offsets[1:] + len(warmup.samples)]),
        np.concatenate([warmup.tokens, packed.tokens]),
    )


def _pack(lengths: Lengths, budget: int, options: Options, earlier_batches: int = 0) -> Groups:
    if options.repack and len(lengths):
        whole = options.ranks * options.accumulation
        return repack(lengths, budget, options.seed, options.padded, whole, earlier_batches)
    return (padding.pack if options.padded else best_fit.pack)(lengths, budget, options.seed)


def _queue(lengths: Lengths, budget: Budget, options: Options, limit: int) -> Groups:
    """The first `limit` batches that the queue gives."""
    buffer, arrivals = LengthBuffer(), None
    if options.repack:
        shuffled = permutation(len(lengths), options.seed)
        window = min(max(options.buffer_size, DEFAULT_BUFFER_SIZE), len(lengths) + 1)
        arrivals = shuffled[stable_order(shuffled // window)]
        lengths = lengths[arrivals]

    def turns() -> Iterator[None]:
        buffer_size, full = options.buffer_size, budget.full
        for length in lengths.data:
            buffer.append(length)
            while buffer.is_full(buffer_size, full):
                yield
        while buffer.count:
            yield

    tickets, ends = array("q"), array("q", [0])
    for batch, _ in enumerate(islice(turns(), limit)):
        tickets += buffer.take(budget.at(batch // options.ranks), padded=options.padded)
        buffer.flush()
        ends.append(len(tickets))
    taken, offsets = np.asarray(tickets), np.asarray(ends)
    samples = taken if arrivals is None else arrivals[taken]
    return Groups(samples, offsets, totals(lengths[taken], offsets))


def _balanced(costs: Floats, budget: Budget, options: Options) -> Integers:
    """An order of all batches. Those of a warm-up stay, since each step has its own budget."""
    order = np.arange(len(costs))
    if (warmup := budget.warmup_steps * options.ranks) < len(costs):
        seed = None if options.strategy is Strategy.QUEUE else options.seed
        order[warmup:] = warmup + balanced_order(costs[warmup:], options.ranks, seed)
    return order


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
