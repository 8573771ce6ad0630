"""A catalog as YAML that diffs well: one field a line, in the order of the protos."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from trainshape.domain.records import message_data
from trainshape.v1.messages import Catalog, ExportCatalogResponse

# Text that YAML 1.1 and 1.2 both read as itself, without quotes.
_PLAIN = re.compile(r"[A-Za-z](?:[A-Za-z0-9_./@+=?&%#~-]++|:(?=[^ ])| (?=[A-Za-z0-9]))*")
_KEYWORDS = frozenset({"null", "true", "false", "yes", "no", "on", "off", "y", "n"})


def dump(catalog: Catalog | ExportCatalogResponse) -> str:
    """YAML that loads back to `catalog`. Entries keep their order, and labels are sorted."""
    if isinstance(catalog, ExportCatalogResponse):
        catalog = catalog.catalog
    # Entries are converted as they are written, so a large catalog is never in memory twice.
    lists: dict[str, Any] = {
        field.name: map(message_data, entries) for field, entries in catalog.ListFields()
    }

    def stream() -> Iterator[yaml.Event]:
        yield from (yaml.StreamStartEvent(), yaml.DocumentStartEvent())
        yield from _events(lists or {"shapes": []})
        yield from (yaml.DocumentEndEvent(), yaml.StreamEndEvent())

    # Events skip PyYAML's representer, which would make this several times slower.
    text = yaml.emit(stream(), Dumper=yaml.CSafeDumper, width=-1, allow_unicode=True)
    return "".join(_indent_lists(text))


def _events(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, True)
        for key, item in value.items():
            yield _scalar(key)
            yield from _events(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list | map):
        yield yaml.SequenceStartEvent(None, None, True)
        for item in value:
            yield from _events(item)
        yield yaml.SequenceEndEvent()
    else:
        yield _scalar(value)


@functools.lru_cache(maxsize=1024, typed=True)
def _scalar(value: str | float | bool) -> yaml.Event:
    if isinstance(value, str):
        plain = _PLAIN.fullmatch(value) and value.lower() not in _KEYWORDS
        return yaml.ScalarEvent(None, None, (True, True), value, style=None if plain else '"')
    text = yaml.representer.SafeRepresenter().represent_data(value).value
    return yaml.ScalarEvent(None, None, (True, True), text)


def _indent_lists(text: str) -> Iterator[str]:
    """libyaml puts a list's dashes right under its key. Exports have always indented them."""
    dashes: list[int] = []
    for line in text.removesuffix("\n").split("\n"):
        column = len(line) - len(line.lstrip(" "))
        while dashes and column <= dashes[-1]:
            dashes.pop()
        if line.startswith("- ", column):
            dashes.append(column)
        yield f"{'  ' * len(dashes)}{line}\n"
