"""Selections a second of server CPU, as a share of a `grpc.aio` server that does nothing."""

import itertools
import statistics
from functools import partial

from benchmarks import workloads
from benchmarks.report import DOCS, Section, Target
from benchmarks.rig import DATABASES, Rig, calls_a_cpu_second, in_turns, load, median_ratio

LOADS = {
    "200 requests repeated, 1,000 shapes": 0.5,
    "every request different, 1,000 shapes": 0.35,
    "every request different, 30,000 shapes, cold": 0.2,
    "misses, each with its ERROR line": 0.25,
}
OBVIOUS = "an ORM query a call, repeated requests"
_WANTED_RATE = 100_000
_UTILISATION = 0.6


def run() -> list[Section]:
    rates, shares = {}, {}
    for kind in DATABASES:
        limit, *figures = _measure(kind)
        rates[kind] = [statistics.median(each) for each in (limit, *figures)]
        shares[kind] = [1, *(median_ratio(each, limit) for each in figures)]
    labels = ["the bare server", *LOADS, OBVIOUS]
    _plot(labels[1:], {kind: figures[1:] for kind, figures in shares.items()})
    selection = Section(
        "Selection",
        """
![Selections as a share of the bare server's calls, for each load and database](selection.svg)

The limit is a `grpc.aio` server on uvloop that answers with as many bytes and does nothing else.
Each cell is calls a second of the server's CPU time, and its share of the limit: medians of five
rounds, taken in turns. 64 calls are under way on one connection, with default logging to a file,
and demand is recorded. Each model has 20 shapes. Before each cold round, a write empties the cache.
PostgreSQL's own CPU time is not counted.
""",
        ("load", *DATABASES),
        [
            (label, *(f"{rates[kind][row]:,.0f} ({shares[kind][row]:.2f})" for kind in DATABASES))
            for row, label in enumerate(labels)
        ],
        [
            Target(f"{label}, {kind}", shares[kind][row], at_least=bound)
            for row, (label, bound) in enumerate(LOADS.items(), 1)
            for kind in DATABASES
        ],
    )
    return [selection, _on_paper(*rates["PostgreSQL"][1:3])]


def _measure(kind: str) -> list[list[float]]:
    with Rig() as rig:
        database = rig.database(kind)
        small = rig.server(database, shapes=1000)
        large = rig.server(rig.database(kind), shapes=30_000)
        bare, obvious = rig.bare_like(small, workloads.repeated(1000)), rig.peer("orm", database)
        different, cold_requests = workloads.all_different(1000), workloads.all_different(30_000)
        load(small, different, 5)
        load(obvious, workloads.repeated(1000), 0.5)
        writer, numbers = large.client(), itertools.count()

        def cold() -> float:
            writer.apply_catalog(catalog={"models": [{"base_model": f"new-{next(numbers)}"}]})
            return calls_a_cpu_second(large, cold_requests)

        figures = in_turns(
            partial(calls_a_cpu_second, bare, workloads.repeated(1000)),
            partial(calls_a_cpu_second, small, workloads.repeated(1000)),
            partial(calls_a_cpu_second, small, different),
            cold,
            partial(calls_a_cpu_second, small, workloads.repeated(1000, "B200"), hits=False),
            partial(calls_a_cpu_second, obvious, workloads.repeated(1000)),
        )
        if not small.logs("shape_selection_failed"):
            raise AssertionError("the failed calls were not misses")
        return figures


def _on_paper(repeated: float, different: float) -> Section:
    def row(label: str, rate: float) -> tuple[str, ...]:
        workers = _WANTED_RATE / rate / _UTILISATION
        return label, f"{1e6 / rate:,.0f} µs", f"{workers:,.0f}", f"{workers * 500:,.0f}"

    return Section(
        "100,000 selections a second, on paper",
        """
This is arithmetic on the PostgreSQL column above, not a measurement. Each worker has a core of this
machine, 60% busy. A worker pauses 2 ms between reads of the revision, so it makes at most 500 a
second, whatever its call rate. Those one-row reads are the database's load, beside a demand write a
second from each worker; callers that send `max_staleness` cut them to the five polls a second. A
worker keeps about four connections open, so at this size PostgreSQL needs a higher
`max_connections`. After each write, every worker reads its filters again.
""",
        ("requests", "CPU a call", "workers", "revision reads a second, at most"),
        [row("repeated", repeated), row("all different", different)],
    )


def _plot(labels: list[str], shares: dict[str, list[float]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (kind, values) in zip((-0.19, 0.19), shares.items(), strict=True):
        bars = axes.barh([row + offset for row in range(len(labels))], values, 0.36, label=kind)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    rows = range(len(LOADS))
    ends = [row - 0.45 for row in rows], [row + 0.45 for row in rows]
    axes.vlines(list(LOADS.values()), *ends, "black", "dotted", label="target")
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1), xlabel="share of a grpc.aio server that does nothing")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "trainshape"}):
        figure.savefig(DOCS / "selection.svg", metadata={"Date": None, "Creator": None})
