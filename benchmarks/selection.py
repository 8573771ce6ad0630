"""Selections a second of server CPU, as a share of a `grpc.aio` server that does nothing."""

import statistics
from functools import partial

from benchmarks import workloads
from benchmarks.driver import Driver
from benchmarks.report import DOCS, Section, Target
from benchmarks.rig import DATABASES, Rig, calls_a_cpu_second, in_turns, load, median_ratio

LOADS = {
    "200 requests repeated, 1,000 shapes": 0.8,
    "every request different, 1,000 shapes": 0.6,
    "every request different, 30,000 shapes, cold": 0.45,
    "misses, each with its ERROR line": 0.25,
}
OBVIOUS = "an ORM query a call, repeated requests"
_ROUNDS = 9
_WANTED_RATE = 100_000
_UTILISATION = 0.6


def run() -> list[Section]:
    rates, shares, lone = {}, {}, {}
    for kind in DATABASES:
        (limit, *figures), lone[kind] = _measure(kind)
        rates[kind] = [statistics.median(each) for each in (limit, *figures)]
        shares[kind] = [1, *(median_ratio(each, limit) for each in figures)]
    labels = ["the bare server", *LOADS, OBVIOUS]
    _plot(labels[1:], {kind: figures[1:] for kind, figures in shares.items()})
    selection = Section(
        "Selection",
        f"""
![Selections as a share of the bare server's calls, for each load and database](selection.svg)

The bare server is a `grpc.aio` server on uvloop that answers with as many bytes and does nothing
else. A rate is calls a second of the server's CPU time, and a target is its share of the bare
server's: medians of {_ROUNDS} rounds, taken in turns. 64 calls are under way on one connection,
with default logging to a file, and demand is recorded. Each model has 20 shapes. Each cold round
has a new server. PostgreSQL's own CPU time is not counted. A lone caller waits for each answer
before it sends its next call.
""",
        ("calls a second", *DATABASES),
        [
            (label, *(f"{rates[kind][row]:,.0f}" for kind in DATABASES))
            for row, label in enumerate(labels)
        ],
        [
            Target(f"{label}, {kind}", shares[kind][row], at_least=bound)
            for row, (label, bound) in enumerate(LOADS.items(), 1)
            for kind in DATABASES
        ]
        + [
            Target(f"a lone caller's median wait over the bare server's, {kind}", ratio, at_most=2)
            for kind, ratio in lone.items()
        ],
    )
    return [selection, _on_paper(*rates["PostgreSQL"][1:3])]


def _measure(kind: str) -> tuple[list[list[float]], float]:
    with Rig() as rig:
        database = rig.database(kind)
        small, large = rig.server(database, shapes=1000), rig.filled(kind, 30_000)
        bare, obvious = rig.bare_like(small, workloads.repeated(1000)), rig.peer("orm", database)
        different = workloads.all_different(1000)
        load(small, different, 5)
        load(obvious, workloads.repeated(1000), 0.5)
        figures = in_turns(
            partial(calls_a_cpu_second, bare, workloads.repeated(1000)),
            partial(calls_a_cpu_second, small, workloads.repeated(1000)),
            partial(calls_a_cpu_second, small, different),
            partial(rig.cold_rate, large, workloads.all_different(30_000)),
            partial(calls_a_cpu_second, small, workloads.repeated(1000, "B200"), hits=False),
            partial(calls_a_cpu_second, obvious, workloads.repeated(1000), 0.5),
            rounds=_ROUNDS,
        )
        if not small.logs("shape_selection_failed"):
            raise AssertionError("the failed calls were not misses")
        waits = in_turns(partial(_lone_wait, small), partial(_lone_wait, bare))
        return figures, median_ratio(*waits)


def _lone_wait(server) -> float:
    with Driver(server.target) as driver:
        return statistics.median(driver.closed_loop(workloads.repeated(1000), 0.5, 1).latencies)


def _on_paper(repeated: float, different: float) -> Section:
    def row(label: str, rate: float) -> tuple[str, ...]:
        workers = _WANTED_RATE / rate / _UTILISATION
        return label, f"{1e6 / rate:,.0f} µs", f"{workers:,.0f}", f"{workers * 500:,.0f}"

    return Section(
        "100,000 selections a second, on paper",
        """
This is arithmetic on the PostgreSQL column above, not a measurement. Each worker has a core of this
machine, 60% busy. A busy worker pauses 2 ms between reads of the revision, so it makes at most 500
a second, whatever its call rate. Those one-row reads are the database's load, beside a demand write
a second from each worker; callers that send `max_staleness` cut them to the five polls a second. A
worker keeps about four connections open, so at this size PostgreSQL needs a higher
`max_connections`. After a write, each worker reads again only the filters that it touched.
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
