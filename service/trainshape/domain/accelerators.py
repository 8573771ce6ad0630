"""Accelerators, and the many ways in which clusters spell them."""

import difflib
import functools
import re
from collections.abc import Iterable

from trainshape.domain.errors import InvalidArgument, Reason, quote
from trainshape.domain.records import Message, Record, TextMap
from trainshape.v1.enums import Precision as Precision

_LIKELY_TYPES = 5
_COMPARED_CHARACTERS = 64
# Slurm asks for `gpu:h200:8`, and SkyPilot and Modal for `H200:8`.
_RESOURCE_PREFIX = re.compile(r"^(gres[:/])?gpu:")
_COUNT_SUFFIX = re.compile(r":[1-9][0-9]*\Z")
# No B or H chip has four digits, as the A1000 has.
_EXTRA_ZERO = re.compile(r"(?<=[bh][0-9]00)0(?![0-9])")
_O_FOR_ZERO = re.compile(r"(?<=[0-9])o+")
_SIZE_OR_COUNT = re.compile(r"(?<![a-z0-9])[0-9]+_?g(i?b)?(?![a-z])|^[0-9]+_?x")
_NUMBER = re.compile(r"[0-9]+")


class Accelerator(Record, frozen=True):
    accelerator_type: str = ""
    vendor: str = ""
    memory_gb: int = 0
    aliases: tuple[str, ...] = ()
    precisions: tuple[Precision, ...] = ()
    usable_memory_mib: int = 0
    slurm_gres: str = ""
    slurm_constraint: str = ""
    node_selector: TextMap = TextMap()

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.accelerator_type, *self.aliases)

    @property
    def has_site_names(self) -> bool:
        return bool(self.slurm_gres or self.slurm_constraint or self.node_selector)


def spelling_key(spelling: str) -> str:
    """What two spellings share if they differ only in case and separators."""
    return spelling.casefold().replace(" ", "_").replace("-", "_")


