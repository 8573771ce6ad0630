"""A server past its limit: floods, a quiet caller beside them, and huge plans."""

import math
import statistics
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.driver import Driver, Tally, open_loops
from benchmarks.report import Section, Target
from benchmarks.rig import (
    DATABASES,
    Rig,
    counted,
    in_turns,
    load,
    meanwhile,
    median_ratio,
    percentile,
)
from tests.support.catalogs import apply, shape

_SECONDS = 5
_QUIET_RATE = 20
# A flood's name, its connections, its calls' timeout, and how many rounds it is measured for.
_FLOODS = [
    ("1 connection", 1, math.inf, 3),
    ("4 connections", 4, math.inf, 1),
    ("16 connections", 16, math.inf, 1),
    ("1 connection, giving up after 1 s", 1, 1, 1),
    ("4 connections, giving up after 1 s", 4, 1, 1),
]


class Flood(NamedTuple):
    peak: float
    goodput: float
    refused: int
    dropped: int
    """Calls that failed, and are in no metric."""
    quiet: Tally


def run() -> Section:
    rows, targets = [], []
    for kind in DATABASES:
        with Rig() as rig:
            server = rig.server(rig.database(kind), "--metrics-listen", "127.0.0.1:0", shapes=1000)
            _rate(server, 1)
            for name, connections, timeout, rounds in _FLOODS:
                floods = [_flood(server, connections, timeout) for _ in range(rounds)]
                row, its_targets = _report(kind, name, floods)
                rows.append(row)
                targets += its_targets
            share = median_ratio(*in_turns(_beside_plans(server), partial(_rate, server), rounds=2))
            what = f"selection rate beside 131,072-rank plans, over the rate alone, {kind}"
            targets.append(Target(what, share, at_least=0.5))
    return Section(
        "Overload",
        f"""
A flood makes calls at four times the peak rate for {_SECONDS} s, whether or not
earlier ones were answered. Like any gRPC client, it [holds back](operating.md#load) those that its
connections have no room for, and most of the excess stays there. Goodput is successes a second
until the last answer. A refused call got `RESOURCE_EXHAUSTED` and was counted; a dropped one got
`CANCELLED` from gRPC's core. Meanwhile a quiet caller makes {_QUIET_RATE} calls a second. Rates are
by the clock, with the driver on the same cores. The first flood's are medians of three rounds.
The others go past what a worker can hold or read.
""",
        (
            *("database", "flood", "peak", "goodput", "refused", "dropped"),
            *("quiet caller: answered", "its median wait", "its p99"),
        ),
        rows,
        targets,
    )


def _rate(server, seconds: float = 2) -> float:
    return load(server, workloads.repeated(1000), seconds).goodput


def _flood(server, connections: int, timeout: float) -> Flood:
    peak = _rate(server)
    before = counted(server)
    with ExitStack() as stack:
        rates = {stack.enter_context(Driver(server.target)): _QUIET_RATE}
        for _ in range(connections):
            driver = stack.enter_context(Driver(server.target, timeout=timeout))
            rates[driver] = 4 * peak / connections
        tallies = open_loops(rates, workloads.repeated(1000), _SECONDS)
    if sum(each.calls + each.given_up for each in tallies) < 0.95 * 4 * peak * _SECONDS:
        raise AssertionError("the driver could not keep up the flood's rate")
    refused = (counted(server) - before)["RESOURCE_EXHAUSTED"]
    failed = sum(len(each.failure_latencies) for each in tallies)
    dropped = max(failed - refused, 0)  # A refusal may come after its caller gave up.
    return Flood(peak, sum(each.goodput for each in tallies), refused, dropped, tallies[0])


def _report(kind: str, name: str, floods: list[Flood]) -> tuple[list[str], list[Target]]:
    peaks, goodputs, refused, dropped, quiet = map(list, zip(*floods, strict=True))
    waits = [wait for tally in quiet for wait in tally.latencies]
    answered = len(waits) / sum(tally.calls for tally in quiet)
    row = [
        kind,
        name,
        *(f"{statistics.median(each):,.0f}" for each in (peaks, goodputs, refused, dropped)),
        f"{answered:.0%}",
        *(f"{1000 * percentile(waits, share):,.0f} ms" for share in (0.5, 0.99)),
    ]
    where = f"{kind}, {name}"
    return row, [
        Target(f"goodput over the peak, {where}", median_ratio(goodputs, peaks), at_least=0.8),
        Target(f"quiet caller's share answered, {where}", answered, at_least=1),
        Target(f"calls dropped, {where}", sum(dropped), at_most=0),
    ]


def _beside_plans(server):
    client = server.client()
    apply(client, shape("huge", node_count=16_384))
    job = {"base_model": "acme/base", "accelerator_type": "H100"}
    slots = {"hostfile": "n[1-16384] slots=8"}
    plan = partial(client.plan_launch, job=job, slots=slots, command=["train.py"])
    if len(plan().ranks) != 131_072:
        raise AssertionError("the plan is not the size that it should be")

    def measure() -> float:
        with meanwhile(plan):
            return _rate(server, 4)

    return measure
