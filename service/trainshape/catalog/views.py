"""A replica's cache of rows, keyed by revision, and so never stale."""

import functools
import time
from collections.abc import Callable
from typing import TypeAlias

from cachetools import LRUCache

from trainshape.catalog.lookup import Lookup, related_filter
from trainshape.catalog.sharing import SharedReads
from trainshape.domain.catalogs import Reference
from trainshape.domain.changes import Head
from trainshape.domain.jobs import Criteria, Job
from trainshape.domain.versions import Version
from trainshape.selection.ranking import Choice, Verdict, rank
from trainshape.store import candidates
from trainshape.store.aio import AsyncDatabase, Lane
from trainshape.store.database import Query
from trainshape.store.reader import Reader
from trainshape.telemetry.metrics import Metrics

_Key: TypeAlias = tuple[Callable[[int, Criteria], Query], Criteria]

MAX_CACHED_ROWS = 40_000
"""About 80 MB."""
_LOOKUP_TIMEOUT_SECONDS = 10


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
        self._reading_lookup = SharedReads[None, Lookup]()
        self._cached = LRUCache[_Key, list[Version]](MAX_CACHED_ROWS, _cost_in_rows)
        self._reading = SharedReads[_Key, list[Version]]()

    async def lookup(self) -> Lookup:
        if self._lookup is None:
            self._lookup = await self._reading_lookup.get(None, self._read_lookup)
        return self._lookup

    async def ranked(self, job: Job) -> tuple[Criteria, list[Choice], list[Verdict]]:
        """The job as this revision reads it, its filter's rows in order, and any that don't fit."""
        lookup = self._lookup or await self.lookup()
        criteria, shared = lookup.prepare(job)
        versions = await self._versions((candidates.fitting_versions, shared))
        return criteria, *rank(criteria, versions, functools.partial(lookup.faults, job.account))

    async def reference_for(self, account: str) -> Reference:
        """The accelerators, and the models that this account may see."""
        return (await self.lookup()).reference.seen_by(account)

    async def related(self, criteria: Criteria) -> list[Version]:
        return await self._versions((candidates.related_versions, related_filter(criteria)))

    async def _versions(self, key: _Key) -> list[Version]:
        try:
            versions = self._cached[key]
        except KeyError:
            self._metrics.cache_misses.inc()
            return await self._reading.get(key, self._read_versions)
        self._metrics.cache_hits.inc()
        return versions

    async def _read_lookup(self, _key: None) -> Lookup:
        return await self._database.run(
            Lane.LOOKUP,
            lambda session: Lookup(Reader(session, self.revision)),
            _LOOKUP_TIMEOUT_SECONDS,
        )

    async def _read_versions(self, key: _Key) -> list[Version]:
        query, criteria = key
        self._cached[key] = versions = await self._database.versions(query(self.revision, criteria))
        return versions


def _cost_in_rows(versions: list[Version]) -> int:
    """One more for the key. A filter with more rows than the cache holds has it to itself."""
    return min(len(versions) + 1, MAX_CACHED_ROWS)


class Views:
    """Hands out the view of the newest revision."""

    def __init__(self, database: AsyncDatabase, metrics: Metrics) -> None:
        self._database = database
        self._metrics = metrics
        self._history_changes = 0
        self.newest: View | None = None

    async def current(self) -> View:
        """A view with every write that was acknowledged before this call, on any replica."""
        asked_at = time.monotonic()
        head = await self._database.head()
        self._drop_old_history()
        view = self.newest
        if view is None or view.head != head:
            view = self.newest = View(head, self._database, self._metrics)
            self._metrics.revision.set(head.revision)
        view.confirmed_at = max(view.confirmed_at, asked_at)
        return view

    def confirmed_within(self, seconds: float) -> View | None:
        self._drop_old_history()
        view = self.newest
        return view if view and time.monotonic() - view.confirmed_at <= seconds else None

    def _drop_old_history(self) -> None:
        """After a failover or a restore that lost revisions, nothing cached may carry over.

        So if `newest` is left standing, the database's revision descends from it.
        """
        if self._history_changes != self._database.witness.changes:
            self._history_changes = self._database.witness.changes
            self.newest = None
