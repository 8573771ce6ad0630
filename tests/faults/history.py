"""What callers asked and were told, and what the catalog held afterwards. Plain data.

Shapes come in groups: each group trains one model, and its shapes differ only in context length,
which grows with their index.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

GROUP_SIZE = 4

OK = "OK"
MISS = "NO_TRAINING_CONFIGURATION"
REFUSALS = {MISS, "REVISION_MISMATCH", "VERSION_NOT_FOUND", "VERSION_REVOKED"}
"""Answers about the catalog. A write that gets one has changed nothing."""
FAILURES = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
"""What a fault may cause. A write that gets one may or may not have happened."""


class Version(NamedTuple):
    group: int
    index: int
    number: int


class Event(NamedTuple):
    action: str
    version: Version


class Apply(NamedTuple):
    """A new validated version of every shape in the group. No two writes share a `tag`."""

    group: int
    tag: str
    expected_revision: int | None = None


class Create(NamedTuple):
    group: int
    index: int
    tag: str


class Validate(NamedTuple):
    version: Version


class Revoke(NamedTuple):
    version: Version


class Report(NamedTuple):
    """A run that succeeded at its version's full context, or ran out of memory at one token."""

    version: Version
    run_id: str
    succeeded: bool
    update_catalog: bool

    @property
    def run(self):
        return Run(*self[:3])


class Run(NamedTuple):
    version: Version
    run_id: str
    succeeded: bool


class Select(NamedTuple):
    """A job that needs at least the context length of the shape at `index`."""

    group: int
    index: int


class ListLatest(NamedTuple):
    group: int


class Call(NamedTuple):
    request: Apply | Create | Validate | Revoke | Report | Select | ListLatest
    start: float
    end: float
    outcome: str = OK
    revision: int | None = None
    versions: tuple[Version, ...] = ()
    """What a read returned."""

    @property
    def is_write(self):
        return not isinstance(self.request, Select | ListLatest)


class Revision(NamedTuple):
    revision: int
    events: tuple[Event, ...]


class Stored(NamedTuple):
    tag: str
    state: str
    latest: bool


@dataclass
class History:
    calls: list[Call] = field(default_factory=list)
    watches: list[list[Revision]] = field(default_factory=list)
    """Each watcher's messages, from revision 0 to the end of the run."""
    log: list[Revision] = field(default_factory=list)
    """ListEvents, after the run."""
    stored: dict[Version, Stored] = field(default_factory=dict)
    """ListVersions, after the run."""
    revision: int = 0
    """The revision of that listing."""
    runs: list[Run] = field(default_factory=list)
    """ListRuns, after the run."""
    logged: Counter[str] = field(default_factory=Counter)
    """The events in the servers' logs."""
