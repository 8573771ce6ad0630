"""Best-fit decreasing, which places each run of equal lengths at once."""

from array import array
from heapq import heappop, heappush

import numpy as np

from trainshape.batching.arrays import (
    Groups,
    Integers,
    Lengths,
    permutation,
    running_total,
    sort_by,
)


def pack(lengths: Lengths, budget: int, seed: int) -> Groups:
    """Batches of all of `lengths`, shuffled by `seed`. A sample beyond `budget` goes alone."""
    places, offsets, tokens = _assign(lengths, budget, seed)
    indices = np.arange(len(lengths), dtype=np.uint32)
    longest_first = sort_by(np.negative(lengths, dtype=np.int64), indices)
    return Groups(sort_by(places, longest_first), offsets, tokens)


def _assign(lengths: Lengths, budget: int, seed: int) -> tuple[Integers, Integers, Integers]:
    """Each sample's batch, longest sample first, and the batches' offsets and tokens."""
    placements, batch_count = _place(*_runs(lengths), budget)
    first, width, each, length = np.asarray(placements).reshape(-1, 4).T
    shuffled = permutation(batch_count, seed)

    def total_by_batch(amounts: Integers) -> Integers:
        # An amount starts at a span's first batch and stops after its last.
        changes = np.zeros(batch_count + 1, np.int64)
        np.add.at(changes, first, amounts)
        np.subtract.at(changes, first + width, amounts)
        totals = np.empty(batch_count, np.int64)
        totals[shuffled] = changes.cumsum(out=changes)[:-1]
        return totals

    tokens = total_by_batch(np.multiply(each, length, dtype=np.int64))
    offsets = running_total(total_by_batch(each.astype(np.int64)))
    batches = np.repeat(first - running_total(width)[:-1], width)
    batches += np.arange(len(batches), dtype=np.uint32)
    batches = shuffled[batches]
    return np.repeat(batches, np.repeat(each, width)), offsets, tokens


def _runs(lengths: Lengths) -> tuple[memoryview, memoryview]:
    """The distinct lengths, longest first, and how often each occurs."""
    distinct, counts = np.unique(lengths, return_counts=True)
    return distinct[::-1].data, counts[::-1].data


def _place(lengths: memoryview, counts: memoryview, budget: int) -> tuple["array[int]", int]:
    """Place the runs, longest first. Returns the placements and the number of batches.

    The tightest batch that fits a sample stays the tightest until no more of that length fit, and
    batches with equal room fill alike. So the unit of work is a *span*: consecutive batches with
    the same room. A placement is four numbers: a span's first batch, its width, the samples that
    each of its batches receives, and their length. The work follows the number of distinct lengths.
    """
    placements = array("i")
    # A span is one integer, which sorts by room: millions of tuples would not fit in memory.
    usable: list[int] = []  # spans with room for this length; the tightest is last
    waiting: list[int] = []  # a heap of the other spans, negated; the roomiest is first
    opened = 0
    for length, count in zip(lengths, counts, strict=True):
        fits = -(length << 64)
        while waiting and waiting[0] <= fits:
            usable.append(-heappop(waiting))
        while count:
            if usable:
                span = usable.pop()
                room, first, width = span >> 64, span >> 32 & 0xFFFF_FFFF, span & 0xFFFF_FFFF
                each = room // length
            else:
                room, first = max(budget, length), opened
                each = room // length
                width = count // each or 1
                opened += width
            if count < each * width:
                used = count // each or 1
                if used < width:
                    usable.append(room << 64 | first + used << 32 | width - used)
                width = used
                if count < each:
                    each = count
            placements.extend((first, width, each, length))
            count -= each * width
            room -= each * length
            if room >= length:
                usable.append(room << 64 | first << 32 | width)
            elif room:
                heappush(waiting, -(room << 64 | first << 32 | width))
    return placements, opened
