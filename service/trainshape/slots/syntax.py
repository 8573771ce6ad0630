"""What hostfiles and filters share: hostnames, numbers, ranges and limits."""

import itertools
import math
import re

from trainshape.domain.errors import InvalidArgument, limit_exceeded, quote

MAX_HOSTS = 65_536
MAX_SLOTS_PER_HOST = 1_024
MAX_SLOTS = 1_048_576

_MAX_NAME = 253
_HOSTNAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{_MAX_NAME - 1}}}")
_BRACKET = re.compile(r"\[([^\[\]]*+)\]")
_SPAN = re.compile(r"([0-9]++)(?:-([0-9]++))?")


def number(digits: str) -> int:
    """The value of ASCII digits. One too long for any name or count is cut short, as `int` would
    refuse it, and stays too long."""
    return int(digits.lstrip("0")[: _MAX_NAME + 1] or "0")


def span(text: str, reason: str) -> tuple[int, int]:
    """The first and last number of `7` or `2-5`."""
    match = _SPAN.fullmatch(text)
    if not match:
        raise InvalidArgument(reason, f"{quote(text)} is not a number or a range such as 2-5")
    first, last = number(match[1]), number(match[2] or match[1])
    if first > last:
        raise InvalidArgument(reason, f"the range {quote(text)} descends")
    return first, last


def check_hostname(name: str, reason: str) -> None:
    if not _HOSTNAME.fullmatch(name):
        raise _not_a_hostname(name, reason)


def too_many_hosts() -> InvalidArgument:
    return limit_exceeded(f"more than the limit of {MAX_HOSTS:,} hosts")


def expand(pattern: str, room: int, reason: str) -> list[str]:
    """The hostnames that `gpu7` or `rack[1-2]gpu[01-04,07]` stands for, if `room` holds them."""
    if room < 1:
        raise too_many_hosts()
    if _HOSTNAME.fullmatch(pattern):
        return [pattern]

    # These two counts bound the work that follows, however long the pattern is.
    if pattern.count("[") > _MAX_NAME or not _HOSTNAME.fullmatch(_BRACKET.sub("0", pattern)):
        raise _not_a_hostname(pattern, reason)
    if pattern.count(",") >= room:
        raise too_many_hosts()

    parts = _BRACKET.split(pattern)
    brackets = [_bracket(text, reason) for text in parts[1::2]]
    if math.prod(sum(last - first + 1 for first, last, _ in each) for each in brackets) > room:
        raise too_many_hosts()
    widest = (max(max(width, len(str(last))) for _, last, width in each) for each in brackets)
    if sum(map(len, parts[::2])) + sum(widest) > _MAX_NAME:
        raise _not_a_hostname(pattern, reason)

    choices = [
        [str(n).zfill(width) for first, last, width in each for n in range(first, last + 1)]
        for each in brackets
    ]
    return list(itertools.starmap("{}".join(parts[::2]).format, itertools.product(*choices)))


def max_hosts_in(pattern: str) -> int:
    """How many hosts `expand` would give, unchecked. Text around a pattern never lowers it."""
    return math.prod(
        sum(abs(number(last or first) - number(first)) + 1 for first, last in _SPAN.findall(text))
        or 1
        for text in _BRACKET.findall(pattern)
    )


def _bracket(text: str, reason: str) -> list[tuple[int, int, int]]:
    """Each range's first number, last number and padded width."""
    return [(*span(item, reason), len(item.partition("-")[0])) for item in text.split(",")]


def _not_a_hostname(text: str, reason: str) -> InvalidArgument:
    return InvalidArgument(
        reason,
        f"{quote(text)} is not a hostname: use 1 to {_MAX_NAME} ASCII letters, digits, '.', "
        "'_' or '-', and start with a letter or a digit",
    )


def at(place: str, error: InvalidArgument, **metadata: str) -> InvalidArgument:
    """`error`, with where it was found in front."""
    return InvalidArgument(error.reason, f"{place}: {error.message}", error.metadata | metadata)