class AcceleratorDirectory:
    """Looks spellings up. A near miss is suggested in the error, and never accepted.

    `packaged` adds the types, spellings and facts that `accelerators` leave out. A spelling that
    one of `accelerators` has always means that one. Unless `listed_only`, any spelling may also
    have a scheduler's prefix and count.
    """

    def __init__(
        self,
        accelerators: Iterable[Accelerator | Message],
        ambiguous: Iterable[str] = (),
        packaged: "AcceleratorDirectory | None" = None,
        *,
        listed_only: bool = False,
    ) -> None:
        self.stated = {each.accelerator_type: each for each in map(Accelerator.of, accelerators)}
        self.by_type = dict(self.stated)
        self.ambiguous = self._stated_ambiguous = frozenset(map(spelling_key, ambiguous))
        self._packaged = packaged
        self._listed_only = listed_only
        if packaged:
            self._fill_from(packaged)
        self._types: dict[str, set[str]] = {}
        for name, accelerator in self.by_type.items():
            for spelling in accelerator.spellings:
                self._types.setdefault(spelling_key(spelling), set()).add(name)

    def updated(self, accelerators: Iterable[Accelerator | Message]) -> "AcceleratorDirectory":
        """The directory once these are added, or have replaced those of their names."""
        stated = [*self.stated.values(), *accelerators]
        return AcceleratorDirectory(stated, self._stated_ambiguous, self._packaged)

    def completed(self, entry: Accelerator) -> Accelerator:
        """An entry that only sets or clears a site's names keeps the known type's description."""
        known = self.by_type.get(entry.accelerator_type)
        is_bare = not (entry.vendor or entry.memory_gb or entry.aliases)
        if not (known and is_bare and (entry.has_site_names or known.has_site_names)):
            return entry
        aliases = self.stated.get(entry.accelerator_type, entry).aliases
        return entry._replace(vendor=known.vendor, memory_gb=known.memory_gb, aliases=aliases)

    def _fill_from(self, packaged: "AcceleratorDirectory") -> None:
        taken = {spelling_key(name) for each in self.stated.values() for name in each.spellings}
        names = {spelling_key(name): name for name in self.stated}
        self.ambiguous |= packaged.ambiguous - taken
        for name, extra in packaged.by_type.items():
            free = tuple(each for each in extra.aliases if spelling_key(each) not in taken)
            if own := self.stated.get(names.get(spelling_key(name), "")):
                usable = extra.usable_memory_mib if own.memory_gb in (0, extra.memory_gb) else 0
                self.by_type[own.accelerator_type] = own._replace(
                    aliases=tuple(sorted({*own.aliases, *free})),
                    precisions=own.precisions or extra.precisions,
                    usable_memory_mib=own.usable_memory_mib or usable,
                )
            elif spelling_key(name) not in taken:
                self.by_type[name] = extra._replace(aliases=free)

    def types_spelled(self, spelling: str) -> set[str]:
        """Every type that has this spelling."""
        return self._types.get(self._key(spelling), set())

    def canonical(self, spelling: str) -> str:
        """The one type that `spelling` means, or AMBIGUOUS_ACCELERATOR or UNKNOWN_ACCELERATOR."""
        key = self._key(spelling)
        types = self._types.get(key, set())
        if key in self.ambiguous or len(types) > 1:
            likely = sorted(types) if len(types) > 1 else self._likely(key)
            raise _refusal(Reason.AMBIGUOUS_ACCELERATOR, "ambiguous", spelling, likely)
        if not types:
            raise _refusal(Reason.UNKNOWN_ACCELERATOR, "unknown", spelling, self._likely(key))
        (name,) = types
        return name

    def _key(self, spelling: str) -> str:
        """The key of the listed spelling that takes in most of `spelling`, or else the bare one."""
        key = spelling_key(spelling)
        if self._listed_only or ":" not in key:
            return key
        uncounted = _COUNT_SUFFIX.sub("", key)
        bare = _RESOURCE_PREFIX.sub("", uncounted)
        forms = (key, uncounted, _RESOURCE_PREFIX.sub("", key))
        return next((each for each in forms if each in self._types or each in self.ambiguous), bare)

    def _likely(self, key: str) -> list[str]:
        """Never a chip with another number: an H20 is no misspelt H200."""
        key = _O_FOR_ZERO.sub(lambda letters: "0" * len(letters[0]), key[:_COMPARED_CHARACTERS])
        key = _EXTRA_ZERO.sub("", key)
        # A chip's name starts with a letter and has a digit (a100, mi300x); a size (80gb) doesn't.
        chips = {word for word in key.split("_") if word[:1].isalpha() and not word.isalpha()}
        same_chip = [name for name in self.by_type if chips & set(spelling_key(name).split("_"))]
        if same_chip:
            return sorted(same_chip)
        similar = self._keys_by_number.get(_chip_number(key), [])
        close = difflib.get_close_matches(key, similar, n=_LIKELY_TYPES)
        return list(dict.fromkeys(name for each in close for name in sorted(self._types[each])))

    @functools.cached_property
    def _keys_by_number(self) -> dict[str, list[str]]:
        keys: dict[str, list[str]] = {}
        for key in self._types:
            keys.setdefault(_chip_number(key), []).append(key)
        return keys


def _chip_number(key: str) -> str:
    """The 100 of `8xa100_sxm4_80gb`; empty if there is none."""
    number = _NUMBER.search(_SIZE_OR_COUNT.sub("", key))
    return number[0] if number else ""


def _refusal(reason: str, what: str, spelling: str, likely: list[str]) -> InvalidArgument:
    listed = ", ".join(likely[:_LIKELY_TYPES])
    advice = f"likely types: {listed}" if listed else "ListAccelerators gives the known types"
    return InvalidArgument(
        reason, f"accelerator {quote(spelling)} is {what}; {advice}", {"likely_types": listed}
    )
