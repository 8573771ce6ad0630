"""The folder through which workers share their metrics."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "trainshape-metrics-"
_MARK = "locked-while-in-use"


@contextmanager
def metrics_folder() -> Iterator[str]:
    """A new folder. Those of servers that were killed, with all their workers, are removed."""
    for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(OSError), _locked(mark.parent):
            if mark.parent.stat().st_uid == os.getuid():
                shutil.rmtree(mark.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(Path(folder)):
        Path(folder, _MARK).touch()
        yield folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises if another process has the lock, which lasts no longer than that process does."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
