"""The long form of test_histories.py: random faults for minutes, on both kinds of database."""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from tests.faults.callers import Callers
from tests.faults.checker import PROMISES, Replay, broken_promises
from tests.faults.cluster import Cluster
from tests.faults.history import FAILURES, OK, Report
from tests.faults.replicated import replicated
from tests.support.pgbouncer import find_pgbouncer
from tests.support.postgres import find_binaries

DATABASES = ("SQLite", "PostgreSQL")
_BREACHES_SHOWN = 5
_SLOW_SECONDS = 20


class Result(NamedTuple):
    figures: dict[str, int]
    broken: dict[str, list[str]]


def soak(database, options):
    """Goes on until this database has had its share of the faults and of the operations."""
    rng, start, faults = random.Random(options.seed), time.monotonic(), Counter()

    def time_is_left():
        return time.monotonic() - start < options.seconds

    with (
        tempfile.TemporaryDirectory(prefix="trainshape-soak-") as folder,
        replicated() if database == "PostgreSQL" else nullcontext() as postgres,
    ):
        cluster = Cluster(Path(folder), postgres)
        chosen = _faults(cluster, rng)
        with cluster, Callers(cluster.targets, options.seed, readers=3, pause=0.8) as callers:
            callers.wait_for_writes(10)
            if postgres and options.lose_writes:
                postgres.let_standby_lag()
                callers.wait_for_writes(10)
                postgres.fail_over()
                callers.wait_for_writes(10)
            while (share := faults.total() * len(DATABASES)) < options.faults and time_is_left():
                fault, began = next(chosen), time.monotonic()
                fault()
                faults[fault.__name__.replace("_", " ")] += 1
                callers.wait_for_writes(rng.randint(1, 2))
                if (took := time.monotonic() - began) > _SLOW_SECONDS:
                    print(f"{database}: {fault.__name__} took {took:.0f} s", file=sys.stderr)
                # So the operations are spread between the faults.
                due = options.operations * min(1, (share + len(DATABASES)) / options.faults)
                while callers.answered * len(DATABASES) < due and time_is_left():
                    callers.wait_for_writes(1)
                if faults.total() % 10 == 0:
                    progress = f"{faults.total()} faults, {callers.answered:,} operations"
                    print(f"{database}: {progress}", file=sys.stderr, flush=True)
        callers.history.logged = cluster.logged
    broken = broken_promises(callers.history)
    figures = _figures(callers.history) | {"faults": faults.total()}
    figures |= {f"  {name}": count for name, count in sorted(faults.items())}
    return Result(figures | {"seconds": round(time.monotonic() - start)}, broken)


def _faults(cluster, rng):
    """Each kind once, and then at random."""
    restarts = cluster.kill_one, cluster.terminate_one, cluster.kill_all
    # Starting a server takes as much processor time as thousands of calls do.
    weights = [1 if fault in restarts else 15 for fault in cluster.faults]
    yield from reversed(cluster.faults)
    while True:
        yield from rng.choices(cluster.faults, weights)


def _figures(history):
    answered = [call for call in history.calls if call.outcome not in FAILURES]
    writes = [call for call in history.calls if call.is_write]
    authors = Replay(history).authors.values()
    return {
        "checked operations": len(answered),
        "  reads answered": sum(not call.is_write for call in answered),
        "  writes acknowledged": sum(call.outcome == OK for call in writes),
        "  writes refused": sum(call.is_write and call.outcome != OK for call in answered),
        "reads that failed": len(history.calls)
        - len(writes)
        - sum(not c.is_write for c in answered),
        "writes in doubt": sum(call.outcome in FAILURES for call in writes),
        "  that made a revision": sum(call.outcome in FAILURES for call in authors),
        "runs stored": len(history.runs),
        "  that changed the catalog": sum(isinstance(call.request, Report) for call in authors),
        "revisions": history.revision,
        "watch messages": sum(map(len, history.watches)),
    }


def _print(results):
    def row(name, cells):
        print(f"{name:<28}" + "".join(f"{cell:>16}" for cell in cells))

    row("", [*DATABASES, "both"])
    # PostgreSQL has every kind of fault that SQLite has.
    for name in dict.fromkeys(name for each in reversed(results) for name in each.figures):
        counts = [each.figures.get(name, 0) for each in results]
        both = max(counts) if name == "seconds" else sum(counts)
        row(name, [f"{count:,}" for count in (*counts, both)])
    for name in PROMISES:
        found = [each.broken.get(name, []) for each in results]
        row(name, [f"{len(each):,} breaches" if each else "held" for each in found])
        for breach in (breach for each in found for breach in each[:_BREACHES_SHOWN]):
            print(f"    {breach}")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="at least so many (200)")
    parser.add_argument("--operations", type=int, default=200_000, help="checked ones (200000)")
    parser.add_argument("--seconds", type=int, default=1800, help="stop short after so long (1800)")
    parser.add_argument("--seed", type=int, default=0, help="picks the calls and the faults (0)")
    parser.add_argument(
        "--lose-writes", action="store_true", help="promote a lagging standby, so that checks fail"
    )
    options = parser.parse_args(arguments)
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    if not (find_binaries() and find_pgbouncer()):
        parser.error("it needs PostgreSQL and PgBouncer (on Debian: postgresql and pgbouncer)")
    # Side by side, since each spends much of its time waiting for a restart.
    with ProcessPoolExecutor(len(DATABASES), multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(soak, DATABASES, [options] * len(DATABASES)))
    _print(results)
    goals = {"faults": options.faults, "checked operations": options.operations}
    short = [name for name in goals if sum(each.figures[name] for each in results) < goals[name]]
    if short:
        print(f"The time ran out before there were enough {' and '.join(short)}.")
    return 1 if short or any(each.broken for each in results) else 0


if __name__ == "__main__":
    sys.exit(main())
