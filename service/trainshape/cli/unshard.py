"""`trainshape unshard`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from trainshape.cli.options import JsonFlag
from trainshape.display.output import console, print_json
from trainshape.domain.errors import plain, quote

_NUMBER = re.compile(r"\s*-?[0-9]{1,19}\s*")
_LAUNCH_ORDER = ("tp", "cp", "dp", "pp")


def unshard(
    dims: Annotated[
        str, typer.Argument(help="The layout, such as 'b s(cp:zigzag) h(tp) # dp:replicated'.")
    ],
    shards: Annotated[
        list[Path] | None,
        typer.Argument(help="A .npy or .safetensors file for each rank, in rank order."),
    ] = None,
    mesh: Annotated[
        str | None,
        typer.Option(
            metavar="AXIS=SIZE,...",
            help="The ranks as a full mesh. The first axis changes fastest: tp=2,cp=2.",
        ),
    ] = None,
    ranks: Annotated[
        Path | None,
        typer.Option(help="The ranks as a JSON file, such as the output of `launch --json`."),
    ] = None,
    sequence_lengths: Annotated[
        str | None, typer.Option(metavar="N,...", help="The padded length of each packed sequence.")
    ] = None,
    fused_parts: Annotated[
        list[str] | None,
        typer.Option(metavar="DIM=N,...", help="The relative sizes of a dim's parts: qkv=4,1,1."),
    ] = None,
    true_size: Annotated[
        list[str] | None,
        typer.Option(metavar="DIM=N", help="A dim's size without its padding: v=50257."),
    ] = None,
    tensor: Annotated[
        str | None, typer.Option(metavar="NAME", help="The tensor to take from .safetensors files.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .npy or .safetensors file to write.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how a sharded tensor fits together or, given the shards, rebuild it. Needs no server.

    Example: trainshape unshard 'v(tp) h' --mesh tp=2 rank0.npy rank1.npy -o full.npy
    """
    from trainshape.display.unshard_tree import plan_tree
    from trainshape.files.ranks import check_order, read_ranks
    from trainshape.unshard import execute, plan_unshard
    from trainshape.wire.unshard import write_unshard

    if (mesh is None) == (ranks is None):
        raise typer.BadParameter("give exactly one of --mesh and --ranks")
    if bool(shards) != bool(output):
        raise typer.BadParameter("give both shard files and --output, or neither")
    entries = read_ranks(ranks) if ranks else _mesh_ranks(mesh or "")
    weights = _assignments(fused_parts or (), "--fused-parts")
    sizes = _assignments(true_size or (), "--true-size")
    plan = plan_unshard(
        dims,
        entries,
        sequence_lengths=(
            () if sequence_lengths is None else _numbers(sequence_lengths, "--sequence-lengths")
        ),
        fused_parts={name: _numbers(text, "--fused-parts") for name, text in weights.items()},
        true_sizes={name: _number(text, "--true-size") for name, text in sizes.items()},
    )

    if shards and output:
        from trainshape.files import tensors

        tensors.check_output(output, [*shards, ranks] if ranks else shards)
        check_order(shards, entries)
        name, arrays = tensors.read_shards(shards, tensor)
        full = execute(plan, arrays)
        tensors.write_tensor(output, name, full)
        if not as_json:
            console().print(plain(f"Wrote {output}: {full.dtype.name}, shape {full.shape}"))
    elif not as_json:
        console().print(plan_tree(plan, len(entries)))
    if as_json:
        print_json(write_unshard(plan))


def _mesh_ranks(text: str) -> Sequence[Any]:
    from trainshape.unshard import mesh

    terms = _assignments(text.split(","), "--mesh")
    sizes = {name: _number(size, "--mesh") for name, size in terms.items()}
    known = [name for name, size in sizes.items() if size > 1 and name in _LAUNCH_ORDER]
    usual = sorted(known, key=_LAUNCH_ORDER.index)
    if known != usual:
        console(stderr=True).print(
            f"warning: the first axis of --mesh changes fastest. Launch plans number ranks in the "
            f"order {','.join(usual)}, not {','.join(known)}"
        )
    return mesh(**sizes)


def _assignments(terms: Sequence[str], option: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for term in terms:
        name, equals, value = (part.strip() for part in term.partition("="))
        if not (name and equals):
            raise typer.BadParameter(f"expected NAME=VALUE, not {quote(term)}", param_hint=option)
        if name in values:
            raise typer.BadParameter(f"{quote(name)} is given twice", param_hint=option)
        values[name] = value
    return values


def _numbers(text: str, option: str) -> list[int]:
    return [_number(term, option) for term in text.split(",")]


def _number(text: str, option: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise typer.BadParameter(f"expected an integer, not {quote(text)}", param_hint=option)
    return int(text.strip())
