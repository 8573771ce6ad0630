"""The published figures that ship in the package. `docs/starter-catalog.md` says whose they are."""

import csv
import functools
from importlib.resources import files

from trainshape.domain.accelerators import Accelerator, AcceleratorDirectory, spelling_key
from trainshape.domain.models import Model

STARTER_SHAPES = files(__name__) / "shapes.csv"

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
        Accelerator(
            row["accelerator_type"],
            row["vendor"],
            int(row["memory_gb"]),
            tuple(sorted(spellings.get(row["accelerator_type"], {}).values())),
        )
        for row in _rows("accelerators.csv")
    ]
    return AcceleratorDirectory(accelerators, spellings[_AMBIGUOUS])


def starter_models() -> list[Model]:
    return [
        Model(
            row["base_model"],
            row["model_type"],
            int(row["parameter_count"]),
            int(row["num_attention_heads"]),
        )
        for row in _rows("models.csv")
    ]


def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((files(__name__) / name).read_text(encoding="utf-8").splitlines()))
