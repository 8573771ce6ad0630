"""Demand: which jobs callers ask for, recorded beside selection and never in its way."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from trainshape.catalog.paging import Page, Pager, PageRequest
from trainshape.catalog.replay import Replay
from trainshape.domain.errors import Unavailable
from trainshape.domain.jobs import Demand, Job
from trainshape.store import demand as stored
from trainshape.store.aio import AsyncDatabase, Lane
from trainshape.store.database import Session
from trainshape.store.reader import Reader
from trainshape.telemetry.logs import Logger
from trainshape.telemetry.metrics import Metrics

WINDOW = 30 * 86_400 * 1_000_000
"""How long a job is remembered after it was last asked for, in microseconds."""
MAX_JOBS = 100_000

_FLUSH_SECONDS = 1.0
_WRITE_TIMEOUT_SECONDS = 30
_SWEEP_INTERVAL = 3600 * 1_000_000
_MAX_BUFFERED = 20_000
# Judging a job may take a query, so a search for unmet ones may end its page early.
_MAX_JUDGED = 5000


class DemandRecorder:
    """Counts in memory, and adds the counts to the database once a second."""

    def __init__(
        self, database: AsyncDatabase, clock: Callable[[], int], log: Logger, metrics: Metrics
    ) -> None:
        self._database = database
        self._clock = clock
        self._log = log
        self._metrics = metrics
        self._calls: dict[Job, int] = {}
        self._flushing: asyncio.Task[None] | None = None
        self._swept_at = 0

    def record(self, job: Job, count: int = 1) -> None:
        calls = self._calls
        if (known := calls.get(job)) or len(calls) < _MAX_BUFFERED:
            calls[job] = (known or 0) + count
        else:
            self._metrics.demand_dropped.inc(count)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await self.flush()

    async def catch_up(self) -> None:
        """Before demand is read: write this process's counts, unless that takes long."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.flush(), _FLUSH_SECONDS / 2)

    async def close(self) -> None:
        """Write the last counts, or give them up: a stop must not wait for a lock."""
        await self.catch_up()
        if self._flushing:
            self._flushing.cancel()
            await asyncio.wait([self._flushing])

    async def flush(self) -> None:
        """Write what has been counted so far. If the database is down, keep it for later."""
        while self._flushing and not self._flushing.done():
            await asyncio.shield(self._flushing)
        if self._calls:
            self._flushing = asyncio.create_task(self._write())
            await asyncio.shield(self._flushing)

    async def _write(self) -> None:
        calls, self._calls = self._calls, {}
        now = self._clock()
        try:
            await self._run(lambda session: stored.record_demand(session, calls, now, MAX_JOBS))
        except Unavailable:
            for job, count in calls.items():
                self.record(job, count)
        except Exception:
            self._log.exception("demand_not_recorded")
        else:
            await self._sweep(now)

    async def _sweep(self, now: int) -> None:
        if now - self._swept_at > _SWEEP_INTERVAL:
            self._swept_at = now
            with suppress(Unavailable):
                await self._run(lambda session: stored.forget_demand(session, now - WINDOW))

    async def _run(self, write: Callable[[Session], object]) -> None:
        await self._database.run(Lane.DEMAND, write, _WRITE_TIMEOUT_SECONDS)


def list_demand(
    reader: Reader, page: PageRequest, now: int, unmet_only: bool
) -> Page[tuple[Demand, bool]]:
    """Jobs with whether today's catalog meets them, most frequent first."""
    pager = Pager(reader, page, "demand", unmet_only)
    limit = _MAX_JUDGED if unmet_only else pager.size
    found = stored.list_demand(reader.session, now - WINDOW, pager.after, limit + 1)
    replay = Replay(reader)
    listed: list[tuple[Demand, bool]] = []
    for index, (_, demand) in enumerate(found):
        met = bool(replay.choice(demand.job))
        wanted = not (met and unmet_only)
        if index == limit or (wanted and len(listed) == pager.size):
            return Page(listed, pager.token(found[index - 1][0]))
        if wanted:
            listed.append((demand, met))
    return Page(listed, "")
