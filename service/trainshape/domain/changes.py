"""What writes do: the changes that a plan shows, and the events that the audit log keeps."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument


class Action(StrEnum):
    CREATED = "CREATED"
    UPDATED = "UPDATED"
    VALIDATED = "VALIDATED"
    REVOKED = "REVOKED"
    RESTORED = "RESTORED"


class Head(NamedTuple):
    """A revision, and when it was made.

    The time tells two revisions of one number apart, after a restore from a backup.
    """

    revision: int
    time: int


def check_revision(revision: int, newest: int, field: str) -> None:
    if not 0 <= revision <= newest:
        raise InvalidArgument(
            "UNKNOWN_REVISION", f"{field} {revision} does not exist; the catalog is at {newest}"
        )


class FieldChange(NamedTuple):
    field: str
    before: str
    after: str


class Change(NamedTuple):
    action: Action
    name: str
    fields: tuple[FieldChange, ...] = ()
    replaces: str = ""


class Event(NamedTuple):
    revision: int
    position: int
    """Within its revision, from 0."""
    time: int
    actor: str
    action: Action
    name: str


def differences(before: NamedTuple, after: NamedTuple, path: str = "") -> tuple[FieldChange, ...]:
    """The fields in which two records of one type differ, as text."""
    old, new = dict(_flatten(before, path)), dict(_flatten(after, path))
    return tuple(
        FieldChange(field, old.get(field, ""), new.get(field, ""))
        for field in old | new
        if old.get(field) != new.get(field)
    )


def _flatten(record: NamedTuple, path: str) -> Iterator[tuple[str, str]]:
    for field, value in record._asdict().items():
        if field == "labels":
            yield from ((f"{path}labels.{key}", text) for key, text in value)
        elif hasattr(value, "_fields"):
            yield from _flatten(value, f"{path}{field}.")
        elif isinstance(value, tuple):
            yield path + field, ", ".join(value)
        elif isinstance(value, bool):
            yield path + field, str(value).lower()
        else:
            yield path + field, str(value or "")
