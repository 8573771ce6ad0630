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
    distinct, counts = np.unique(lengths, return_counts=True)
    placements, batch_count = _place(distinct[::-1].data, counts[::-1].data, budget)
    places = _place_of_each_sample(placements, permutation(batch_count, seed))
    del distinct, counts, placements  # as large as the plan, if all lengths differ
    offsets = running_total(np.bincount(places))
    longest_first = sort_by(np.negative(lengths, dtype=np.int64), np.arange(len(lengths)))
    return Groups(sort_by(places, longest_first), offsets)


def _place(lengths: memoryview, counts: memoryview, budget: int) -> tuple["array[int]", int]:
    """Place the runs, longest first. Returns the placements and the number of batches.

    The tightest batch that fits a sample stays the tightest until no more of that length fit, and
    batches with equal room fill alike. So the unit of work is a *span*: consecutive batches with
    the same room. A placement is three numbers: a span's first batch, its width, and the samples
    that each of its batches receives. The work follows the number of distinct lengths.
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
            placements.extend((first, width, each))
            count -= each * width
            room -= each * length
            if room >= length:
                usable.append(room << 64 | first << 32 | width)
            elif room:
                heappush(waiting, -(room << 64 | first << 32 | width))
    return placements, opened


def _place_of_each_sample(placements: "array[int]", place_of_batch: Integers) -> Integers:
    """Where in the plan each sample's batch stands, longest sample first."""
    first, width, each = np.asarray(placements).reshape(-1, 3).T
    batches = np.repeat(first - running_total(width)[:-1], width)
    batches += np.arange(len(batches))
    return np.repeat(place_of_batch[batches], np.repeat(each, width))
