"""Which limit each call counts against, whose call it is, and what gRPC's core may hold."""

import grpc

from trainshape.domain.callers import ANONYMOUS, Caller, Role
from trainshape.server.admission.limits import ConcurrencyLimit
from trainshape.server.admission.turns import MAX_WAITING, Turns
from trainshape.server.settings import Settings

# For health checks and reflection, and so that a call past a limit is refused, not held back.
_SPARE_STREAMS = 128


class Admission:
    """Readers have a limit of their own, so writes that wait for the lock can't crowd them out."""

    def __init__(self, settings: Settings) -> None:
        self._readers = ConcurrencyLimit("calls", settings.max_pending)
        self._operators = ConcurrencyLimit("writes and reports", settings.max_pending)
        self._runs = ConcurrencyLimit("reports of runs", settings.max_pending)
        self._watches = ConcurrencyLimit("watches", settings.max_watches)
        self._turns = Turns(self._readers)

    @property
    def calls_under_way(self) -> int:
        limits = self._readers, self._operators, self._runs
        return self._turns.waiting + sum(limit.active for limit in limits)

    def rules_for(
        self, role: Role, *, is_stream: bool, reports_run: bool
    ) -> tuple[ConcurrencyLimit, Turns | None]:
        if is_stream:
            return self._watches, None
        if reports_run:
            return self._runs, None
        if role is Role.READER:
            return self._readers, self._turns
        return self._operators, None


def share_of(caller: Caller, context: "grpc.aio.ServicerContext[object, object]") -> str:
    """An account's tokens have one share. Without tokens, callers differ only by connection."""
    if caller is ANONYMOUS:
        return context.peer()
    return f"account {caller.account}" if caller.account else f"name {caller.name}"


def core_limits(settings: Settings) -> list[tuple[str, int]]:
    """Server options that keep a flood in its own client, where gRPC's core would drop it."""
    streams = settings.max_watches + 2 * settings.max_pending + _SPARE_STREAMS
    # Room for one full connection's burst, and no more: the core also keeps calls whose callers
    # have left, and each of those must pass through Python before the next live one can.
    held = min(streams + _SPARE_STREAMS, MAX_WAITING)
    return [
        ("grpc.max_concurrent_streams", min(streams, 2**31 - 1)),
        # With it on, calls that have ended count until Python has collected them, and the core
        # resets streams of a client that keeps to the limit.
        ("grpc.http.overload_protection", 0),
        # The last resort, which bounds memory and waiting. The core can only say CANCELLED.
        ("grpc.server.max_pending_requests", held),
        ("grpc.server.max_pending_requests_hard_limit", held),
    ]
