"""A server at its limit: more workers, and the load test."""

import asyncio
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import loadtest, workloads
from benchmarks.driver import Driver, Tally
from benchmarks.report import Section
from benchmarks.rig import Rig, in_turns, median_ratio

_CONNECTIONS = 8


def run() -> list[Section]:
    return [_workers(), _load_test()]


def _workers() -> Section:
    def total_rate(server) -> float:
        def drive(_connection: int) -> Tally:
            with Driver(server.target) as driver:
                return driver.closed_loop(workloads.repeated(1000), 3, callers=16)

        with ThreadPoolExecutor(_CONNECTIONS) as threads:
            tallies = threads.map(drive, range(_CONNECTIONS))
            return sum(tally.goodput for tally in tallies)

    with Rig() as rig:
        one = rig.server(rig.database("PostgreSQL"), shapes=1000)
        two = rig.server(one.database, "--workers", 2)
        figures = in_turns(partial(total_rate, one), partial(total_rate, two))
    return Section(
        "Workers",
        f"""
Repeated requests on PostgreSQL, over {_CONNECTIONS} connections, by the clock. The workers share
{os.cpu_count()} cores with gRPC's own threads, the database and the driver. So this shows that
workers share the load, and not how far they scale: that needs more cores, and the driver and the
database on other machines.
""",
        ("workers", "selections a second", "over one worker"),
        [
            (
                str(count),
                f"{statistics.median(rates):,.0f}",
                f"{median_ratio(rates, figures[0]):.2f}",
            )
            for count, rates in enumerate(figures, 1)
        ],
    )


def _load_test() -> Section:
    async def both(target: str) -> dict[str, loadtest.Result]:
        return {
            "grpcurl, 1 caller": await loadtest.measure(target, "grpcurl", 5, 1),
            "one connection, 1 caller": await loadtest.measure(target, "channel", 5, 1),
            "one connection, 64 callers": await loadtest.measure(target, "channel", 5, 64),
        }

    with Rig() as rig:
        results = asyncio.run(both(rig.server(rig.database("SQLite"), "--starter").target))
    return Section(
        "Load test",
        """
`python -m benchmarks.loadtest` for 5 s against the starter catalog on SQLite, with one call in five
a miss. grpcurl's start is the time of `grpcurl -version`. Most of the rest of its latency is a new
connection, and the reflection calls that it makes before each request. With 64 callers, the Python
client takes about as much CPU as the server.
""",
        ("driver", "calls a second", "median", "of it, grpcurl's start", "p99", "wrong answers"),
        [
            (
                name,
                f"{each.rate:,.0f}",
                f"{each.median:.1f} ms",
                f"{each.grpcurl_start:.1f} ms" if each.grpcurl_start else "",
                f"{each.p99:.1f} ms",
                str(each.wrong),
            )
            for name, each in results.items()
        ],
    )
