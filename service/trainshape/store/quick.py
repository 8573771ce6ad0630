"""The two queries of a selection, run from the event loop: the revision, and a filter's rows.

In a thread they would cost several times as much, because the thread and gRPC compete for the GIL.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from trainshape.domain.changes import Head
from trainshape.store.database import (
    Database,
    DatabaseUnavailable,
    Query,
    Rows,
    cut_socket,
    use_text_for_jsonb,
)
from trainshape.store.reader import HEAD_QUERY

_Result = TypeVar("_Result")

_TIMEOUT_SECONDS = 3.0
MAX_CONCURRENT_FILTERS = 3


def quick_reads(database: Database) -> "_SqliteReads | _PostgresReads":
    """Each read answers, or raises `DatabaseUnavailable`, within 3 s. Never cancel one."""
    return _SqliteReads(database) if database.is_sqlite else _PostgresReads(database)


class _SqliteReads:
    """Inline: with a write-ahead log, a reader waits only for the recovery after a crash."""

    def __init__(self, database: Database) -> None:
        (path,), _ = database.connect_arguments()
        self._connection = sqlite3.connect(str(path), _TIMEOUT_SECONDS, isolation_level=None)

    async def head(self) -> Head:
        return Head._make((await self.rows(HEAD_QUERY))[0])

    async def rows(self, query: Query) -> Rows:
        try:
            return self._connection.execute(query.sql, query.values).fetchall()
        except sqlite3.OperationalError as error:
            raise DatabaseUnavailable(str(error)) from error

    def close(self) -> None:
        self._connection.close()


class _PostgresReads:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_FILTERS)
        self._idle: list[Any] = []
        self._resets = database.resets

    async def head(self) -> Head:
        """It takes a connection without waiting for one, so run one at a time."""
        return await self._run(self._read_head, _deadline())

    async def rows(self, query: Query) -> Rows:
        async def read(cursor: Any) -> Any:
            await cursor.execute(query.for_postgres(), query.values, prepare=True)
            return await cursor.fetchall()

        # The wait for the semaphore is bounded: the reads ahead all have earlier deadlines.
        deadline = _deadline()
        async with self._semaphore:
            found: Rows = await self._run(read, deadline)
        return found

    def close(self) -> None:
        while self._idle:
            self._idle.pop().connection.pgconn.finish()

    async def _read_head(self, cursor: Any) -> Head:
        """Straight through libpq: with a cursor, a busy server makes an eighth fewer selections."""
        libpq, results = cursor.connection.pgconn, []
        libpq.send_query(HEAD_QUERY.sql.encode())
        while True:
            while libpq.is_busy():
                await _readable(libpq.socket)
                libpq.consume_input()
            if (result := libpq.get_result()) is None:
                break
            results.append(result)
        if not results[-1].ntuples:
            raise self._database.driver.OperationalError(results[-1].get_error_message())
        return Head(int(results[-1].get_value(0, 0)), int(results[-1].get_value(0, 1)))

    async def _run(self, read: Callable[[Any], Awaitable[_Result]], deadline: float) -> _Result:
        loop = asyncio.get_running_loop()
        if self._resets != self._database.resets:
            self._resets = self._database.resets
            self.close()
        resets = self._resets
        try:
            cursor = self._idle.pop() if self._idle else await self._connect(deadline)
            # Cut the socket instead of cancelling: psycopg would wait for a frozen server's reply.
            timer = loop.call_at(deadline, cut_socket, cursor.connection)
            try:
                result = await read(cursor)
            except BaseException:
                cursor.connection.pgconn.finish()
                raise
            finally:
                timer.cancel()
        except (TimeoutError, self._database.driver.OperationalError) as error:
            # Whatever broke this connection has probably broken the idle ones.
            self._database.reset()
            late = f"no answer within {_TIMEOUT_SECONDS:g} s"
            raise DatabaseUnavailable(late if loop.time() >= deadline else str(error)) from error
        if resets == self._database.resets and loop.time() < deadline:
            self._idle.append(cursor)
        else:
            cursor.connection.pgconn.finish()
        return result

    async def _connect(self, deadline: float) -> Any:
        arguments, options = self._database.connect_arguments()
        async with asyncio.timeout_at(deadline):
            connection = await self._database.driver.AsyncConnection.connect(
                *arguments, **options, autocommit=True
            )
        use_text_for_jsonb(connection)
        return connection.cursor()


async def _readable(socket: int) -> None:
    """Watches the socket anew each time: uvloop stops watching one that has had an error."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(socket, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(socket)


def _deadline() -> float:
    return asyncio.get_running_loop().time() + _TIMEOUT_SECONDS
