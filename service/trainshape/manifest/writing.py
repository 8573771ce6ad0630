"""A catalog as YAML that diffs well: one field a line, in the order of the protos."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from trainshape.v1 import resources_pb2 as pb

# Text that YAML 1.1 and 1.2 both read as itself, without quotes.
_PLAIN = re.compile(r"[A-Za-z](?:[A-Za-z0-9_./@+=?&%#~-]|:(?=[^ ])| (?=[A-Za-z0-9]))*")
_KEYWORDS = frozenset({"null", "true", "false", "yes", "no", "on", "off", "y", "n"})
# YAML looks no further than 1,024 bytes for the colon after a key.
_LONGEST_SIMPLE_KEY = 200


def dump(catalog: pb.Catalog) -> str:
    """YAML that loads back to `catalog`. Entries keep their order, and labels are sorted."""
    parts = []
    for field, entries in catalog.ListFields():
        parts.append(f"{field.name}:\n")
        for entry in entries:
            parts.append("  - " + ("\n    ".join(_lines(entry)) or "{}") + "\n")
    return "".join(parts) or "shapes: []\n"


def _lines(message: Message) -> Iterator[str]:
    for field, value in message.ListFields():
        if field.message_type is None and not field.is_repeated:
            yield f"{field.name}: {_scalar(field, value)}"
            continue
        if field.message_type is None:
            inner = [f"- {_text(item)}" for item in value]
        else:
            inner = list(_label_lines(value) if field.is_repeated else _lines(value))
        yield f"{field.name}:" if inner else f"{field.name}: {{}}"
        for line in inner:
            yield f"  {line}"


def _label_lines(labels: dict[str, str]) -> Iterator[str]:
    for key in sorted(labels):
        written = _text(key)
        if len(written) > _LONGEST_SIMPLE_KEY:
            yield f"? {written}"
            written = ""
        yield f"{written}: {_text(labels[key])}"


def _scalar(field: FieldDescriptor, value: Any) -> str:
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    # To YAML 1.1, 1e+16 is text and 1.0e+16 is a number.
    return repr(value) if "." in repr(value) else repr(value).replace("e", ".0e")


@functools.lru_cache(maxsize=1024)
def _text(text: str) -> str:
    if _PLAIN.fullmatch(text) and text.lower() not in _KEYWORDS:
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    if not escaped.isprintable():
        escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in escaped)
    return f'"{escaped}"'
