"""What a benchmark returns, and how it is shown."""

import importlib
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


@dataclass(frozen=True)
class Target:
    """A measured figure, usually a ratio to a peer in the same run, and its bound."""

    what: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclass(frozen=True)
class Section:
    """One section of the page of figures."""

    title: str
    method: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    targets: Sequence[Target] = field(default_factory=tuple)

    def markdown(self) -> str:
        parts = [f"## {self.title}", self.method.strip()]
        if self.rows:
            parts.append(table(self.columns, self.rows))
        if self.targets:
            rows = [
                (
                    target.what,
                    f"{target.value:,.0f}" if target.value >= 100 else f"{target.value:.2f}",
                    f"≥ {target.at_least:g}" if target.at_most is None else f"≤ {target.at_most:g}",
                    "yes" if target.met else "**no**",
                )
                for target in self.targets
            ]
            parts.append(table(("target", "measured", "bound", "met"), rows))
        return "\n\n".join(parts) + "\n"


def measure(name: str) -> list[Section]:
    """Run the benchmark of this name."""
    sections = importlib.import_module(f"benchmarks.{name}").run()
    return [sections] if isinstance(sections, Section) else sections


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cpu_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The least CPU time that `work` took: other load on the machine only ever adds to it."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that `work` held at once, numpy's arrays included."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
