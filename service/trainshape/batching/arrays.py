"""Array types, and orders that are the same under every numpy release."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Lengths = NDArray[np.int32]


class Groups(NamedTuple):
    """Batches end to end: batch `b` holds `samples[offsets[b]:offsets[b + 1]]`."""

    samples: Integers
    offsets: Integers
    tokens: Integers


def running_total(values: Integers | Lengths) -> Integers:
    """Element `i` is the sum of `values[:i]`, up to and including the sum of all."""
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, dtype=np.int64, out=totals[1:])
    return totals


def sort_by(keys: Integers, indices: Integers | NDArray[np.uint32]) -> Integers:
    """`indices` (below 2³²) in the order of `keys` (within ±2³¹), ties by index. Reuses `keys`.

    Sorting the pairs as single numbers is several times as fast as a stable argsort.
    """
    keys <<= 32
    keys |= indices
    keys.sort()
    keys &= 0xFFFF_FFFF
    return keys


def permutation(count: int, seed: int) -> Integers:
    """0 to `count` - 1, shuffled.

    The keys are SplitMix64's output, since numpy's generators may change from release to release.
    """
    indices = np.arange(count, dtype=np.int64)
    states = (indices + 1).view(np.uint64)
    states *= 0x9E37_79B9_7F4A_7C15
    states += seed % 2**64
    for shift, factor in (30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB):
        states ^= states >> shift
        states *= factor
    # Its last round changes only the low 33 bits, which are dropped here.
    states >>= 33
    return sort_by(states.view(np.int64), indices)
