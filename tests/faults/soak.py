"""The long form of test_histories.py: random faults for minutes, on each kind of database."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.faults.callers import Callers
from tests.faults.checker import PROMISES, Replay, broken_promises
from tests.faults.cluster import Cluster
from tests.faults.history import FAILURES, OK
from tests.support.postgres import Postgres, find_binaries

_BREACHES_SHOWN = 5


def soak(cluster, seconds, seed):
    """Prints the run's figures, and returns whether every promise held."""
    rng = random.Random(seed)
    faults = Counter()
    with cluster, Callers(cluster.targets, seed) as callers:
        deadline = time.monotonic() + seconds
        callers.wait_for_writes(10)
        while time.monotonic() < deadline:
            fault = rng.choice(cluster.faults)
            fault()
            faults[fault.__name__.replace("_", " ")] += 1
            callers.wait_for_writes(rng.randint(5, 50))
    broken = broken_promises(callers.history)
    for name, count in {**_figures(callers.history), **dict(sorted(faults.items()))}.items():
        print(f"  {name:<28}{count:>8,}")
    for name in PROMISES:
        breaches = broken.get(name, [])
        print(f"  {name:<28}{f'{len(breaches):,} breaches' if breaches else 'held':>8}")
        for breach in breaches[:_BREACHES_SHOWN]:
            print(f"    {breach}")
    return not broken


def _figures(history):
    writes = [call for call in history.calls if call.is_write]
    authors = Replay(history).authors.values()
    return {
        "calls": len(history.calls),
        "reads answered": sum(
            not call.is_write and call.outcome not in FAILURES for call in history.calls
        ),
        "writes acknowledged": sum(call.outcome == OK for call in writes),
        "writes in doubt": sum(call.outcome in FAILURES for call in writes),
        "  of which had committed": sum(call.outcome in FAILURES for call in authors),
        "revisions": history.revision,
        "watch messages": sum(map(len, history.watches)),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=120, help="for each database (120)")
    parser.add_argument("--seed", type=int, default=0, help="picks the calls and the faults (0)")
    options = parser.parse_args(arguments)
    if not find_binaries():
        parser.error("PostgreSQL is not installed (on Debian: apt-get install postgresql)")
    run = options.seconds, options.seed
    with tempfile.TemporaryDirectory(prefix="trainshape-soak-") as folder:
        print(f"SQLite, {options.seconds} s", flush=True)
        on_sqlite = soak(Cluster(Path(folder), f"sqlite:///{folder}/catalog.db"), *run)
        print(f"PostgreSQL, {options.seconds} s", flush=True)
        with Postgres(durable=True) as postgres:
            on_postgres = soak(Cluster(Path(folder), postgres.new_database(), postgres), *run)
    return 0 if on_sqlite and on_postgres else 1


if __name__ == "__main__":
    sys.exit(main())
