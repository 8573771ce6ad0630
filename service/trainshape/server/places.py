"""Admission: a server that takes every call ends up finishing none in time."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from google.protobuf.descriptor import MethodDescriptor

from trainshape.domain.callers import Role
from trainshape.domain.errors import ResourceExhausted
from trainshape.server.access import ROLES
from trainshape.server.backlog import Backlog
from trainshape.server.settings import Settings


@dataclass
class Places:
    """A bound on the calls of one kind that are under way. The excess is refused at once."""

    kind: str
    most: int
    is_backlogged: Callable[[], bool] = bool
    taken: int = 0

    def __enter__(self) -> None:
        if self.taken >= self.most or self.is_backlogged():
            raise ResourceExhausted(
                "OVERLOADED", f"the server has {self.most:,} {self.kind} already; try again"
            )
        self.taken += 1

    def __exit__(self, *_error: object) -> None:
        self.taken -= 1


class Admission:
    """Jobs' calls have places of their own: writes that wait for the lock can't crowd them out.

    Create it right after its server.
    """

    def __init__(self, settings: Settings) -> None:
        self.backlog = Backlog(settings.max_pending, self._long_lived)
        self._jobs = Places("calls", settings.max_pending, self.backlog.should_refuse)
        self._operators = Places("writes and reports", settings.max_pending)
        self._watches = Places("watches", settings.max_watches)
        self.other_streams = Places("streams", sys.maxsize)
        """Health watches and reflection, which are only counted."""

    @property
    def calls_under_way(self) -> int:
        return self._jobs.taken + self._operators.taken

    def places_for(self, method: MethodDescriptor) -> Places:
        if method.server_streaming:
            return self._watches
        return self._jobs if ROLES.get(method.name) is Role.READER else self._operators

    def _long_lived(self) -> int:
        return self._operators.taken + self._watches.taken + self.other_streams.taken
