"""The published figures that ship in the package. `docs/starter-catalog.md` says whose they are."""

import csv
import functools
from importlib.resources import files
from typing import TypeVar

import msgspec

from trainshape.domain.accelerators import Accelerator, AcceleratorDirectory, spelling_key
from trainshape.domain.models import Model

STARTER_SHAPES = files(__name__) / "shapes.csv"
CATALOG_SCHEMA = files(__name__) / "catalog.schema.json"

_Record = TypeVar("_Record", Accelerator, Model)

_AMBIGUOUS = "AMBIGUOUS"


@functools.cache
def builtin_accelerators() -> AcceleratorDirectory:
    """The accelerators that a new database starts with, and the spellings that none may have."""
    spellings: dict[str, dict[str, str]] = {}
    for row in _rows("accelerator_spellings.csv"):
        distinct = spellings.setdefault(row["accelerator_type"], {})
        if spelling_key(row["spelling"]) != spelling_key(row["accelerator_type"]):
            distinct.setdefault(spelling_key(row["spelling"]), row["spelling"])
    accelerators = [
        _read(Accelerator, row)._replace(
            aliases=tuple(sorted(spellings.get(row["accelerator_type"], {}).values()))
        )
        for row in _rows("accelerators.csv")
    ]
    return AcceleratorDirectory(accelerators, spellings[_AMBIGUOUS])


def starter_models() -> list[Model]:
    return [_read(Model, row) for row in _rows("models.csv")]


def _read(kind: type[_Record], row: dict[str, str]) -> _Record:
    """Columns are matched to fields by name. Others, such as a source's, are skipped."""
    return msgspec.convert({name: cell for name, cell in row.items() if cell}, kind, strict=False)


def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((files(__name__) / name).read_text(encoding="utf-8").splitlines()))
