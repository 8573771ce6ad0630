"""Following the catalog: a poll of its revision, which health checks and watches share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple, NoReturn

from trainshape.catalog.replay import check_revision
from trainshape.catalog.views import View, Views
from trainshape.domain.changes import Event
from trainshape.domain.errors import Unavailable
from trainshape.store.database import DatabaseUnavailable, Session
from trainshape.store.reader import Reader
from trainshape.telemetry.logs import Logger
from trainshape.telemetry.metrics import Metrics

_POLL_SECONDS = 0.2
_EVENTS_A_MESSAGE = 1000


class Revision(NamedTuple):
    revision: int
    events: list[Event]
    event_count: int


class Follower:
    def __init__(self, views: Views, log: Logger, metrics: Metrics) -> None:
        self._views = views
        self._log = log
        self._metrics = metrics
        self._failure: Unavailable | None = None
        self._polled = asyncio.Event()

    async def run(self, on_health: Callable[[bool], Awaitable[None]]) -> NoReturn:
        """Poll until cancelled, and say whenever the database comes or goes."""
        was_up = True
        self._metrics.database_up.set(True)
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                is_up = await self._poll(was_up)
                if is_up != was_up:
                    was_up = is_up
                    self._metrics.database_up.set(is_up)
                    await on_health(is_up)
        finally:
            self._publish(Unavailable("SERVER_STOPPING", "the server is stopping; watch again"))

    async def watch(self, after_revision: int) -> AsyncIterator[Revision]:
        """Every later revision, from the event table. A slow reader holds only its place in it."""
        view = await self._views.current()
        while True:
            check_revision(after_revision, view.revision, "after_revision")
            for revision in range(after_revision + 1, view.revision + 1):
                events = await view.fetch(_first_events, revision)
                count = len(events)
                if count == _EVENTS_A_MESSAGE:
                    (count,) = await view.fetch(_event_count, revision)
                yield Revision(revision, events, count)
            after_revision = view.revision
            view = await self._next_view(view)

    async def _next_view(self, known: View) -> View:
        while self._failure is None and self._views.newest is known:
            await self._polled.wait()
        if self._failure:
            raise Unavailable(self._failure.reason, self._failure.message)
        return self._views.newest or known

    async def _poll(self, was_up: bool) -> bool:
        try:
            view = await self._views.current()
        except Exception as error:
            cause = error.cause if isinstance(error, DatabaseUnavailable) else repr(error)
            if was_up:
                self._log.error("database_lost", cause=cause)
            self._publish(DatabaseUnavailable(cause))
            return False
        if not was_up:
            self._log.info("database_back", revision=view.revision)
        self._publish(None)
        return True

    def _publish(self, failure: Unavailable | None) -> None:
        self._failure = failure
        self._polled.set()
        self._polled.clear()


def _first_events(session: Session, _newest: int, revision: int) -> list[Event]:
    return Reader(session, revision).events(revision, -1, _EVENTS_A_MESSAGE)


def _event_count(session: Session, _newest: int, revision: int) -> list[int]:
    return [Reader(session, revision).event_count(revision)]
