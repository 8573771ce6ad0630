"""The database as an event loop uses it: longer work runs in threads, and no call hangs with it."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import Generic, TypeVar

from trainshape.domain.changes import Head
from trainshape.domain.versions import Version
from trainshape.store.database import Database, DatabaseUnavailable, Query, Session
from trainshape.store.quick import POSTGRES_FILTERS_AT_ONCE, quick_reads
from trainshape.store.rows import read_version

_Result = TypeVar("_Result")

# Work that takes longer than this goes on only while the revision can be read, which has a timeout.
# So an apply may take a minute, and a frozen database still shows within 5 s.
_LIVENESS_CHECK_SECONDS = 1.0
# Between reads of the revision. On a busy server more calls then share each; a call to a quiet one
# doesn't wait.
_HEAD_PAUSE_SECONDS = 0.002


class Lane(Enum):
    """Each kind of work has its own threads, so that an export can't hold up a selection."""

    LOOKUP = auto()
    QUERY = auto()
    REPORT = auto()
    WRITE = auto()
    DEMAND = auto()


_THREADS = {
    Lane.LOOKUP: 2,
    Lane.QUERY: 2,
    Lane.REPORT: 2,
    Lane.WRITE: 1,
    Lane.DEMAND: 1,
}
MAX_CONNECTIONS = sum(_THREADS.values()) + POSTGRES_FILTERS_AT_ONCE + 1  # And the revision's.


class AsyncDatabase:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._pools = {
            lane: ThreadPoolExecutor(count, f"db-{lane.name.lower()}")
            for lane, count in _THREADS.items()
        }
        self._quick = quick_reads(database)
        self._waiting: list[asyncio.Future[Head]] = []
        self._reading: asyncio.Task[None] | None = None

    def head(self) -> asyncio.Future[Head]:
        """The revision, from a read that starts after this call. Calls that wait share one read.

        Joining a read that is under way would be wrong: it may have missed a write that was
        acknowledged before this call.
        """
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        if self._reading is None:
            self._reading = asyncio.create_task(self._read_heads())
        return waiter

    async def versions(self, query: Query) -> list[Version]:
        """The versions of a query from `candidates.py`. Never cancel it: it ends by itself."""
        return [read_version(row) for row in await self._quick.rows(query)]

    async def run(
        self, lane: Lane, work: Callable[[Session], _Result], timeout: float = math.inf
    ) -> _Result:
        """Run `work` in a thread. If this is cancelled, the work ends and commits nothing more.

        Work that no caller's deadline ends needs a `timeout`, in seconds: its connection may be
        dead while others work.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        with _CancellableWork(self._database, self._pools[lane], work) as result:
            while not (await asyncio.wait([result], timeout=_LIVENESS_CHECK_SECONDS))[0]:
                if loop.time() > deadline:
                    self._database.reset()
                    raise DatabaseUnavailable(f"no answer within {timeout:g} s")
                await self.head()
            return result.result()

    async def close(self) -> None:
        if self._reading:
            await self._reading
        for pool in self._pools.values():
            await asyncio.to_thread(pool.shutdown, cancel_futures=True)
        self._quick.close()
        self._database.close()

    async def _read_heads(self) -> None:
        while self._waiting:
            waiters, self._waiting = self._waiting, []
            outcome: Head | Exception
            try:
                outcome = await self._quick.head()
            except Exception as error:
                outcome = error
                # Those who came meanwhile would otherwise wait out a second timeout.
                waiters, self._waiting = waiters + self._waiting, []
            for waiter in waiters:
                if waiter.cancelled():
                    continue
                if isinstance(outcome, Head):
                    waiter.set_result(outcome)
                else:
                    waiter.set_exception(outcome)
            await asyncio.sleep(_HEAD_PAUSE_SECONDS)
        self._reading = None


class _CancellableWork(Generic[_Result]):
    """Work in a thread, which is told to stop if the block is left before it is done."""

    def __init__(
        self, database: Database, pool: ThreadPoolExecutor, work: Callable[[Session], _Result]
    ) -> None:
        self._session: Session | None = None
        self._wanted = True
        self._future = pool.submit(self._run, database, work)
        self._result = asyncio.wrap_future(self._future)

    def _run(self, database: Database, work: Callable[[Session], _Result]) -> _Result:
        with database.session() as session:
            self._session = session
            if not self._wanted:
                session.abandon()
            return work(session)

    def __enter__(self) -> asyncio.Future[_Result]:
        return self._result

    def __exit__(self, *_error: object) -> None:
        self._wanted = False
        self._result.cancel()
        if self._session and not self._future.done():
            self._session.abandon()
            # Most statements end by themselves first, which saves the connection.
            asyncio.get_running_loop().call_later(_LIVENESS_CHECK_SECONDS, self._session.cut)
