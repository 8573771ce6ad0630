"""Callers take turns when calls come faster than a worker can serve them.

`grpc.aio` hands calls over one at a time, so the excess would wait unseen in gRPC's core, first
come, first served. To see it, calls go on in rounds. Between two rounds they only queue here,
until gRPC has no more to hand over. The next round is then shared out between their callers.

Refusing a call costs most of what serving it does, so refusing all the excess would leave no time
to serve. Each round refuses a few, and the rest keep waiting. That fills their connection, whose
client then holds further calls back at no cost to the server.

That works only while callers wait. Once they give up, a long queue would hold each call until it is
too late to answer. The queue is then kept short, and gRPC's core drops the excess, which is cheap.
"""

import asyncio
import time

from trainshape.domain.errors import Reason, ResourceExhausted
from trainshape.server.admission.limits import ConcurrencyLimit
from trainshape.server.admission.queues import FairQueue, Turn, current_caller

MAX_WAITING = 8192
"""Two or three seconds of selections."""

_MAX_WAITING_WHILE_CALLERS_GIVE_UP = 256
_SHORT_QUEUE_SECONDS = 5
_MAX_ROUND = 64
_SERVED_PER_REFUSAL = 16
# So that some calls are served even while they come faster than they can be queued.
_MAX_QUEUED_BETWEEN_ROUNDS = 512
# gRPC takes about four passes of the event loop from one call to the next that it holds. Counting
# passes and not time, a worker that must share its core isn't taken for an idle one.
_PASSES_TO_NEXT_CALL = 8
_CALLS_BACK_TO_BACK = 3
_WAITING_IN_OVERLOAD = 16
_POLL_SECONDS = 0.001
_MAX_POLLS = 50


class Turns:
    def __init__(self, limit: ConcurrencyLimit) -> None:
        self._limit = limit
        self._queue = FairQueue()
        # Two rounds overlap, so that one is served while the other waits for the database.
        self._round = min(max(limit.maximum // 2, 1), _MAX_ROUND)
        self._left_in_round = self._round
        self._call_is_coming = False
        self._handed_over = 0
        self._short_queue_until = 0.0
        self._rounds: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def expect(self) -> None:
        """gRPC has handed a call over, and is about to read its request."""
        self._call_is_coming = True
        self._handed_over += 1

    def take(self, *, is_large: bool) -> Turn | None:
        """None if the call may go on now. Otherwise its turn, which may raise a refusal."""
        self._call_is_coming = False
        if is_large:
            return None  # Thousands of them would not fit in memory.
        if self._left_in_round:
            self._left_in_round -= 1
            return None
        self._rounds = self._rounds or asyncio.create_task(self._run_rounds())
        turn = self._queue.join(current_caller.get())
        turn.add_done_callback(self._shorten_queue_if_given_up)
        return turn

    def _shorten_queue_if_given_up(self, turn: Turn) -> None:
        if turn.cancelled():
            self._short_queue_until = time.monotonic() + _SHORT_QUEUE_SECONDS

    @property
    def _max_waiting(self) -> int:
        is_short = time.monotonic() < self._short_queue_until
        return _MAX_WAITING_WHILE_CALLERS_GIVE_UP if is_short else MAX_WAITING

    async def _run_rounds(self) -> None:
        while not self._left_in_round:
            await self._queue_what_grpc_holds()
            await self._wait_for_room()
            excess = self.waiting - min(self._limit.maximum, MAX_WAITING // 2)
            if excess > 0:
                count = min(excess, max(self._round // _SERVED_PER_REFUSAL, 1))
                self._queue.fail_longest(count, _overloaded)
            self._left_in_round = self._round
            while self._left_in_round and self._queue.wake_next() is not None:
                self._left_in_round -= 1
        self._rounds = None

    async def _queue_what_grpc_holds(self) -> None:
        enough = self.waiting + _MAX_QUEUED_BETWEEN_ROUNDS
        most, idle_polls = self.waiting, 0
        # An expected call may never come: its token may be refused, or its caller may have left.
        while (
            await self._does_grpc_hold_more()
            and self.waiting < min(enough, self._max_waiting)
            and idle_polls < _MAX_POLLS
        ):
            await asyncio.sleep(_POLL_SECONDS)
            idle_polls = 0 if self.waiting > most else idle_polls + 1
            most = max(most, self.waiting)

    async def _does_grpc_hold_more(self) -> bool:
        """At a steady rate, some call is nearly always coming, and waiting for it only adds delay.

        So until the queue shows an overload, it takes several calls back to back.
        """
        if self.waiting >= min(self._round, _WAITING_IN_OVERLOAD):
            return await self._is_call_coming()
        enough = self._handed_over + _CALLS_BACK_TO_BACK
        for _ in range(_CALLS_BACK_TO_BACK * _PASSES_TO_NEXT_CALL):
            await asyncio.sleep(0)
            if self._handed_over >= enough:
                return True
        return False

    async def _is_call_coming(self) -> bool:
        for _ in range(_PASSES_TO_NEXT_CALL):
            await asyncio.sleep(0)
            if self._call_is_coming:
                return True
        return False

    async def _wait_for_room(self) -> None:
        """Not for long: if calls are stuck, the limit is to refuse the next ones."""
        for _ in range(_MAX_POLLS):
            if self._limit.active <= min(self._round, self._limit.maximum - self._round):
                return
            await asyncio.sleep(_POLL_SECONDS)


def _overloaded() -> ResourceExhausted:
    message = "the server is overloaded, and no caller has more calls waiting than you; try again"
    return ResourceExhausted(Reason.OVERLOADED, message)
