"""YAML and JSON as trees of typed text with line numbers.

No scalar is given a type here: the field that it fills decides, so `1.10` stays `1.10`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

import yaml

from trainshape.domain.errors import quote
from trainshape.manifest.problems import Unreadable

_MAX_LEVELS = 32
# Sizes are characters, plus this much for each key and each value.
_NODE_SIZE = 5
_ALIAS_ALLOWANCE = 2**20
_ALIAS_GROWTH = 100
_MAX_ALIASED = 2**27
# Lists this near the top hold a file's entries: `shapes`, or `catalog.shapes`.
_ENTRY_LEVELS = 3

_YAML_LOADER: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_YAML_SPECIAL = frozenset({"<<", "", "~", "null", "Null", "NULL"})
# Stands for a bare `<<` key. No file can hold this text, so a quoted "<<" stays an ordinary key.
_MERGE = "\ud800"
_YAML_TAGS = frozenset(
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")
)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}\n]|[^][{}\s,:"]+')
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Value: TypeAlias = "str | dict[str, Node] | list[Node] | None"


class Node:
    """A value and its line. In a mapping, that is the line of its key."""

    __slots__ = ("line", "value")

    def __init__(self, value: Value, line: int) -> None:
        self.value = value
        self.line = line


class Listener(Protocol):
    def entry(self, path: tuple[str, ...], node: Node) -> bool:
        """An item of a list near the top. True takes it out, so a large file is never one tree."""

    def document(self, root: Node) -> None: ...

    def error(self, line: int, field: str, description: str) -> None: ...


class _Open:
    """A mapping or a list whose end has not come yet."""

    __slots__ = ("anchor", "count", "items", "key", "key_line", "line", "start")

    def __init__(
        self, items: dict[str, Node] | list[Node], line: int, anchor: str | None, start: int
    ) -> None:
        self.items = items
        self.line = line
        self.anchor = anchor
        self.start = start
        self.count = 0
        self.key: str | None = None
        self.key_line = 0


class _Builder:
    def __init__(self, listener: Listener, characters: int) -> None:
        self._listener = listener
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[Value, int]] = {}
        self._size = 0
        self._alias_room = min(_ALIAS_ALLOWANCE + _ALIAS_GROWTH * characters, _MAX_ALIASED)

    def open(self, items: dict[str, Node] | list[Node], line: int, anchor: str | None) -> None:
        if len(self._open) == _MAX_LEVELS:
            raise _too_deep(line)
        self._open.append(_Open(items, line, anchor, self._size))
        self._size += _NODE_SIZE

    def close(self) -> None:
        closed = self._open.pop()
        items = closed.items
        if isinstance(items, dict) and (merge := items.pop(_MERGE, None)):
            items = self._merged(merge) | items
        if closed.anchor:
            self._anchors[closed.anchor] = (items, self._size - closed.start)
        self._add(items, closed.line)

    def scalar(self, text: str | None, line: int, anchor: str | None = None) -> None:
        size = len(text or "") + _NODE_SIZE
        self._size += size
        if anchor:
            self._anchors[anchor] = (text, size)
        self._add(text, line)

    def alias(self, anchor: str, line: int) -> None:
        if anchor not in self._anchors:
            raise Unreadable(line, f"the alias {quote(anchor)} has no finished anchor before it")
        value, size = self._anchors[anchor]
        self._size += size
        self._alias_room -= size
        if self._alias_room < 0:
            cause = "aliases make this file far larger than any catalog of its length"
            raise Unreadable(line, cause, "LIMIT_EXCEEDED")
        self._add(value, line)

    def expects_key(self) -> bool:
        return any(isinstance(each.items, dict) and each.key is None for each in self._open[-1:])

    def _add(self, value: Value, line: int) -> None:
        if not self._open:
            self._listener.document(Node(value, line))
            return
        parent = self._open[-1]
        if isinstance(parent.items, list):
            node = Node(value, line)
            if not self._is_taken(node):
                parent.items.append(node)
            parent.count += 1
        elif parent.key is None:
            if not isinstance(value, str):
                raise Unreadable(line, "a key must be text; is this an unfilled {{ template }}?")
            parent.key, parent.key_line = value, line
        else:
            if first := parent.items.get(parent.key):
                repeat = f"is repeated; it is first on line {first.line}"
                self._listener.error(parent.key_line, self._path(), repeat)
            else:
                parent.items[parent.key] = Node(value, parent.key_line)
            parent.key = None

    def _is_taken(self, node: Node) -> bool:
        if len(self._open) > _ENTRY_LEVELS or any(each.anchor for each in self._open):
            return False
        return self._listener.entry(tuple(each.key or "" for each in self._open[:-1]), node)

    def _merged(self, merge: Node) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        for source in reversed(merge.value if isinstance(merge.value, list) else [merge]):
            if isinstance(source.value, dict):
                merged |= source.value
            else:
                self._listener.error(merge.line, self._path(), "<< takes only mappings")
        return merged

    def _path(self) -> str:
        steps = (f"[{each.count}]" if each.key is None else f".{each.key}" for each in self._open)
        return "".join(steps).removeprefix(".").replace(_MERGE, "<<")


def parse_yaml(text: str, listener: Listener) -> None:
    builder = _Builder(listener, len(text))
    try:
        events: Iterator[Any] = iter(_YAML_LOADER(text).get_event, None)
        for event in events:
            line = event.start_mark.line + 1
            if (tag := getattr(event, "tag", None)) and tag not in _YAML_TAGS:
                raise Unreadable(line, f"the tag {quote(tag)} is not supported")
            kind = type(event)
            if kind is yaml.ScalarEvent:
                value = event.value
                if value in _YAML_SPECIAL and not event.style and not tag:
                    value = _special(value, is_key=builder.expects_key())
                builder.scalar(value, line, event.anchor)
            elif kind is yaml.MappingStartEvent:
                builder.open({}, line, event.anchor)
            elif kind is yaml.SequenceStartEvent:
                builder.open([], line, event.anchor)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                builder.close()
            elif kind is yaml.AliasEvent:
                builder.alias(event.anchor, line)
    except yaml.MarkedYAMLError as error:
        cause = f"is not valid YAML: {error.problem}"
        if error.context and error.context_mark:
            cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        if re.match(rf"(?:.*\n){{{max(line - 1, 0)}}}+ *\t", text):
            cause += "; indent with spaces, not tabs"
        raise Unreadable(line, cause) from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character)
        line = text.count("\n", 0, text.find(character)) + 1
        raise Unreadable(line, f"YAML does not allow the character {character!a}") from None


def _special(text: str, *, is_key: bool) -> str | None:
    if text == "<<":
        return _MERGE if is_key else text
    return text if is_key else None


def parse_json(text: str, listener: Listener) -> None:
    # A YAML parser is no substitute: it refuses surrogate pairs and folds some characters.
    # `json` checks the syntax but has no line numbers, so the tokens are then read for those.
    try:
        json.loads(text, object_pairs_hook=lambda _: None, parse_int=len)
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise Unreadable(error.lineno, cause) from None
    except RecursionError:
        raise _too_deep(0) from None
    builder = _Builder(listener, len(text))
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token[0] == '"':
            builder.scalar(_unescape(token, line) if "\\" in token else token[1:-1], line)
        elif token == "\n":
            line += 1
        elif token in "{[":
            builder.open({} if token == "{" else [], line, None)
        elif token in "}]":
            builder.close()
        else:
            builder.scalar(None if token == "null" else token, line)


def _unescape(token: str, line: int) -> str:
    text: str = json.loads(token)
    if _SURROGATE.search(text):
        raise Unreadable(line, f"{quote(text)} holds half of a surrogate pair")
    return text


def _too_deep(line: int) -> Unreadable:
    return Unreadable(line, f"is nested more than {_MAX_LEVELS} levels deep", "LIMIT_EXCEEDED")
