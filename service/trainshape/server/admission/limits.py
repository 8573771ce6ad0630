"""Limits on the calls that are under way."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from trainshape.domain.callers import Role
from trainshape.domain.errors import Reason, ResourceExhausted
from trainshape.server.admission.backlog import Backlog
from trainshape.server.rpc.policy import Policy
from trainshape.server.settings import Settings


@dataclass
class ConcurrencyLimit:
    """Enter it for each call of one kind. A call over the limit is refused at once."""

    kind: str
    maximum: int
    is_backlogged: Callable[[], bool] = lambda: False
    active: int = 0

    def __enter__(self) -> None:
        if self.active >= self.maximum or self.is_backlogged():
            message = f"the server has {self.maximum:,} {self.kind} already; try again"
            raise ResourceExhausted(Reason.OVERLOADED, message)
        self.active += 1

    def __exit__(self, *_error: object) -> None:
        self.active -= 1


class Admission:
    """Readers have a limit of their own, so writes that wait for the lock can't crowd them out.

    Create it right after its server.
    """

    def __init__(self, settings: Settings) -> None:
        self.backlog = Backlog(settings.max_pending, self._long_lived)
        self._readers = ConcurrencyLimit("calls", settings.max_pending, self.backlog.should_refuse)
        self._operators = ConcurrencyLimit("writes and reports", settings.max_pending)
        self._runs = ConcurrencyLimit("reports of runs", settings.max_pending)
        self._watches = ConcurrencyLimit("watches", settings.max_watches)
        self.other_streams = ConcurrencyLimit("streams", sys.maxsize)
        """Health watches and reflection, which are only counted."""

    @property
    def calls_under_way(self) -> int:
        return self._readers.active + self._operators.active + self._runs.active

    def limit_for(self, policy: Policy, *, is_stream: bool) -> ConcurrencyLimit:
        if is_stream:
            return self._watches
        if policy.reports_run:
            return self._runs
        return self._readers if policy.role is Role.READER else self._operators

    def _long_lived(self) -> int:
        limits = (self._operators, self._runs, self._watches, self.other_streams)
        return sum(limit.active for limit in limits)
