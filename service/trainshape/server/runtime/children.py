"""The server's child processes: its workers and its planners."""

import multiprocessing
import os
import shutil
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

Pipe: TypeAlias = "Connection[Any, Any]"


class Child:
    """Runs `target(pipe, *arguments)`. It ends when its parent does, even by `kill -9`.

    It then removes `folder`, which the parent no longer can.
    """

    def __init__(self, target: Callable[..., None], *arguments: Any, folder: str = "") -> None:
        # Spawned, not forked: gRPC's threads don't survive a fork.
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        with other_end:
            self.process = context.Process(
                target=_run, args=(folder, target, other_end, *arguments)
            )
            self.process.start()


def _run(folder: str, target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(
        target=_exit_with_parent, args=[folder], name="parent-watch", daemon=True
    ).start()
    target(*arguments)


def _exit_with_parent(folder: str) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
