"""A command's flags, read as argparse would without knowing the script's parser."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainshape.launch.script import is_inline_shell

# Hugging Face's `string_to_bool`.
_FALSE = ("no", "false", "f", "n", "0")


class Flag(NamedTuple):
    spelling: str
    """As it was typed, such as `--seq-length`."""
    value: str
    """Empty if it has none."""

    def __str__(self) -> str:
        return f"{self.spelling} {self.value}".rstrip()

    @property
    def number(self) -> int:
        """0 if the value is not an integer."""
        try:
            return int(self.value)
        except ValueError:
            return 0

    @property
    def is_on(self) -> bool:
        return self.value.lower() not in _FALSE


class Flags:
    """Names have underscores, whichever was typed. Of a repeated flag, the last counts."""

    def __init__(self, command: Sequence[str]) -> None:
        self._by_name: dict[str, Flag] = {}
        words = list(_words(command))
        for word, following in zip(words, [*words[1:], ""], strict=True):
            if not word.startswith("--"):
                continue
            spelling, equals, value = word.partition("=")
            if not equals and not following.startswith("--"):
                value = following
            self._by_name[spelling[2:].replace("-", "_")] = Flag(spelling, value)

    def given(self, *names: str) -> list[Flag]:
        return [self._by_name[name] for name in names if name in self._by_name]

    def number(self, *names: str) -> int:
        """The value of the first of these that is given, or 0."""
        return next((flag.number for flag in self.given(*names)), 0)

    def switched(self, on: bool, *names: str) -> list[Flag]:
        """Those that turn one of these on, or off: `--x false` and `--no_x` both turn `x` off."""
        found = [flag for flag in self.given(*names) if flag.is_on is on]
        return found if on else found + self.given(*(f"no_{name}" for name in names))


def _words(command: Sequence[str]) -> Iterator[str]:
    is_shell = is_inline_shell(command)
    for argument in command:
        words = [argument]
        if is_shell:
            with contextlib.suppress(ValueError):
                lexer = shlex.shlex(argument, posix=True, punctuation_chars=True)
                lexer.whitespace_split = True
                words = list(lexer)
        yield from words
