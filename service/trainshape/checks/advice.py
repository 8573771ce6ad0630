"""The nearest values that work. Each is found by running the rules on the changed snapshot."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from trainshape.checks.rules import RULES
from trainshape.checks.runs import CP, EP, PP, TP, Change, Problem, Run
from trainshape.domain.findings import Severity
from trainshape.domain.records import Record

_R = TypeVar("_R", bound=Record)
_SHORT_NAMES = {TP: "tp", PP: "pp", CP: "cp", EP: "ep"}
# How advice starts, and the other errors that following it may cause. The first that has a value
# is given. A new degree gives a new dp, which the global batch often doesn't suit.
_KINDS_OF_ADVICE: dict[str, Callable[[str], bool]] = {
    "use": lambda code: False,
    "change the global batch, and use": lambda code: code == "BATCH_DP",
    "among other changes, use": lambda code: True,
}


def advice(run: Run, code: str, problems: Mapping[str, Problem]) -> str:
    """How to be rid of the problem `code`, one of the run's `problems`. Empty if nothing does."""
    trials = _Trials(run, code, problems)
    for start, is_allowed in _KINDS_OF_ADVICE.items():
        ways = [way for change in problems[code].changes if (way := trials.way(change, is_allowed))]
        if ways:
            return f"{start} {', or '.join(ways)}"
    return ""


class _Trials:
    def __init__(self, run: Run, code: str, problems: Mapping[str, Problem]) -> None:
        self._run = run
        self._code = code
        self._before = problems
        # The rule itself refuses most values, so it goes first.
        self._rules = sorted(RULES, key=lambda rule: rule.code != code)

    def way(self, change: Change, is_allowed: Callable[[str], bool]) -> str:
        """Such as `tp = 4 or 14`."""
        nearest = []
        for side in self._sides(change):
            value = next((v for v in side if self._works(change.path, v, is_allowed)), None)
            if value is not None:
                nearest.append(str(list(value) if isinstance(value, tuple) else value))
        name = _SHORT_NAMES.get(change.path) or change.path.rpartition(".")[2]
        return f"{name} = {' or '.join(nearest)}" if nearest else ""

    def _sides(self, change: Change) -> Iterator[list[Any]]:
        """The values below the present one and those above it, each nearest first."""
        now = attrgetter(change.path)(self._run.snapshot)
        values: list[Any] = list(change.values())
        if isinstance(now, int):
            yield sorted((value for value in values if value < now), reverse=True)
            yield sorted(value for value in values if value > now)
        else:
            yield values

    def _works(self, path: str, value: object, is_allowed: Callable[[str], bool]) -> bool:
        """Whether the problem goes, no rule objects to the value, and no other error is new."""
        run = self._run
        changed = Run(_replaced(run.snapshot, path, value), run.model, run.accelerator)
        for rule in self._rules:
            if not (problem := rule.function(changed)):
                continue
            if rule.code == self._code or problem.path == path:
                return False
            old = self._before.get(rule.code)
            is_new = not old or (old.severity, old.text) != (problem.severity, problem.text)
            if problem.severity is Severity.ERROR and is_new and not is_allowed(rule.code):
                return False
        return True


def _replaced(record: _R, path: str, value: object) -> _R:
    name, _, rest = path.partition(".")
    inner = _replaced(getattr(record, name), rest, value) if rest else value
    return record._replace(**{name: inner})
