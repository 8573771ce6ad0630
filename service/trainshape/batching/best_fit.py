"""Best-fit decreasing, which places each run of equal lengths at once."""

from array import array
from collections.abc import Iterable
from heapq import heappop, heappush

import numpy as np

from trainshape.batching.arrays import (
    Groups,
    Integers,
    Lengths,
    longest_first,
    permutation,
    ranges,
    running_total,
    stable_order,
    totals,
)
from trainshape.batching.bands import place_by_bands

# Placing by runs takes as long for each run as placing by bands takes for about this many samples,
# and the bands themselves as long as this many runs.
_SAMPLES_A_RUN = 20
_RUNS_FOR_BANDS = 10_000

# A span is four 32-bit numbers in one integer: its room, first batch, width and samples held. It
# sorts by room as a tuple would, but millions of tuples would not fit in memory.
_ROOM, _FIRST, _WIDTH = 96, 64, 32
_MASK = 0xFFFF_FFFF


def pack(lengths: Lengths, budget: int, seed: int) -> Groups:
    """Batches of all of `lengths`, shuffled by `seed`. A sample beyond `budget` goes alone."""
    runs = _runs(lengths)
    if runs is None:
        return _pack_by_bands(lengths, budget, seed)
    positions, offsets, tokens = _assign(*_place(*runs, budget), seed)
    order = longest_first(lengths)
    samples = np.empty(len(lengths), np.int64)
    samples[positions] = order
    return Groups(samples, offsets, tokens)


def count_batches(descending: Lengths, budget: int) -> int:
    """How many batches `pack` makes."""
    runs = _runs(descending)
    return _place(*runs, budget)[1] if runs else place_by_bands(descending, budget)[1]


def place_few(descending: list[int], budget: int) -> "array[int]":
    """The batch of each sample. For a short list, numpy's calls would cost more than the work."""
    return _place(descending, [1] * len(descending), budget)[0][::5]


def _pack_by_bands(lengths: Lengths, budget: int, seed: int) -> Groups:
    order = longest_first(lengths)
    descending = lengths[order]
    batches, count = place_by_bands(descending, budget)
    batches = permutation(count, seed).astype(np.int32)[batches]
    offsets = running_total(np.bincount(batches))
    by_batch = stable_order(batches)
    return Groups(order[by_batch], offsets, totals(descending[by_batch], offsets))


def _assign(
    placements: "array[int]", batch_count: int, seed: int
) -> tuple[Integers, Integers, Integers]:
    """Each sample's place in the plan, longest sample first; the batches' offsets and tokens."""
    first, width, held, each, length = np.asarray(placements).reshape(-1, 5).T
    shuffled = permutation(batch_count, seed)

    def total_by_batch(amounts: Integers) -> Integers:
        # An amount starts at a span's first batch and stops after its last.
        changes = np.zeros(batch_count + 1, np.int64)
        np.add.at(changes, first, amounts)
        np.subtract.at(changes, first + width, amounts)
        sums = np.empty(batch_count, np.int64)
        sums[shuffled] = changes.cumsum(out=changes)[:-1]
        return sums

    tokens = total_by_batch(np.multiply(each, length, dtype=np.int64))
    offsets = running_total(total_by_batch(each.astype(np.int64)))
    starts = offsets[shuffled][ranges(first, width)]
    starts += np.repeat(held, width)
    return ranges(starts, np.repeat(each, width)), offsets, tokens


def _runs(lengths: Lengths) -> tuple[memoryview, memoryview] | None:
    """The distinct lengths, longest first, and how often each occurs; None if they are too many."""
    if lengths.max(initial=0) < len(lengths):
        # Counting is far quicker than sorting, and here takes no more memory.
        tally = np.bincount(lengths)
        distinct = np.flatnonzero(tally)
        counts = tally[distinct]
    else:
        distinct, counts = np.unique(lengths, return_counts=True)
    if len(distinct) > _RUNS_FOR_BANDS + len(lengths) // _SAMPLES_A_RUN:
        return None
    return distinct[::-1].data, counts[::-1].data


def _place(lengths: Iterable[int], counts: Iterable[int], budget: int) -> tuple["array[int]", int]:
    """Place the runs, longest first. Returns the placements and the number of batches.

    The tightest batch that fits a sample stays the tightest until no more of that length fit, and
    batches with equal room fill alike. So the unit of work is a *span*: consecutive batches with
    the same room. A placement is five numbers: a span's first batch, its width, the samples that
    each of its batches holds and receives, and their length. The work follows the number of
    distinct lengths.
    """
    placements = array("i")
    usable: list[int] = []  # spans with room for this length; the tightest is last
    waiting: list[int] = []  # a heap of the other spans, negated; the roomiest is first
    opened = 0
    for length, count in zip(lengths, counts, strict=True):
        fits = -(length << _ROOM)
        while waiting and waiting[0] <= fits:
            usable.append(-heappop(waiting))
        while count:
            if usable:
                span = usable.pop()
                room, first = span >> _ROOM, span >> _FIRST & _MASK
                width, held = span >> _WIDTH & _MASK, span & _MASK
                each = room // length
            else:
                room, first, held = max(budget, length), opened, 0
                each = room // length
                width = count // each or 1
                opened += width
            if count < each * width:
                used = count // each or 1
                if used < width:
                    rest = first + used << _FIRST | width - used << _WIDTH
                    usable.append(room << _ROOM | rest | held)
                width = used
                if count < each:
                    each = count
            placements.extend((first, width, held, each, length))
            count -= each * width
            room -= each * length
            span = room << _ROOM | first << _FIRST | width << _WIDTH | held + each
            if room >= length:
                usable.append(span)
            elif room:
                heappush(waiting, -span)
    return placements, opened
