"""Cuts random tensors as training frameworks do. It shares no code with the product."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

REDUCTIONS = ("partial", "avg")


@dataclass
class Job:
    dims: str
    ranks: list
    options: dict
    shards: list
    full: np.ndarray
    axes: list
    """The axes that `dims` mentions."""


@dataclass
class _Dim:
    name: str
    uses: list
    """(axis, size, kind), outermost first."""
    extent: int
    parts: list | None = None
    """The extents of fused parts."""
    sequences: list | None = None
    stored_order: list | None = None
    """For parts that repeat in groups: the entries in the order that is cut."""


def random_job(random):
    """A tensor, a layout, a mesh in shuffled order, and each rank's shard."""
    names = ["tp", "dp", "ep", "fsdp", "x_1"]
    random.shuffle(names)
    axes = [(name, random.choice([1, 2, 2, 3, 4])) for name in names[: random.randint(1, 4)]]
    ndim = random.randint(0, 3)
    slots = [random.randint(0, ndim) for _ in axes]
    owned = [[a for a, s in zip(axes, slots, strict=True) if s == i] for i in range(ndim + 1)]
    declared = [(*axis, random.choice(["replicated", *REDUCTIONS])) for axis in owned.pop()]
    packed = random.randrange(ndim) if ndim and random.random() < 0.35 else None
    options = {"fused_parts": {}, "true_sizes": {}}
    dims = [
        _packed_dim(random, f"d{index}", mine, options)
        if index == packed
        else _plain_dim(random, f"d{index}", mine, options, may_zigzag=packed is None)
        for index, mine in enumerate(owned)
    ]

    numbers = np.random.default_rng(random.getrandbits(32))
    shape = [dim.extent for dim in dims]
    padded = numbers.permutation(math.prod(shape)).reshape(shape)
    for dim in dims:
        if dim.extent and dim.name not in options["fused_parts"] and random.random() < 0.3:
            options["true_sizes"][dim.name] = random.randint(1, dim.extent)
    full = padded[tuple(slice(options["true_sizes"].get(dim.name)) for dim in dims)]

    stored = padded
    for index, dim in enumerate(dims):
        if dim.stored_order:
            stored = stored.take(dim.stored_order, axis=index)
    held = [({}, stored)]
    for index, dim in enumerate(dims):
        held = [
            (place | more, tensor.take(np.array(entries, int), axis=index))
            for cuts in [_cut(random, dim)]
            for place, tensor in held
            for more, entries in cuts
        ]
    # Against the order of a plan's steps, so that every average on the way is a whole number.
    # Replicas come last, so that they are equal wherever they are declared.
    spread = [use for dim in dims[::-1] for use in dim.uses if use[2] in REDUCTIONS]
    spread += declared[::-1]
    for axis, size, kind in sorted(spread, key=lambda use: use[2] == "replicated"):
        held = [
            (place | {axis: (rank, size)}, term)
            for place, tensor in held
            for rank, term in enumerate(_terms(numbers, tensor, size, kind))
        ]
    random.shuffle(held)

    text = " ".join(_spell(random, dim) for dim in dims)
    if declared:
        text += random.choice(["#", " # "]) + " ".join(f"{a}:{kind}" for a, _, kind in declared)
    ranks = [place for place, _ in held]
    return Job(text, ranks, options, [shard for _, shard in held], np.array(full), list(ranks[0]))


