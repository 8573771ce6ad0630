"""Finds two ranks that must hold different shards, and hold the same."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainshape.checkpoints.gathering import Holder, place_of, uses_of
from trainshape.checkpoints.layouts import Rule
from trainshape.domain.errors import InvalidArgument, Reason
from trainshape.unshard.replicas import same_bits

Cut = tuple[Rule, Sequence[Holder]]
"""A tensor that a rule cuts, and the ranks that hold it."""

_SAMPLE_ENTRIES = 64


def check_no_repeats(tensors: Sequence[Cut]) -> None:
    """A file was then copied over another rank's, or the mesh calls copies shards."""
    settled: set[tuple[Path, tuple[str, ...]]] = set()
    for rule, holders in tensors:
        axes = tuple(use.axis for use in uses_of(rule.dims))
        seen: dict[bytes, Holder] = {}
        for holder in holders:
            # One tensor tells a file from the others along its axes, unless it is constant.
            if (holder.path, axes) in settled:
                continue
            sample = np.ravel(holder.stored.load())[:_SAMPLE_ENTRIES]
            if sample[1:].tobytes() == sample[:-1].tobytes():
                continue
            settled.add((holder.path, axes))
            first = seen.setdefault(sample.tobytes(), holder)
            is_apart = place_of(rule.dims, first.axes) != place_of(rule.dims, holder.axes)
            if is_apart and _hold_the_same(first.path, holder.path, tensors):
                raise InvalidArgument(
                    Reason.DUPLICATE_RANK,
                    f"{first.path} and {holder.path} hold the same shards, where the mesh gives "
                    "them different ones. Check the files and the mesh",
                )


def _hold_the_same(one: Path, other: Path, tensors: Sequence[Cut]) -> bool:
    for _, holders in tensors:
        pair = [holder.stored for holder in holders if holder.path in (one, other)]
        if len(pair) == 2 and (
            pair[0].shape != pair[1].shape or not same_bits(pair[0].load(), pair[1].load())
        ):
            return False
    return True
