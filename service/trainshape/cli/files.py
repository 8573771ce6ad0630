"""`lint`, `export` and `schema`: the catalog as files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainshape.cli.output import JsonFlag, progress
from trainshape.data import builtin_accelerators
from trainshape.domain.catalogs import Reference

if TYPE_CHECKING:
    from trainshape.manifest import Manifest, Problem

CatalogPaths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", help="YAML, JSON or CSV files, or folders of them."),
]
CsvAccount = Annotated[
    str, typer.Option("--account", help="The account of CSV rows that don't name one.")
]


def lint(paths: CatalogPaths, account: CsvAccount = "starter", as_json: JsonFlag = False) -> None:
    """Check catalog files without a server, and list every error by file, line and field.

    It knows the built-in accelerators, and the accelerators and models in the files.

    Example: trainshape lint examples/catalog.yaml
    """
    from trainshape.manifest import InvalidFiles, load

    try:
        with progress("Checking"):
            manifest = load(paths, account, known=Reference(builtin_accelerators(), {}))
    except InvalidFiles as error:
        if as_json:
            _print_report(error.problems, error.warnings)
            raise typer.Exit(1) from None
        print_warnings(error.warnings)
        raise
    if as_json:
        _print_report([], manifest.warnings)
    else:
        print_warnings(manifest.warnings)
        typer.echo(_summary(manifest))


def schema() -> None:
    """Print the JSON Schema of catalog files, for an editor to complete and check them with.

    Example: trainshape schema > catalog.schema.json
    """
    from trainshape.manifest.schema import json_schema

    _print_file(json.dumps(json_schema(), indent=2, ensure_ascii=False) + "\n")


def print_warnings(warnings: Iterable["Problem"]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)


def _print_file(text: str) -> None:
    # As bytes: a redirected file must be UTF-8 with LF, whatever the locale and the system.
    typer.echo(text.encode(), nl=False)


def _print_report(errors: Iterable["Problem"], warnings: Iterable["Problem"]) -> None:
    report = {
        "errors": [problem._asdict() for problem in errors],
        "warnings": [problem._asdict() for problem in warnings],
    }
    typer.echo(json.dumps(report, indent=2))


def _summary(manifest: "Manifest") -> str:
    catalog = manifest.catalog
    drafts = sum(not shape.HasField("evidence") for shape in catalog.shapes)
    shapes = _count(len(catalog.shapes), "shape")
    if drafts:
        shapes += f" ({drafts:,} without evidence)"
    return (
        f"No errors in {_count(len(manifest.files), 'file')}: {shapes}, "
        f"{_count(len(catalog.models), 'model')}, "
        f"{_count(len(catalog.accelerators), 'accelerator')}."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
