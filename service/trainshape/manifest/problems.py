"""What is wrong in a catalog file, and where."""

import difflib
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument, Reason, plain

_COMPARED_CHARACTERS = 64
_SHOWN_CHARACTERS = 300


class Problem(NamedTuple):
    """An error or a warning. `line` is 0 and `field` is empty where they don't apply."""

    file: str
    line: int
    field: str
    description: str
    reason: str = Reason.INVALID_FILE

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        """`file:line: field: description`, on one line that a terminal can't act on."""
        parts = (self.place, self.field[:_SHOWN_CHARACTERS], self.description)
        return plain(": ".join(filter(None, parts)))


class InvalidFiles(InvalidArgument):
    """Every error in a set of catalog files. The message has a line for each."""

    def __init__(self, problems: Iterable[Problem], warnings: Sequence[Problem] = ()) -> None:
        self.problems = sorted(problems, key=lambda problem: (problem.file, problem.line))
        self.warnings = warnings
        count = len(self.problems)
        lines = [f"{count:,} {'error' if count == 1 else 'errors'} in the catalog:", *self.problems]
        super().__init__(
            self.problems[0].reason, "\n".join(map(str, lines)), {"violation_count": str(count)}
        )


@functools.lru_cache(maxsize=256)  # one typo may stand in every entry of a file
def closest(typed: str, known: tuple[str, ...]) -> str | None:
    """The name that `typed` is likely a misspelling of."""
    matches = difflib.get_close_matches(typed[:_COMPARED_CHARACTERS].lower(), known, n=1)
    return matches[0] if matches else None


def advice(typed: str, known: tuple[str, ...]) -> str:
    likely = closest(typed, known)
    return f"did you mean {likely}?" if likely else f"expected one of {', '.join(known)}"
