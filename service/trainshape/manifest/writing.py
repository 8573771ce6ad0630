"""A catalog as YAML that diffs well: one field a line, in the order of the protos."""

import functools
import re
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from trainshape.v1 import resources_pb2 as pb

# Text that YAML 1.1 and 1.2 both read as itself, without quotes.
_PLAIN = re.compile(r"[A-Za-z](?:[A-Za-z0-9_./@+=?&%#~-]++|:(?=[^ ])| (?=[A-Za-z0-9]))*")
_KEYWORDS = frozenset({"null", "true", "false", "yes", "no", "on", "off", "y", "n"})
# YAML looks no further than 1,024 bytes for the colon after a key.
_MAX_SIMPLE_KEY = 200


def dump(catalog: pb.Catalog) -> str:
    """YAML that loads back to `catalog`. Entries keep their order, and labels are sorted."""
    parts = []
    for field, entries in catalog.ListFields():
        parts.append(f"{field.name}:\n")
        for entry in entries:
            parts.append("  - " + ("\n    ".join(_lines(entry)) or "{}") + "\n")
    return "".join(parts) or "shapes: []\n"


def _lines(message: Message) -> list[str]:
    lines = []
    for field, value in message.ListFields():
        name, write = _writer_for(field)
        written = write(value)
        if isinstance(written, str):
            lines.append(f"{name}: {written}")
        else:
            lines.append(f"{name}:" if written else f"{name}: {{}}")
            lines += [f"  {line}" for line in written]
    return lines


@functools.cache
def _writer_for(field: FieldDescriptor) -> tuple[str, Callable[[Any], str | list[str]]]:
    """The field's name, and what writes its value: as one word, or as the lines under the name."""
    if field.message_type:
        return field.name, _label_lines if field.is_repeated else _lines
    if field.is_repeated:
        return field.name, lambda items: [f"- {_text(item)}" for item in items]
    if field.enum_type:
        names = {value.number: value.name for value in field.enum_type.values}
        return field.name, lambda number: names.get(number, str(number))
    return field.name, _SCALARS.get(field.type, str)


def _label_lines(labels: dict[str, str]) -> list[str]:
    lines = []
    for key in sorted(labels):
        written = _text(key)
        if len(written) > _MAX_SIMPLE_KEY:
            lines.append(f"? {written}")
            written = ""
        lines.append(f"{written}: {_text(labels[key])}")
    return lines


def _double(number: float) -> str:
    # To YAML 1.1, 1e+16 is text and 1.0e+16 is a number.
    return repr(number) if "." in repr(number) else repr(number).replace("e", ".0e")


@functools.lru_cache(maxsize=1024)
def _text(text: str) -> str:
    if _PLAIN.fullmatch(text) and text.lower() not in _KEYWORDS:
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    if not escaped.isprintable():
        escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in escaped)
    return f'"{escaped}"'


_SCALARS: dict[int, Callable[[Any], str]] = {
    FieldDescriptor.TYPE_STRING: _text,
    FieldDescriptor.TYPE_BOOL: lambda flag: "true" if flag else "false",
    FieldDescriptor.TYPE_DOUBLE: _double,
}
