"""A replica's cache of rows, keyed by revision, and so never stale."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from trainshape.catalog.lookup import Lookup, related_filter
from trainshape.domain.changes import Head
from trainshape.domain.jobs import Criteria
from trainshape.domain.versions import Version
from trainshape.store import candidates
from trainshape.store.database import Session
from trainshape.store.reader import Reader
from trainshape.store.threads import AsyncDatabase, Lane
from trainshape.telemetry.metrics import Metrics

_Rows = TypeVar("_Rows", bound=Sequence[Any])

MOST_CACHED_ROWS = 40_000
"""About 80 MB. Each filter counts as one row more than it has, for its key."""


class View:
    """The catalog at one revision. Rows are read when first asked for, and then kept."""

    def __init__(self, head: Head, database: AsyncDatabase, metrics: Metrics) -> None:
        self.head = head
        self.revision = head.revision
        self.confirmed_at = 0.0
        """On the monotonic clock: every write acknowledged before then is in this view."""
        self._database = database
        self._metrics = metrics
        self._lookup: Lookup | None = None
        self._cached: OrderedDict[Hashable, Any] = OrderedDict()
        self._cached_rows = 0
        self._reading: dict[Hashable, asyncio.Task[Any]] = {}

    async def lookup(self) -> Lookup:
        if self._lookup is None:
            self._lookup = await self._fetch(_read_lookup, None)
        return self._lookup

    async def fitting(self, criteria: Criteria) -> list[Version]:
        shared = (await self.lookup()).shared_filter(criteria)
        return await self._fetch(candidates.fitting_versions, shared)

    async def related(self, criteria: Criteria) -> list[Version]:
        return await self._fetch(candidates.related_versions, related_filter(criteria))

    async def _fetch(self, read: Callable[[Session, int, Any], _Rows], argument: Hashable) -> _Rows:
        """`read(session, revision, argument)`, run once however many calls want it."""
        key = (read, argument)
        rows: _Rows | None = self._cached.get(key)
        if rows is not None:
            self._cached.move_to_end(key)
            self._metrics.cache_hits.inc()
            return rows
        self._metrics.cache_misses.inc()
        reading = self._reading.get(key)
        if reading is None:
            reading = self._reading[key] = asyncio.create_task(
                self._database.run(
                    Lane.SELECT, lambda session: read(session, self.revision, argument)
                )
            )
            reading.add_done_callback(lambda _: self._keep(key))
        # Others may be waiting for the same rows when this call's deadline passes.
        fetched: _Rows = await asyncio.shield(reading)
        return fetched

    def _keep(self, key: Hashable) -> None:
        reading = self._reading.pop(key)
        if reading.cancelled() or reading.exception():
            return
        self._cached[key] = rows = reading.result()
        self._cached_rows += len(rows) + 1
        while self._cached_rows > MOST_CACHED_ROWS and len(self._cached) > 1:
            self._cached_rows -= len(self._cached.popitem(last=False)[1]) + 1


def _read_lookup(session: Session, revision: int, _argument: None) -> Lookup:
    return Lookup.read(Reader(session, revision))


class Views:
    """Hands out the view of the newest revision."""

    def __init__(self, database: AsyncDatabase, metrics: Metrics) -> None:
        self._database = database
        self._metrics = metrics
        self.newest: View | None = None

    async def current(self) -> View:
        """A view with every write that was acknowledged before this call, on any replica."""
        asked_at = time.monotonic()
        head = await self._database.head()
        view = self.newest
        if view is None or view.head != head:
            view = self.newest = View(head, self._database, self._metrics)
            self._metrics.revision.set(head.revision)
        view.confirmed_at = max(view.confirmed_at, asked_at)
        return view

    def confirmed_within(self, seconds: float) -> View | None:
        view = self.newest
        return view if view and time.monotonic() - view.confirmed_at <= seconds else None
