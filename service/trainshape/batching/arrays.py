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


def stable_order(keys: Lengths) -> Integers:
    """The indices that sort `keys`, which are not negative; ties go by index.

    It sorts the low 16 bits and then the high ones: numpy sorts 16-bit numbers by radix,
    several times as fast as wider ones.
    """
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    if keys.max(initial=0) >> 16:
        high = (keys >> 16).astype(np.uint16)
        order = order[np.argsort(high[order], kind="stable")]
    return order


def permutation(count: int, seed: int) -> Integers:
    """0 to `count` - 1, shuffled.

    The keys are SplitMix64's output, since numpy's generators may change from release to release.
    """
    states = np.arange(1, count + 1, dtype=np.uint64)
    states *= 0x9E37_79B9_7F4A_7C15
    states += seed % 2**64
    for shift, factor in (30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB):
        states ^= states >> shift
        states *= factor
    # Its last round changes only the low 33 bits, which are dropped here.
    states >>= 33
    return stable_order(states.astype(np.int32))
