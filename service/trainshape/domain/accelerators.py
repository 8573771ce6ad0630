"""Accelerators, and the many ways in which clusters spell them."""

import difflib
from collections.abc import Iterable

from trainshape.domain.errors import InvalidArgument, Reason, quote
from trainshape.domain.records import Message, Record

_LIKELY_TYPES = 5
_COMPARED_CHARACTERS = 64


class Accelerator(Record, frozen=True):
    accelerator_type: str = ""
    vendor: str = ""
    memory_gb: int = 0
    aliases: tuple[str, ...] = ()


def spelling_key(spelling: str) -> str:
    """What two spellings share if they differ only in case and separators."""
    return spelling.casefold().replace(" ", "_").replace("-", "_")


class AcceleratorDirectory:
    """Looks spellings up. A near miss is suggested in the error, and never accepted."""

    def __init__(
        self, accelerators: Iterable[Accelerator | Message], ambiguous: Iterable[str] = ()
    ) -> None:
        self.by_type = {each.accelerator_type: each for each in map(Accelerator.of, accelerators)}
        self.ambiguous = frozenset(map(spelling_key, ambiguous))
        self._types: dict[str, set[str]] = {}
        for name, accelerator in self.by_type.items():
            for spelling in (name, *accelerator.aliases):
                self._types.setdefault(spelling_key(spelling), set()).add(name)

    def types_spelled(self, spelling: str) -> set[str]:
        """Every type that lists this spelling."""
        return self._types.get(spelling_key(spelling), set())

    def canonical(self, spelling: str) -> str:
        """The one type that `spelling` means, or AMBIGUOUS_ACCELERATOR or UNKNOWN_ACCELERATOR."""
        key = spelling_key(spelling)
        types = self._types.get(key, set())
        if key in self.ambiguous or len(types) > 1:
            likely = sorted(types) if len(types) > 1 else self._likely(key)
            raise _refusal(Reason.AMBIGUOUS_ACCELERATOR, "ambiguous", spelling, likely)
        if not types:
            raise _refusal(Reason.UNKNOWN_ACCELERATOR, "unknown", spelling, self._likely(key))
        (name,) = types
        return name

    def _likely(self, key: str) -> list[str]:
        key = key[:_COMPARED_CHARACTERS]
        # A chip's name starts with a letter and has a digit (a100, mi300x); a size (80gb) doesn't.
        chips = {word for word in key.split("_") if word[:1].isalpha() and not word.isalpha()}
        same_chip = [name for name in self.by_type if chips & set(spelling_key(name).split("_"))]
        if same_chip:
            return sorted(same_chip)
        close = difflib.get_close_matches(key, self._types, n=_LIKELY_TYPES)
        return list(dict.fromkeys(name for each in close for name in sorted(self._types[each])))


def _refusal(reason: str, what: str, spelling: str, likely: list[str]) -> InvalidArgument:
    listed = ", ".join(likely[:_LIKELY_TYPES])
    advice = f"likely types: {listed}" if listed else "ListAccelerators gives the known types"
    return InvalidArgument(
        reason, f"accelerator {quote(spelling)} is {what}; {advice}", {"likely_types": listed}
    )
