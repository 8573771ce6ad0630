"""The catalog's rules in a few lines, written apart from the product's code."""

from bisect import bisect_right
from typing import NamedTuple

from tests.faults.history import (
    GROUP_SIZE,
    MISS,
    OK,
    Apply,
    Create,
    Event,
    ListLatest,
    Report,
    Revoke,
    Select,
    Validate,
    Version,
)


class Shape(NamedTuple):
    count: int = 0
    validated: tuple[int, ...] = ()
    """The numbers of those not revoked, in the order of their last validation."""
    revoked: frozenset[int] = frozenset()


class Reply(NamedTuple):
    outcome: str = OK
    versions: tuple[Version, ...] = ()
    events: tuple[Event, ...] = ()


class Catalog(NamedTuple):
    """The catalog at one revision."""

    revision: int
    shapes: dict[tuple[int, int], list[tuple[int, Shape]]]
    """Each shape's forms, with the revisions that made them. All revisions share this."""

    def reply(self, request):
        """What a correct server answers at this revision, and the events that it records."""
        match request:
            case Apply(_, _, expected) if expected not in (None, self.revision):
                return Reply("REVISION_MISMATCH")
            case Apply(group):
                new = [self._next(group, index) for index in range(GROUP_SIZE)]
                actions = ("CREATED", "VALIDATED")
                return Reply(events=tuple(Event(act, each) for each in new for act in actions))
            case Create(group, index):
                return Reply(events=(Event("CREATED", self._next(group, index)),))
            case Validate(version) | Revoke(version) | Report(version) if (
                version.number > self._shape(version).count
            ):
                return Reply("VERSION_NOT_FOUND")
            case Validate(version):
                return self._validate(version)
            case Revoke(version) | Report(version, succeeded=False, update_catalog=True):
                return self._revoke(version)
            case Report(version, update_catalog=acts):
                is_draft = _state(self._shape(version), version.number) == "DRAFT"
                return self._validate(version) if acts and is_draft else Reply()
            case Select(group, index):
                fitting = [each for each in self._latest(group) if each.index >= index]
                return Reply(versions=(fitting[0],)) if fitting else Reply(MISS)
            case ListLatest(group):
                return Reply(versions=self._latest(group))

    def after(self, events):
        """The next revision. Call it on the newest only."""
        following = Catalog(self.revision + 1, self.shapes)
        for action, (group, index, number) in events:
            shape = following._shape((group, index))
            others = tuple(each for each in shape.validated if each != number)
            if action == "CREATED":
                shape = shape._replace(count=number)
            elif action == "VALIDATED":
                shape = shape._replace(validated=(*others, number))
            elif action == "REVOKED":
                shape = shape._replace(validated=others, revoked=shape.revoked | {number})
            self.shapes.setdefault((group, index), []).append((following.revision, shape))
        return following

    def listing(self):
        """Each version's state, and whether it is its shape's latest."""
        shapes = {key: self._shape(key) for key in self.shapes}
        return {
            Version(*key, number): (_state(shape, number), shape.validated[-1:] == (number,))
            for key, shape in shapes.items()
            for number in range(1, shape.count + 1)
        }

    def _validate(self, version):
        shape = self._shape(version)
        if version.number in shape.revoked:
            return Reply("VERSION_REVOKED")
        if shape.validated[-1:] == (version.number,):
            return Reply()
        return Reply(events=(Event("VALIDATED", version),))

    def _revoke(self, version):
        shape = self._shape(version)
        if version.number in shape.revoked:
            return Reply()
        events = [Event("REVOKED", version)]
        if shape.validated[-1:] == (version.number,) and len(shape.validated) > 1:
            events.append(Event("RESTORED", version._replace(number=shape.validated[-2])))
        return Reply(events=tuple(events))

    def _shape(self, version):
        forms = self.shapes.get(version[:2], ())
        count = bisect_right(forms, self.revision, key=lambda form: form[0])
        return forms[count - 1][1] if count else Shape()

    def _next(self, group, index):
        return Version(group, index, self._shape((group, index)).count + 1)

    def _latest(self, group):
        return tuple(
            Version(group, index, number)
            for index in range(GROUP_SIZE)
            for number in self._shape((group, index)).validated[-1:]
        )


def _state(shape, number):
    if number in shape.revoked:
        return "REVOKED"
    return "VALIDATED" if number in shape.validated else "DRAFT"
