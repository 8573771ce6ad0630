"""Fused dims: how their parts are stated, and where each part's entries lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from trainshape.domain.errors import InvalidArgument, Reason


@dataclass(frozen=True)
class FusedParts:
    """The parts of a fused dim, such as Q, K and V. Unsharded, each is whole, one after another.

    With only `weights`, each shard holds a slice of every part.
    """

    weights: Sequence[int]
    """The parts' relative sizes in the full tensor."""
    groups: int = 0
    """If not 0, the parts repeat this many times along the dim, and shards are consecutive pieces
    of that. Megatron's QKV repeats once a query group."""
    copies: Sequence[int] = ()
    """For each part, how many neighbouring ranks hold the same slice of it."""


class _Message(Protocol):
    @property
    def weights(self) -> Sequence[int]: ...


Fused: TypeAlias = Sequence[int] | Mapping[str, Any] | _Message
"""The weights alone, or a `FusedParts`: an object, a message or its JSON."""


def read_parts(stated: Any) -> FusedParts:
    if hasattr(stated, "weights"):
        return FusedParts(stated.weights, stated.groups, stated.copies)
    try:
        parts = FusedParts(**stated) if isinstance(stated, Mapping) else FusedParts(stated)
        len(parts.weights), len(parts.copies)
    except TypeError:
        message = "Fused parts are a list of weights, or have the keys weights, groups and copies"
        raise InvalidArgument(Reason.INVALID_FUSED_PARTS, message) from None
    return parts


def part_lengths(extent: int, weights: Sequence[int]) -> list[int]:
    total = sum(weights)
    if any(extent * weight % total for weight in weights):
        message = f"{extent} entries do not divide in the proportions of the fused parts"
        raise InvalidArgument(Reason.INVALID_SHARDS, message)
    return [extent * weight // total for weight in weights]
