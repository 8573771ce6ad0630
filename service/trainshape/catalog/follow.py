"""Following the catalog: a poll of its revision, which health checks and watches share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple, NoReturn

from trainshape.catalog.sharing import SharedReads
from trainshape.catalog.views import Views
from trainshape.domain.changes import Event, Head, check_revision
from trainshape.domain.errors import Reason, Unavailable
from trainshape.store.aio import AsyncDatabase, Lane
from trainshape.store.database import DatabaseUnavailable, Session
from trainshape.store.reader import Reader
from trainshape.telemetry.logs import Logger
from trainshape.telemetry.metrics import Metrics

_POLL_SECONDS = 0.2
_EVENTS_PER_MESSAGE = 1000
_READ_TIMEOUT_SECONDS = 30


class Revision(NamedTuple):
    revision: int
    events: list[Event]
    event_count: int


class Follower:
    def __init__(
        self, views: Views, database: AsyncDatabase, log: Logger, metrics: Metrics
    ) -> None:
        self._database = database
        self._reading = SharedReads[tuple[int, Head], Revision]()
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
            self._publish(
                Unavailable(Reason.SERVER_STOPPING, "the server is stopping; watch again")
            )

    async def watch(self, after_revision: int) -> AsyncIterator[Revision]:
        """Every later revision, from the event table. A slow reader holds only its place in it."""
        newest = (await self._views.current()).head
        while True:
            check_revision(after_revision, newest.revision, "after_revision")
            for revision in range(after_revision + 1, newest.revision + 1):
                # Watches that have caught up all want the same revision at once.
                yield await self._reading.get((revision, newest), self._read)
            after_revision = newest.revision
            newest = await self._next_head(newest)

    async def _read(self, key: tuple[int, Head]) -> Revision:
        return await self._database.run(
            Lane.QUERY, lambda session: _read_revision(session, key[0]), _READ_TIMEOUT_SECONDS
        )

    async def _next_head(self, known: Head) -> Head:
        while self._failure is None:
            if self._views.newest and self._views.newest.head != known:
                return self._views.newest.head
            await self._polled.wait()
        raise Unavailable(self._failure.reason, self._failure.message)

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


def _read_revision(session: Session, revision: int) -> Revision:
    reader = Reader(session, revision)
    events = reader.events(revision, -1, _EVENTS_PER_MESSAGE)
    return Revision(revision, events, reader.event_count(revision))
