"""The reads that run on the event loop."""

import asyncio
import time
from contextlib import closing

import pytest

from trainshape.store.database import Database, Query
from trainshape.store.quick import quick_reads


@pytest.mark.timeout(60)
@pytest.mark.parametrize("passes", range(4))
def test_a_read_that_comes_just_as_a_connection_is_made_does_not_hang_the_loop(postgres, passes):
    async def two_reads(reads):
        first = asyncio.create_task(reads.rows(Query("SELECT 1", ())))
        await asyncio.sleep(0)
        time.sleep(0.2)  # noqa: ASYNC251 - the connection is made before the loop hears of it
        for _ in range(passes):
            await asyncio.sleep(0)
        second = await reads.rows(Query("SELECT 2", ()))
        rows = await first + second
        await reads.close()
        return rows

    with closing(Database(postgres.new_database())) as database:
        assert asyncio.run(two_reads(quick_reads(database))) == [(1,), (2,)]
