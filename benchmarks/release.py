"""Selections a second of server CPU, beside the first release's server in the same run."""

import itertools
import statistics
import tarfile
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.report import Section, Target
from benchmarks.rig import DATABASES, Rig, calls_a_cpu_second, in_turns, load, median_ratio
from benchmarks.selection import LOADS
from tests.support.servers import command_in

_ARCHIVE = Path(__file__).parent.parent / "tests/releases/0001.tar.gz"
_ROUNDS = 15


def run() -> Section:
    rows, targets = [], []
    for kind in DATABASES:
        for label, (released, ours) in zip(LOADS, _measure(kind), strict=True):
            rates = (f"{statistics.median(each):,.0f}" for each in (released, ours))
            rows.append((f"{label}, {kind}", *rates))
            targets.append(Target(f"{label}, {kind}", median_ratio(ours, released), at_least=1))
    return Section(
        "Selection beside the first release",
        f"""
The loads of [Selection](#selection), on today's server and on that of the first release, taken in
turns for {_ROUNDS} rounds. Each cell is calls a second of the server's CPU time. A target is the
median of the rounds' ratios, today's over the release's.
""",
        ("load", "first release", "today"),
        rows,
        targets,
    )


def _measure(kind: str) -> list[list[list[float]]]:
    with Rig() as rig:
        with tarfile.open(_ARCHIVE) as archive:
            archive.extractall(rig.folder, filter="tar")
        released, ours = _loads(rig, kind, command_in(rig.folder / "service")), _loads(rig, kind)
        return [in_turns(*pair, rounds=_ROUNDS) for pair in zip(released, ours, strict=True)]


def _loads(rig: Rig, kind: str, command: list[str] | None = None) -> list:
    small, large = (
        rig.server(rig.database(kind), shapes=shapes, command=command) for shapes in (1000, 30_000)
    )
    different, cold_requests = workloads.all_different(1000), workloads.all_different(30_000)
    load(small, different, 5)
    writer, numbers = large.client(), itertools.count()

    def cold() -> float:
        writer.apply_catalog(catalog={"models": [{"base_model": f"new-{next(numbers)}"}]})
        return calls_a_cpu_second(large, cold_requests)

    return [
        partial(calls_a_cpu_second, small, workloads.repeated(1000)),
        partial(calls_a_cpu_second, small, different),
        cold,
        partial(calls_a_cpu_second, small, workloads.repeated(1000, "B200"), hits=False),
    ]
