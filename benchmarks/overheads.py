"""What slows a selection down, and by how much: each is a server with it, beside one without."""

import dataclasses
import itertools
import statistics
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks import workloads
from benchmarks.driver import Driver
from benchmarks.report import Section, Target
from benchmarks.rig import (
    DATABASES,
    Rig,
    calls_a_cpu_second,
    in_turns,
    load,
    median_ratio,
    percentile,
)
from trainshape.domain.callers import Caller, Role
from trainshape.server.access.tokens import new_token

_ROUNDS = 11
_SECONDS = 1.0

# The product has no switch for these, so the servers to compare with are patched as they start.
_NO_DEMAND = (
    "from trainshape.catalog.demand import DemandRecorder;DemandRecorder.record = lambda *_: None"
)
_NO_METRICS = (
    "from prometheus_client import Counter, Histogram;"
    "Counter.inc = Histogram.observe = lambda *_: None"
)


def run() -> Section:
    targets = []
    for kind in DATABASES:
        with Rig() as rig:
            targets += [
                dataclasses.replace(target, what=f"{target.what}, {kind}")
                for target in _measure(rig, kind)
            ]
    return Section(
        "What slows a selection",
        f"""
A cost is the share of selections a CPU second that is lost, as the median of {_ROUNDS} pairs of
{_SECONDS:g} s rounds. Requests are 200 repeated ones, on 1,000 shapes. The two larger-catalog
servers get requests that all differ, for the same 50 models, and a write empties their caches
before each round. For latency, each server gets calls at even intervals, at half its own peak rate.
""",
        targets=sorted(targets, key=lambda target: target.what),
    )


def _measure(rig: Rig, kind: str) -> Iterator[Target]:
    def patched(patch: str):
        code = f"{patch}; from trainshape.cli.app import main; main()"
        return rig.server(rig.database(kind), shapes=1000, command=[sys.executable, "-c", code])

    def rate(server, **options) -> Callable[[], float]:
        return partial(calls_a_cpu_second, server, workloads.repeated(1000), _SECONDS, **options)

    plain = rig.server(rig.database(kind), shapes=1000)
    yield Target(
        "cost of recording demand", _cost(rate(plain), rate(patched(_NO_DEMAND))), at_most=0.1
    )

    token, entry = new_token(Caller("bench", Role.READER))
    (rig.folder / "tokens.yaml").write_text(entry)
    options = ("--tokens", rig.folder / "tokens.yaml", "--metrics-listen", "127.0.0.1:0")
    guarded = rig.server(plain.database, *options)
    cost = _cost(
        rate(guarded, headers={"authorization": f"Bearer {token}"}), rate(patched(_NO_METRICS))
    )
    yield Target("cost of tokens and metrics", cost, at_most=0.15)

    written = rig.server(rig.database(kind), shapes=1000)
    write = _writer(written)

    def beside_a_write() -> float:
        # The round lasts a second. Its write comes at the start, and is paid for in it.
        with _soon(write):
            return rate(written)()

    yield Target("cost of one write a second", _cost(beside_a_write, rate(plain)), at_most=0.2)

    def cold(server) -> Callable[[], float]:
        requests, write = workloads.all_different(1000), _writer(server)
        return lambda: write() and calls_a_cpu_second(server, requests, _SECONDS)

    large = rig.server(rig.database(kind), shapes=100_000)
    yield Target("cost of 100 times the shapes", _cost(cold(large), cold(written)), at_most=0.2)

    bare = rig.bare_like(plain, workloads.repeated(1000))
    ours, limit = in_turns(_p99_at_half_peak(plain), _p99_at_half_peak(bare))
    shown = " against ".join(f"{1000 * statistics.median(each):.1f} ms" for each in (ours, limit))
    yield Target(f"p99 over the bare server's ({shown})", median_ratio(ours, limit), at_most=3)


def _cost(with_it: Callable[[], float], without: Callable[[], float]) -> float:
    with_it(), without()
    return 1 - median_ratio(*in_turns(with_it, without, rounds=_ROUNDS))


def _writer(server) -> Callable[[], object]:
    """Each call validates a new version of one shape, which no request is for."""
    client, numbers = server.client(), itertools.count()
    change = workloads.catalog(workloads.SHAPES_PER_MODEL).shapes[0]
    change.name += "-written"
    change.snapshot.base_model = "bench/written"

    def write() -> object:
        change.snapshot.trainer_image_tag = f"{id(client)}-{next(numbers)}"
        return client.apply_catalog(catalog={"shapes": [change]})

    return write


@contextmanager
def _soon(work: Callable[[], object]) -> Iterator[None]:
    timer = threading.Timer(0.05, work)
    timer.start()
    yield
    timer.join()


def _p99_at_half_peak(server) -> Callable[[], float]:
    peak = load(server, workloads.repeated(1000), 2)

    def measure() -> float:
        with Driver(server.target) as driver:
            tally = driver.open_loop(workloads.repeated(1000), 3, peak.calls / peak.seconds / 2)
        return percentile(tally.latencies, 0.99)

    return measure
