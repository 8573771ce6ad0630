"""Files, Hub names and a command line to one catalog."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from trainshape.domain.accelerators import AcceleratorDirectory
from trainshape.importers.options import Options
from trainshape.v1.resources_pb2 import Catalog


class Imported(NamedTuple):
    catalog: Catalog
    """Models, and a draft shape for each run."""
    notes: list[str]
    """Warnings for the user."""
    sources: dict[str, dict[str, str]]
    """By shape name, then by a path such as `snapshot.node_count`: the words that say what set it."""


def import_configs(
    inputs: Sequence[str | os.PathLike[str]],
    command: Sequence[str] = (),
    options: Options = Options(),
    accelerators: AcceleratorDirectory | None = None,
) -> Imported:
    raise NotImplementedError


def is_config(path: str | os.PathLike[str]) -> bool:
    raise NotImplementedError
