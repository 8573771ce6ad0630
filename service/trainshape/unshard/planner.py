"""Turns a layout and a list of ranks into a plan."""

import operator
from collections.abc import Iterable, Mapping, Sequence

from trainshape.domain.errors import InvalidArgument, Reason, limit_exceeded, quote
from trainshape.unshard.dims import Dim, Use, parse_dims
from trainshape.unshard.grid import group_ranks
from trainshape.unshard.plans import Op, Plan, Step
from trainshape.unshard.ranks import Axis, Rank, read_axes

MAX_SEQUENCES = 1_048_576
MAX_PARTS = 65_536

_LARGEST = 2**63 - 1


def plan_unshard(
    dims: str,
    ranks: Sequence[Rank],
    *,
    sequence_lengths: Sequence[int] = (),
    fused_parts: Mapping[str, Sequence[int]] | None = None,
    true_sizes: Mapping[str, int] | None = None,
) -> Plan:
    """Plan how to rebuild a tensor. The plan holds for every tensor with this layout.

    Args:
        dims: The layout, such as `b[dp] s[cp:zigzag] h # tp:replicated`.
        ranks: One entry for each shard: `{"tp": (rank, size)}`, or the ranks of a launch plan.
        sequence_lengths: The padded length of each packed sequence. Zigzag cuts and cuts by `cp`
            then divide each sequence.
        fused_parts: The relative sizes of the parts in a dim, by its name: `{"qkv": [4, 1, 1]}`.
        true_sizes: The size of a dim without the padding at its end, by its name.

    Raises:
        ValueError: With a `reason` such as `INVALID_DIMS` or `MISSING_RANK`.
    """
    layout = parse_dims(dims)
    _check_limits(sequence_lengths, fused_parts or {})
    axes = read_axes(ranks)
    undone: list[tuple[int | None, Use]] = [(None, use) for use in layout.declarations]
    undone += [(index, use) for index, dim in enumerate(layout.dims) for use in dim.uses[::-1]]
    groups = group_ranks([use.axis for _, use in undone], axes, len(ranks))
    lengths = _lengths_by_axis(layout.dims, axes, sequence_lengths)
    weights = _weights_by_axis(layout.dims, axes, fused_parts or {}, lengths)

    steps = [
        Step(
            op=use.op,
            axis=use.axis,
            dim=index if use.cuts else None,
            dim_name=layout.dims[index].name if use.cuts and index is not None else "",
            groups=groups[use.axis],
            part_weights=weights.get(use.axis, ()),
            sequence_lengths=lengths.get(use.axis, ()),
        )
        for index, use in undone
        if use.axis in groups
    ]
    steps += _trims(layout.dims, true_sizes or {}, fused_parts or {})
    return Plan(tuple(steps), ndim=len(layout.dims))


def _check_limits(lengths: Sequence[int], fused_parts: Mapping[str, Sequence[int]]) -> None:
    if len(lengths) > MAX_SEQUENCES:
        message = f"A plan may have at most {MAX_SEQUENCES:,} sequence lengths"
        raise limit_exceeded(message)
    if any(len(weights) > MAX_PARTS for weights in fused_parts.values()):
        message = f"A fused dim may have at most {MAX_PARTS:,} parts"
        raise limit_exceeded(message)


def _is_context_cut(use: Use) -> bool:
    return use.op is Op.ZIGZAG_CONCAT or (use.cuts and use.axis == "cp")


def _real_cuts(dim: Dim, axes: Mapping[str, Axis]) -> list[Use]:
    return [use for use in dim.uses if use.cuts and axes[use.axis].size > 1]


