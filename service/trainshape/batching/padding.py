"""Batches for a trainer that pads each sample to its batch's longest."""

from bisect import bisect_left

import numpy as np

from trainshape.batching.arrays import (
    Groups,
    Integers,
    Lengths,
    longest_first,
    permutation,
    totals,
)


def pack(lengths: Lengths, budget: int, seed: int) -> Groups:
    """Neighbours in length share a batch, which takes the fewest batches that there can be."""
    order = longest_first(lengths)
    descending = lengths[order]
    offsets = _offsets(descending, budget)
    groups = Groups(order, offsets, totals(descending, offsets))
    return groups.reordered(permutation(len(offsets) - 1, seed))


def count_batches(descending: Lengths, budget: int) -> int:
    """How many batches `pack` makes."""
    return len(_offsets(descending, budget)) - 1


def _offsets(descending: Lengths, budget: int) -> Integers:
    lengths, parts, start = descending.data, [], 0
    while start < len(lengths):
        # All batches with this many samples at once.
        each = min(budget // lengths[start], len(lengths)) or 1
        end = bisect_left(lengths, -(budget // (each + 1)), start + 1, key=lambda length: -length)
        parts.append(np.arange(start, end, each))
        start += len(parts[-1]) * each
    return np.concatenate([*parts, [len(lengths)]])
