"""Checks that two copies of a tensor are equal."""

import numpy as np

from trainshape.domain.errors import InvalidArgument, Reason
from trainshape.unshard.tensors import BLOCK_BYTES, Array


def check_equal(expected: Array, found: Array, what: str) -> None:
    """For arrays of one shape and dtype. NaN matches NaN. `what` names the two in the error."""
    if same_bits(expected, found):
        return
    with np.errstate(invalid="ignore"):
        differs = (expected != found) & ~(np.isnan(expected) & np.isnan(found))
    if differs.any():
        index = tuple(map(int, np.unravel_index(differs.argmax(), expected.shape)))
        raise InvalidArgument(
            Reason.REPLICA_MISMATCH,
            f"{what} differ in {np.count_nonzero(differs)} of {expected.size} entries, first at "
            f"{list(index)}: {expected[index].item()} and {found[index].item()}",
        )


def same_bits(first: Array, second: Array) -> bool:
    """Many times faster than comparing bfloat16 or float8 as numbers, and needs no memory."""
    one, other = (np.ravel(each).view(np.uint8) for each in (first, second))
    return all(
        np.array_equal(one[start : start + BLOCK_BYTES], other[start : start + BLOCK_BYTES])
        for start in range(0, one.size, BLOCK_BYTES)
    )
