"""A server at and past its limit: overload, a huge plan, more workers, and the load test."""

import asyncio
import os
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import loadtest, workloads
from benchmarks.driver import Driver, Tally
from benchmarks.report import Section, Target
from benchmarks.rig import DATABASES, Rig, in_turns, load, median_ratio, percentile
from tests.support.catalogs import apply, shape

_OVERLOAD_SECONDS = 8
_CONNECTIONS = 8


def run() -> list[Section]:
    return [_overload(), _workers(), _load_test()]


def _rate(server, seconds: float = 3) -> float:
    return load(server, workloads.repeated(1000), seconds).goodput


def _overload() -> Section:
    rows, targets = [], []
    for kind in DATABASES:
        with Rig() as rig:
            server = rig.server(rig.database(kind), shapes=1000)
            _rate(server, 1)
            peaks, floods, yielded = [], [], []
            for _ in range(3):
                peaks.append(_rate(server))
                floods.append(_flood(server, 4 * peaks[-1]))
                yielded.append(_flood(server, 4 * peaks[-1], niceness=19))
            goodputs = [flood.goodput for flood in floods]
            served, refused = floods[-1].latencies, floods[-1].failure_latencies
            rows.append(
                (
                    kind,
                    *(f"{statistics.median(rates):,.0f}" for rates in (peaks, goodputs)),
                    *(f"{1000 * percentile(times, 0.5):,.0f} ms" for times in (served, refused)),
                )
            )
            share = median_ratio(goodputs, peaks)
            targets.append(Target(f"goodput over the peak, {kind}", share, at_least=0.8))
            share = median_ratio([each.goodput for each in yielded], peaks)
            targets.append(Target(f"the same, with the driver at low priority, {kind}", share, 0.8))
            share = median_ratio(*in_turns(_beside_plans(server), partial(_rate, server), rounds=3))
            what = f"selection rate beside 131,072-rank plans, over the rate alone, {kind}"
            targets.append(Target(what, share, at_least=0.5))
    return Section(
        "Overload",
        f"""
Calls come at four times the peak rate for {_OVERLOAD_SECONDS} s, whether or not earlier ones were
answered, and have no deadline. Goodput is successes a second until the last answer. In so long an
overload, gRPC's core drops most of the excess, [as `CANCELLED`](operating.md#load). Rates here are
by the clock, with the driver on the same cores; medians of three rounds. In a flood the driver
takes CPU that callers on other machines would not, so it is also run at low priority. It then sends
as many calls, in larger bunches.
""",
        ("database", "peak", "goodput", "median wait, served", "median wait, refused"),
        rows,
        targets,
    )


def _flood(server, rate: float, niceness: int = 0) -> Tally:
    # In a thread of its own: Linux keeps a niceness for each, and only root may lower it again.
    with Driver(server.target) as driver, ThreadPoolExecutor(1, "", os.nice, (niceness,)) as thread:
        requests = workloads.repeated(1000)
        tally = thread.submit(driver.open_loop, requests, _OVERLOAD_SECONDS, rate).result()
    if tally.calls < 0.95 * rate * _OVERLOAD_SECONDS:
        raise AssertionError("the driver could not keep up the flood's rate")
    return tally


def _beside_plans(server):
    client = server.client()
    apply(client, shape("huge", node_count=16_384))
    job = {"base_model": "acme/base", "accelerator_type": "H100"}
    slots = {"hostfile": "n[1-16384] slots=8"}
    plan = partial(client.plan_launch, job=job, slots=slots, command=["train.py"])
    if len(plan().ranks) != 131_072:
        raise AssertionError("the plan is not the size that it should be")

    def measure() -> float:
        done = threading.Event()

        def keep_planning() -> None:
            while not done.is_set():
                plan()

        with ThreadPoolExecutor(1) as thread:
            planning = thread.submit(keep_planning)
            try:
                return _rate(server, 6)
            finally:
                done.set()
                planning.result()

    return measure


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
