"""Lets the seed choose which samples share a batch, but not how many batches there are.

A trainer counts an epoch's steps once, so every seed must give equally many. The batches are
therefore packed from *slots*, which no seed changes: samples of about the same length get slots as
long as the longest of them, and the seed deals them out among those slots.
"""

from collections.abc import Callable

import numpy as np

from trainshape.batching import best_fit, padding
from trainshape.batching.arrays import (
    Groups,
    Integers,
    Lengths,
    longest_first,
    permutation,
    running_total,
    stable_order,
    totals,
)

# Slots are tried from this part of the mean length down, each time two thirds as coarse.
_COARSEST = 24
_TRIES = 7
# Few samples have few others of their length to stand in for them, so their batches also trade.
_MAX_ROUNDS = 96
_SAMPLES_IN_ALL_ROUNDS = 1_000_000
# Keeps each use of the seed apart from the others.
_STREAM = 0x5851_F42D_4C95_7F2D


def repack(
    lengths: Lengths, budget: int, seed: int, padded: bool, whole: int, earlier: int
) -> Groups:
    """At most 1% more batches, counting `earlier` ones and up to a multiple of `whole`."""
    order = longest_first(lengths)
    descending = lengths[order]
    count_batches = padding.count_batches if padded else best_fit.count_batches
    needed = earlier + count_batches(descending, budget)
    needed += -needed % whole
    allowed = min(needed + needed // 100, earlier + len(lengths)) // whole * whole - earlier
    slots = _slots(descending, budget, lambda slots: count_batches(slots, budget) <= allowed)
    places, offsets, _ = (padding.pack if padded else best_fit.pack)(slots, budget, seed)
    shuffled = permutation(len(slots), seed + _STREAM)
    samples = order[shuffled[longest_first(slots[shuffled])]][places]
    if not padded:
        for turn in range(min(_MAX_ROUNDS, _SAMPLES_IN_ALL_ROUNDS // len(lengths))):
            samples, offsets = _traded(
                samples, offsets, lengths, budget, seed + _STREAM * (turn + 2)
            )
    return Groups(samples, offsets, totals(lengths[samples], offsets))


def _slots(descending: Lengths, budget: int, fit: Callable[[Lengths], bool]) -> Lengths:
    """The coarsest slots that `fit`, longest first."""
    width = int(descending.sum(dtype=np.int64)) // len(descending) // _COARSEST
    oversize = np.arange(np.count_nonzero(descending > budget) + 1)[: len(descending)]
    for _ in range(_TRIES):
        if width < 2:
            break
        firsts = np.union1d(oversize, np.flatnonzero(np.diff((descending - 1) // width)) + 1)
        slots = descending[firsts].repeat(np.diff(firsts, append=len(descending)))
        if fit(slots):
            return slots
        width = width * 2 // 3
    return descending


def _traded(
    samples: Integers, offsets: Integers, lengths: Lengths, budget: int, seed: int
) -> tuple[Integers, Integers]:
    """Pair the batches at random. Each pair swaps some of its samples, if both then still fit."""
    count = len(offsets) - 1
    homes = permutation(count, seed).repeat(np.diff(offsets))
    shuffled = permutation(len(samples), seed + _STREAM // 2)
    shuffled = shuffled[stable_order(homes[shuffled])]
    samples, homes = samples[shuffled], homes[shuffled]
    offsets, before = running_total(np.bincount(homes)), running_total(lengths[samples])
    rooms = min(budget, int(before[-1])) - np.diff(before[offsets])

    # An even batch offers its samples from a cut on; the next gives its first, as few as will do.
    cuts = np.flatnonzero((homes % 2 == 0) & (homes < count - 1))
    givers = homes[cuts]
    border = offsets[givers + 1]
    offered = before[border] - before[cuts]
    ends = before.searchsorted(before[border] + offered - rooms[givers + 1])
    ends = ends.clip(min=border + (cuts == offsets[givers]))  # no batch is left empty
    returned = before[ends.clip(max=len(samples))] - before[border]
    fits = (ends <= offsets[givers + 2]) & (returned - offered <= rooms[givers])
    fits &= (rooms[givers] >= 0) & (rooms[givers + 1] >= 0)
    fits &= (cuts > offsets[givers]) | (ends < offsets[givers + 2])  # or they only change places
    chosen = np.flatnonzero(fits)
    chosen = chosen[np.diff(givers[chosen], append=count) > 0]

    moving = np.zeros(len(samples) + 1, np.int64)
    moving[cuts[chosen]] += 1
    moving[ends[chosen]] -= 1
    homes ^= moving.cumsum()[:-1]
    return samples[stable_order(homes)], running_total(np.bincount(homes))