def _lengths_by_axis(
    dims: Sequence[Dim], axes: Mapping[str, Axis], sequence_lengths: Sequence[int]
) -> dict[str, tuple[int, ...]]:
    """The sequences' lengths as each context cut receives them."""
    reason = Reason.INVALID_SEQUENCE_LENGTHS
    lengths = _integers(sequence_lengths, 0, reason, "A sequence length")
    if not lengths:
        return {}
    if not any(_is_context_cut(use) for dim in dims for use in dim.uses):
        message = "Sequence lengths need a context cut in dims, such as t[cp] or t[ring:zigzag]"
        raise InvalidArgument(reason, message)
    packed = [dim for dim in dims if any(map(_is_context_cut, _real_cuts(dim, axes)))]
    if len(packed) > 1:
        first, second = (quote(dim.name) for dim in packed[:2])
        message = f"Sequences are packed in one dim, but {first} and {second} have context cuts"
        raise InvalidArgument(reason, message)

    by_axis = {}
    flat_cut = None
    for use in _real_cuts(packed[0], axes) if packed else ():
        if not _is_context_cut(use):
            flat_cut = use
            continue
        if flat_cut:
            raise InvalidArgument(
                reason,
                f"The context cut {quote(use.axis)} can't follow {quote(flat_cut.axis)}, which "
                "ignores where sequences end",
            )
        size = axes[use.axis].size
        chunks = 2 * size if use.op is Op.ZIGZAG_CONCAT else size
        for index, length in enumerate(lengths):
            if length % chunks:
                raise InvalidArgument(
                    reason,
                    f"Axis {quote(use.axis)} cuts each sequence into {chunks} equal chunks, but "
                    f"gets {length} entries of sequence {index}. Lengths must include padding",
                )
        by_axis[use.axis] = lengths
        lengths = tuple([length // size for length in lengths])
    return by_axis


def _weights_by_axis(
    dims: Sequence[Dim],
    axes: Mapping[str, Axis],
    fused_parts: Mapping[str, Sequence[int]],
    lengths: Mapping[str, object],
) -> dict[str, tuple[int, ...]]:
    reason = Reason.INVALID_FUSED_PARTS
    by_axis = {}
    for name in sorted(fused_parts):
        dim = dims[_index_of(name, dims, reason)]
        weights = _integers(fused_parts[name], 1, reason, f"A weight of {quote(name)}")
        if not weights:
            raise InvalidArgument(reason, f"The fused dim {quote(name)} has no weights")
        for use in _real_cuts(dim, axes):
            if use.op is Op.ZIGZAG_CONCAT or use.axis in lengths:
                how = "by sequence" if use.axis in lengths else "in a zigzag"
                message = f"{quote(name)} can't be fused: {quote(use.axis)} cuts it {how}"
                raise InvalidArgument(reason, message)
            by_axis[use.axis] = weights
    return by_axis


def _trims(
    dims: Sequence[Dim], true_sizes: Mapping[str, int], fused_parts: Mapping[str, object]
) -> list[Step]:
    reason = Reason.INVALID_TRUE_SIZE
    steps = {}
    for name in sorted(true_sizes):
        index = _index_of(name, dims, reason)
        if name in fused_parts:
            message = f"{quote(name)} can't be trimmed: it is fused, so any part may be padded"
            raise InvalidArgument(reason, message)
        (size,) = _integers([true_sizes[name]], 1, reason, f"The true size of {quote(name)}")
        steps[index] = Step(op=Op.TRIM, dim=index, dim_name=name, groups=((0,),), size=size)
    return [steps[index] for index in sorted(steps)]


def _index_of(name: str, dims: Sequence[Dim], reason: str) -> int:
    named = {dim.name: index for index, dim in enumerate(dims) if dim.name}
    if name not in named:
        message = f"No dim is named {quote(name)}; dims names {', '.join(named) or 'none'}"
        raise InvalidArgument(reason, message)
    return named[name]


def _integers(values: Iterable[int], least: int, reason: str, what: str) -> tuple[int, ...]:
    try:
        integers = tuple(map(operator.index, values))
    except TypeError:
        raise InvalidArgument(reason, f"{what} must be an integer") from None
    if min(integers, default=least) < least:
        raise InvalidArgument(reason, f"{what} is {min(integers)}; the least is {least}")
    if max(integers, default=least) > _LARGEST:
        raise InvalidArgument(reason, f"{what} must fit in 64 bits")
    return integers
