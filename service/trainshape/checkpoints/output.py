"""An output folder whose files appear together, or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from trainshape.domain.errors import invalid_file

INDEX = "model.safetensors.index.json"

Progress = Callable[[int, int], None]
"""Is told the bytes that are done, and the bytes in all."""


class Written(NamedTuple):
    files: list[str]
    tensors: int
    bytes: int
    notes: list[str]


def check_output(folder: Path) -> None:
    """A folder that exists may hold a config or a tokenizer, but no weights."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise invalid_file(folder, "it is not a folder")
    if taken := min(folder.glob("*.safetensors*"), default=None):
        raise invalid_file(folder, f"it holds {taken.name} already, and nothing is overwritten")


@contextlib.contextmanager
def drafting(folder: Path, size: int) -> Iterator[Path]:
    """Gives an empty folder to fill with about `size` bytes, and publishes it afterwards."""
    check_output(folder)
    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    home.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(home).free) < size:
        raise invalid_file(folder, f"it needs {size:,} bytes, and its disk has {free:,} free")
    with tempfile.TemporaryDirectory(dir=home, prefix=".trainshape-") as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()  # Unlike `scratch`, it gets the permissions of the umask.
        yield draft
        # Loaders start from the index, so that goes last.
        files = sorted(draft.iterdir(), key=lambda path: path.name == INDEX)
        for path in files:
            with path.open("r+b") as file:
                os.fsync(file)
        check_output(folder)
        if is_new:
            draft.rename(folder)
            return
        with contextlib.ExitStack() as undo:
            for path in files:
                undo.callback(path.rename(folder / path.name).unlink)
            undo.pop_all()
