"""YAML, in and out, so that kubectl reads what was meant.

PyYAML and kubectl disagree on which bare words are text: `1e3`, `y`, `12:30`, `0o644`. So a bare
word from the user is given no type and is written back bare, and all other text is quoted unless
both read it as text.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import yaml

from trainshape.domain.errors import InvalidArgument, Reason, limit_exceeded, quote

Object: TypeAlias = dict[str, Any]

_MAX_LEVELS = 32
_MAX_VALUES = 50_000
# A size is the characters, plus `_VALUE_SIZE` for each key and each value.
_VALUE_SIZE = 4
_MAX_SIZE = 2**20 + _VALUE_SIZE * _MAX_VALUES
_ALIAS_GROWTH = 10

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TEXT_TAG = "tag:yaml.org,2002:str"
_PLAINLY_TEXT = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)\Z)(--|[a-z/])[!-~]*", re.I)


class Bare(str):
    """A scalar that had no quotes. It may be a number or a boolean."""


def invalid_template(problem: str) -> InvalidArgument:
    return InvalidArgument(Reason.INVALID_LAUNCH, f"pod_template: {problem}")


def load(text: str) -> list[Any]:
    """The documents that are not empty, as dicts, lists, text, `Bare` and None."""
    try:
        return [each for each in _Composer(text).documents() if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        has_tab = re.match(rf"(?:.*\n){{{line - 1}}}+ *\t", text)
        advice = "; indent with spaces, not tabs" if has_tab else ""
        raise invalid_template(f"line {line} is not valid YAML: {error.problem}{advice}") from None
    except yaml.reader.ReaderError as error:
        character = chr(error.character)
        raise invalid_template(f"YAML does not allow the character {character!a}") from None


class _Composer:
    """Counts as it goes: `yaml.compose` would nest, and its users expand aliases, without limit."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = iter(yaml.CBaseLoader(text).get_event, None)
        self._anchors: dict[str, Any] = {}
        self._values = 0
        self._size_left = min(_ALIAS_GROWTH * len(text) + _VALUE_SIZE, _MAX_SIZE)

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._value(event, 0)

    def _value(self, event: Any, level: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _at(event, f"the alias {quote(str(event.anchor))} has no anchor before it")
            return self._copy(self._anchors[event.anchor], level)
        if event.tag not in (None, _TEXT_TAG):
            raise _at(event, f"the tag {quote(event.tag)} is not supported")
        self._count(getattr(event, "value", ""), level)
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(level + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, level + 1) for item in self._children()]
        elif event.style or event.tag:
            value = event.value
        else:
            value = None if event.value in _NULLS else Bare(event.value)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, level: int) -> Object:
        items: Object = {}
        merged: Object = {}
        for event in self._children():
            key, value = self._value(event, level), self._value(next(self._events), level)
            if not isinstance(key, str):
                raise _at(event, "a key must be text; is this an unfilled {{ template }}?")
            if key in items:
                raise _at(event, f"{quote(key)} is repeated")
            if isinstance(key, Bare) and key == "<<":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise _at(event, "<< takes only mappings")
                    merged |= {name: each for name, each in source.items() if name not in merged}
            else:
                items[str(key)] = value
        return merged | items

    def _copy(self, value: Any, level: int) -> Any:
        """An alias gets a copy, so that an edit to one container doesn't reach another."""
        self._count(value if isinstance(value, str) else "", level)
        if isinstance(value, dict):
            return {self._copy(k, level): self._copy(v, level + 1) for k, v in value.items()}
        if isinstance(value, list):
            return [self._copy(item, level + 1) for item in value]
        return value

    def _count(self, text: str, level: int) -> None:
        self._values += 1
        self._size_left -= _VALUE_SIZE + len(text)
        if level > _MAX_LEVELS:
            raise limit_exceeded(f"pod_template is nested more than {_MAX_LEVELS} levels deep")
        if self._values > _MAX_VALUES:
            raise limit_exceeded(f"pod_template has more than {_MAX_VALUES:,} keys and values")
        if self._size_left < 0:
            raise limit_exceeded("pod_template is too large once its aliases are written out")


def _at(event: Any, problem: str) -> InvalidArgument:
    return invalid_template(f"line {event.start_mark.line + 1}: {problem}")


def dump(documents: Iterable[Object]) -> str:
    events: list[yaml.Event] = [yaml.StreamStartEvent()]
    for document in documents:
        events += [yaml.DocumentStartEvent(), *_events_of(document), yaml.DocumentEndEvent()]
    events.append(yaml.StreamEndEvent())
    # No line is folded, so none of a user's can be taken for the `---` between documents.
    text: str = yaml.emit(events, Dumper=yaml.CSafeDumper, width=-1, allow_unicode=True)
    return text


def _events_of(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, dict):
        yield yaml.MappingStartEvent(None, None, implicit=True)
        for key, item in value.items():
            yield _scalar(key)
            yield from _events_of(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, implicit=True)
        for item in value:
            yield from _events_of(item)
        yield yaml.SequenceEndEvent()
    else:
        yield _scalar(value)


def _scalar(value: str | int | None) -> yaml.ScalarEvent:
    if not isinstance(value, str):
        value = Bare("null" if value is None else str(value).lower())
    is_bare = (isinstance(value, Bare) and value.isprintable()) or _PLAINLY_TEXT.fullmatch(value)
    return yaml.ScalarEvent(None, None, (True, True), str(value), style=None if is_bare else '"')
