"""Array types, and orders that are the same under every numpy release."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Lengths = NDArray[np.int32]
Floats = NDArray[np.float64]


class Groups(NamedTuple):
    """Batches end to end: batch `b` holds `samples[offsets[b]:offsets[b + 1]]`."""

    samples: Integers
    offsets: Integers
    tokens: Integers

    def reordered(self, order: Integers) -> "Groups":
        counts = np.diff(self.offsets)[order]
        samples = self.samples[ranges(self.offsets[order], counts)]
        return Groups(samples, running_total(counts), self.tokens[order])


def running_total(values: Integers | Lengths) -> Integers:
    """Element `i` is the sum of `values[:i]`, up to and including the sum of all."""
    sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, dtype=np.int64, out=sums[1:])
    return sums


def totals(values: Integers | Lengths, offsets: Integers) -> Integers:
    """The sum of the values from each offset to the next. No group is empty."""
    return np.add.reduceat(values, offsets[:-1], dtype=np.int64)


def ranges(starts: Integers, counts: Integers | Lengths) -> Integers:
    """End to end, `counts[i]` consecutive numbers from each `starts[i]`. No count is 0."""
    ends = running_total(counts)
    steps = np.ones(ends[-1], np.int64)
    steps[:1] = starts[:1]
    steps[ends[1:-1]] = np.diff(starts) - counts[:-1] + 1
    return steps.cumsum(out=steps)


def stable_order(keys: Integers | Lengths) -> Integers:
    """The indices that sort `keys`, which are from 0 to 2³¹ - 1; ties go by index.

    numpy's stable sort is quick only for 16-bit numbers. Wider keys are made unique by their
    index, so that its plain sort, which is several times as fast, gives the same order.
    """
    if not keys.max(initial=0) >> 16:
        return np.argsort(keys.astype(np.uint16), kind="stable")
    order = keys.astype(np.int64)
    order <<= 32
    order |= np.arange(len(keys), dtype=np.uint32)
    order.sort()
    order &= 0xFFFF_FFFF
    return order


def longest_first(lengths: Lengths) -> Integers:
    return stable_order(lengths.max(initial=0) - lengths)


def permutation(count: int, seed: int) -> Integers:
    """0 to `count` - 1, shuffled."""
    return stable_order(random_keys(count, seed))


def random_keys(count: int, seed: int) -> Lengths:
    """31 bits each of SplitMix64's output: numpy's generators may change with its releases."""
    states = np.arange(1, count + 1, dtype=np.uint64)
    states *= 0x9E37_79B9_7F4A_7C15
    states += seed % 2**64
    for shift, factor in (30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB):
        states ^= states >> shift
        states *= factor
    # Its last round changes only the low 33 bits, which are dropped here.
    states >>= 33
    return states.astype(np.int32)
