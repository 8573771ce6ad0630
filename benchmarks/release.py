"""Selections a second of server CPU, beside the first release's server in the same run."""

import tarfile
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.report import Section, Target
from benchmarks.rig import DATABASES, Rig, calls_a_cpu_second, in_turns, load, median_ratio
from benchmarks.selection import LOADS
from tests.support.servers import command_in

_ARCHIVE = Path(__file__).parent.parent / "tests/releases/0001.tar.gz"
_ROUNDS = 9


def run() -> Section:
    targets = []
    for kind in DATABASES:
        for label, (released, ours) in zip(LOADS, _measure(kind), strict=True):
            targets.append(Target(f"{label}, {kind}", median_ratio(ours, released), at_least=1))
    return Section(
        "Selection beside the first release",
        f"""
The loads of [Selection](#selection), on today's server and on that of the first release, taken in
turns for {_ROUNDS} rounds. A target is the median of the rounds' ratios, today's rate over the
release's.
""",
        targets=targets,
    )


def _measure(kind: str) -> list[list[list[float]]]:
    with Rig() as rig:
        with tarfile.open(_ARCHIVE) as archive:
            archive.extractall(rig.folder, filter="tar")
        released, ours = _loads(rig, kind, command_in(rig.folder / "service")), _loads(rig, kind)
        return [in_turns(*pair, rounds=_ROUNDS) for pair in zip(released, ours, strict=True)]


def _loads(rig: Rig, kind: str, command: list[str] | None = None) -> list:
    small = rig.server(rig.database(kind), shapes=1000, command=command)
    large = rig.filled(kind, 30_000, command=command)
    different = workloads.all_different(1000)
    load(small, different, 5)
    return [
        partial(calls_a_cpu_second, small, workloads.repeated(1000)),
        partial(calls_a_cpu_second, small, different),
        partial(rig.cold_rate, large, workloads.all_different(30_000), command=command),
        partial(calls_a_cpu_second, small, workloads.repeated(1000, "B200"), hits=False),
    ]
