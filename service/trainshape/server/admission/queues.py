"""Waiting in which callers take turns, however many calls each of them has."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import TypeAlias

Turn: TypeAlias = asyncio.Future[None]

current_caller = ContextVar("current_caller", default="")
"""Whose share the running call counts against."""


class FairQueue:
    """A line for each caller. The lines are served round-robin, and each in order."""

    def __init__(self) -> None:
        self._lines = OrderedDict[str, OrderedDict[Turn, None]]()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def join(self, caller: str) -> Turn:
        """Cancelling the turn gives up its place."""
        turn: Turn = asyncio.get_running_loop().create_future()
        self._lines.setdefault(caller, OrderedDict())[turn] = None
        self._length += 1
        turn.add_done_callback(lambda _: self._remove(caller, turn))
        return turn

    def wake_next(self, is_eligible: Callable[[str], bool] = lambda _: True) -> str | None:
        """Give the next eligible caller its turn. Returns that caller, if there is one."""
        while (caller := next(filter(is_eligible, self._lines), None)) is not None:
            if turn := self._pop(caller):
                if caller in self._lines:
                    self._lines.move_to_end(caller)
                turn.set_result(None)
                return caller
        return None

    def fail_longest(self, count: int, error: Callable[[], Exception]) -> None:
        """Fail up to `count` turns from the front of the longest line."""
        caller = max(self._lines, key=lambda each: len(self._lines[each]))
        for _ in range(min(count, len(self._lines[caller]))):
            if turn := self._pop(caller):
                turn.set_exception(error())

    def _pop(self, caller: str) -> Turn | None:
        """None if the first turn was cancelled so lately that it is still listed."""
        turn = next(iter(self._lines[caller]))
        self._remove(caller, turn)
        return None if turn.cancelled() else turn

    def _remove(self, caller: str, turn: Turn) -> None:
        line = self._lines.get(caller)
        if line and turn in line:
            del line[turn]
            self._length -= 1
            if not line:
                del self._lines[caller]


class FairSemaphore:
    """One caller can hold all the slots but one, so the next to come need not wait for it."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held = Counter[str]()
        self._queue = FairQueue()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        caller = current_caller.get()
        turn = self._queue.join(caller)
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._held -= Counter([caller])
                self._hand_out()

    def _hand_out(self) -> None:
        while self._held.total() < self._slots:
            caller = self._queue.wake_next(lambda each: self._held[each] < self._slots - 1)
            if caller is None:
                return
            self._held[caller] += 1
