"""The nearest values that work. Each is found by running the rules on the changed snapshot."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from trainshape.checks.rules import RULES
from trainshape.checks.runs import CP, EP, PP, TP, Change, Problem, Run
from trainshape.domain.findings import Severity
from trainshape.domain.records import Record

_R = TypeVar("_R", bound=Record)
_SHORT_NAMES = {TP: "tp", PP: "pp", CP: "cp", EP: "ep"}
_BATCH = "BATCH_DP"


def advice(run: Run, code: str, problems: Mapping[str, Problem]) -> str:
    """How to be rid of the problem `code`, one of the run's `problems`. Empty if nothing does."""
    if ways := _ways(run, code, problems, ignored=""):
        return f"use {ways}"
    # Any other degree gives another dp, which the global batch may not suit.
    if code != _BATCH and (ways := _ways(run, code, problems, ignored=_BATCH)):
        return f"change the global batch, and use {ways}"
    return ""


def _ways(run: Run, code: str, problems: Mapping[str, Problem], ignored: str) -> str:
    ways = []
    for change in problems[code].changes:
        nearest = []
        for side in _sides(run, change):
            working = (v for v in side if _works(run, change.path, v, code, problems, ignored))
            if (value := next(working, None)) is not None:
                nearest.append(str(list(value) if isinstance(value, tuple) else value))
        if nearest:
            name = _SHORT_NAMES.get(change.path) or change.path.rpartition(".")[2]
            ways.append(f"{name} = {' or '.join(nearest)}")
    return ", or ".join(ways)


def _sides(run: Run, change: Change) -> Iterator[list[Any]]:
    """The values below the present one and those above it, each nearest first."""
    now = attrgetter(change.path)(run.snapshot)
    values: list[Any] = list(change.values())
    if isinstance(now, int):
        yield sorted((value for value in values if value < now), reverse=True)
        yield sorted(value for value in values if value > now)
    else:
        yield values


def _works(
    run: Run, path: str, value: object, code: str, before: Mapping[str, Problem], ignored: str
) -> bool:
    """Whether the problem goes, and all that stays was there before and is about other fields."""
    changed = Run(_replaced(run.snapshot, path, value), run.model, run.accelerator)
    for rule in RULES:
        if rule.code == ignored or not (problem := rule.function(changed)):
            continue
        old = before.get(rule.code)
        if rule.code == code or problem.path == path:
            return False
        if problem.severity is Severity.ERROR and (not old or old.text != problem.text):
            return False
    return True


def _replaced(record: _R, path: str, value: object) -> _R:
    name, _, rest = path.partition(".")
    inner = _replaced(getattr(record, name), rest, value) if rest else value
    return record._replace(**{name: inner})
