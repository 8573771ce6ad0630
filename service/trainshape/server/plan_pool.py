"""Processes for large plans. In a thread, one would hold the interpreter against selections."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf.message import Message

from trainshape.domain.errors import Unavailable
from trainshape.server.children import exit_with_parent
from trainshape.server.places import Places

_Result = TypeVar("_Result")

_PROCESSES = 2
_MAX_PENDING = 16
_NICENESS = 10


class PlanPool:
    """Processes start when first needed. One that dies, or whose caller left, is replaced."""

    def __init__(self) -> None:
        self._places = Places("large plans", _MAX_PENDING)
        self._planners = [_Planner() for _ in range(_PROCESSES)]
        # The one that ran last is warm.
        self._idle: asyncio.LifoQueue[_Planner] = asyncio.LifoQueue()
        for planner in self._planners:
            self._idle.put_nowait(planner)

    async def run(self, function: Callable[..., _Result], *arguments: Any, large: bool) -> _Result:
        """`function(*arguments)`, inline unless `large`. It is pure and at its module's top."""
        if not large:
            return function(*arguments)
        with self._places:
            planner = await self._idle.get()
            try:
                # The first attempt may only have found that the process died while it was idle.
                for _attempt in range(2):
                    with suppress(BrokenProcessPool):
                        return await planner.run(function, arguments)
                raise Unavailable("PLANNER_DIED", "the planning process died; try again")
            finally:
                self._idle.put_nowait(planner)

    async def respond(
        self, function: Callable[..., Message], *arguments: Any, large: bool
    ) -> bytes:
        """As `run`, for a function that builds a response. The process serializes it too."""
        return await self.run(_serialized, function, *arguments, large=large)

    def close(self) -> None:
        for planner in self._planners:
            planner.stop()


class _Planner:
    """An executor of one process, since an executor can't end one of several."""

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None
        self._process: multiprocessing.process.BaseProcess | None = None

    async def run(self, function: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
        try:
            if self._executor is None:
                others = set(multiprocessing.active_children())
                self._executor = ProcessPoolExecutor(
                    1, multiprocessing.get_context("spawn"), _prepare_process
                )
                result = self._executor.submit(function, *arguments)
                self._process = next(iter(set(multiprocessing.active_children()) - others), None)
            else:
                result = self._executor.submit(function, *arguments)
            return await asyncio.wrap_future(result)
        except (asyncio.CancelledError, BrokenProcessPool):
            self.stop()
            raise

    def stop(self) -> None:
        if self._process:
            self._process.kill()
        if self._executor:
            self._executor.shutdown(wait=False)
        self._executor = self._process = None


def _prepare_process() -> None:
    exit_with_parent()
    os.nice(_NICENESS)
    # A signal to the whole process group means "drain": the plan in hand is to be finished.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _serialized(function: Callable[..., Message], *arguments: Any) -> bytes:
    return function(*arguments).SerializeToString()