def _plain_dim(random, name, axes, options, may_zigzag):
    kinds = ["natural", "natural", *REDUCTIONS] + ["zigzag", "zigzag"] * may_zigzag
    uses = [(*axis, random.choice(kinds)) for axis in axes]
    if any(kind == "zigzag" for _, _, kind in uses):
        return _Dim(name, uses, _unit(uses) * random.randint(1, 2))
    if random.random() < 0.3:
        weights = [random.randint(1, 3) for _ in range(random.randint(1, 3))]
        options["fused_parts"][name] = [weight * 64 for weight in weights]
        heads = random.randint(1, 5)
        return _Dim(name, uses, heads * sum(weights), parts=[heads * w for w in weights])
    if random.random() < 0.2:
        weights = [random.randint(1, 3) for _ in range(random.randint(1, 3))]
        groups = random.randint(1, 4)
        options["fused_parts"][name] = {"weights": weights, "groups": groups}
        parts = np.split(
            np.arange(groups * sum(weights)), groups * np.cumsum(weights[:-1], dtype=int)
        )
        order = np.concatenate([part.reshape(groups, -1) for part in parts], axis=1).ravel()
        return _Dim(name, uses, len(order), stored_order=order.tolist())
    return _Dim(name, uses, random.randint(0, 9))


def _packed_dim(random, name, axes, options):
    nested = random.randint(0, min(1, len(axes)))
    uses = [("cp", random.randint(1, 3), random.choice(["natural", "zigzag"]))]
    uses += [(*axis, "zigzag") for axis in axes[:nested]]
    lengths = [_unit(uses) * random.randint(0, 2) for _ in range(random.randint(1, 4))]
    uses += [(*axis, random.choice(["natural", *REDUCTIONS])) for axis in axes[nested:]]
    options["sequence_lengths"] = lengths
    return _Dim(name, uses, sum(lengths), sequences=lengths)


def _unit(uses):
    """An extent that all the cuts divide evenly."""
    chunks = {"natural": 1, "zigzag": 2}
    return math.prod(size * chunks[kind] for _, size, kind in uses if kind in chunks)


def _cut(random, dim):
    """The entries of the dim that each place holds."""
    entries = iter(range(dim.extent))
    lengths = dim.parts or dim.sequences or [dim.extent]
    held = [({}, [list(itertools.islice(entries, length)) for length in lengths])]
    cuts = [use for use in dim.uses if use[2] not in REDUCTIONS]
    for index, (axis, size, kind) in enumerate(cuts):
        per_sequence = kind == "zigzag" or axis == "cp"
        even = per_sequence or any(later == "zigzag" for _, _, later in cuts[index:])
        before, held = held, []
        for place, segments in before:
            if dim.sequences and not per_sequence:
                segments = [list(itertools.chain(*segments))]
            # Each rank of a fused dim takes the same share of every part.
            grain = math.gcd(*map(len, segments))
            stops = [0, *sorted(random.randint(0, grain) for _ in range(size - 1)), grain]
            for rank in range(size):
                if kind == "zigzag":
                    last = 2 * size - 1 - rank
                    mine = [
                        _share(s, rank, rank + 1, 2 * size) + _share(s, last, last + 1, 2 * size)
                        for s in segments
                    ]
                elif even:
                    mine = [_share(s, rank, rank + 1, size) for s in segments]
                else:
                    mine = [_share(s, stops[rank], stops[rank + 1], grain or 1) for s in segments]
                held.append((place | {axis: (rank, size)}, mine))
    return [(place, list(itertools.chain(*segments))) for place, segments in held]


def _share(entries, start, stop, out_of):
    return entries[len(entries) * start // out_of : len(entries) * stop // out_of]


def _terms(numbers, tensor, count, kind):
    if kind == "replicated":
        return [tensor] * count
    noise = [numbers.integers(-99, 99, np.shape(tensor)) for _ in range(count - 1)]
    return [*noise, tensor * (count if kind == "avg" else 1) - sum(noise)]


def _spell(random, dim):
    items = []
    for axis, _, kind in dim.uses:
        word = random.choice(["", "natural", "sharded"]) if kind == "natural" else kind
        items.append(axis + random.choice([":", ",", " : "]) + word if word else axis)
    opener, closer = random.choice(["[]", "()"])
    return dim.name + (opener + random.choice([",", ", "]).join(items) + closer if items else "")
