"""What a plan is made of."""

from dataclasses import dataclass
from enum import IntEnum

from trainshape.domain.errors import quote


class Op(IntEnum):
    """What makes one tensor of a group. The numbers are those of `UnshardStep.Op` in the API."""

    CONCAT = 1
    ZIGZAG_CONCAT = 2
    SUM = 3
    AVERAGE = 4
    PICK = 5
    TRIM = 6
    REGROUP = 7


@dataclass(frozen=True, kw_only=True)
class Step:
    """One pass over a list of tensors. Each group of positions in it becomes one tensor.

    The fields mean what they do in the API's `UnshardStep`.
    """

    op: Op
    axis: str = ""
    dim: int | None = None
    dim_name: str = ""
    groups: tuple[tuple[int, ...], ...]
    part_weights: tuple[int, ...] = ()
    sequence_lengths: tuple[int, ...] = ()
    size: int = 0
    part_copies: tuple[int, ...] = ()
    part_groups: int = 0


@dataclass(frozen=True)
class Plan:
    """The steps from the shards, listed by rank, to the full tensor."""

    steps: tuple[Step, ...]
    ndim: int | None = None
    """How many dims each shard must have, where that is known."""


def describe(step: Step) -> str:
    axis = f" over {quote(step.axis)}" if step.axis else ""
    dim = f" along {quote(step.dim_name)}" if step.dim_name else ""
    return f"{step.op.name}{axis}{dim}"
