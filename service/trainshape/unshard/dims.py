"""The parser of layouts such as `b[dp] s[cp:zigzag] h # tp:replicated`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from trainshape.domain.errors import InvalidArgument, Reason, limit_exceeded, quote
from trainshape.unshard.plans import Op

MAX_DIMS = 32
MAX_CHARACTERS = 1024

_REDUCTIONS = {"partial": Op.SUM, "avg": Op.AVERAGE}
_QUALIFIERS = {"zigzag": Op.ZIGZAG_CONCAT, "natural": Op.CONCAT, "sharded": Op.CONCAT} | _REDUCTIONS
_DECLARATIONS = {"replicated": Op.PICK} | _REDUCTIONS
_KEYWORDS = _QUALIFIERS.keys() | _DECLARATIONS.keys()
_CLOSERS = {"[": "]", "(": ")"}
_TOKEN = re.compile(r"(\s*)(\w+|.|\Z)", re.ASCII | re.DOTALL)
_END = ""


class Use(NamedTuple):
    """A mesh axis, and the op that undoes what it did to the tensor."""

    axis: str
    op: Op

    @property
    def cuts(self) -> bool:
        return self.op in (Op.CONCAT, Op.ZIGZAG_CONCAT)


class Dim(NamedTuple):
    """A dim and its axes, outermost first. The name of `1` is empty."""

    name: str
    uses: tuple[Use, ...] = ()


class Layout(NamedTuple):
    dims: tuple[Dim, ...]
    declarations: tuple[Use, ...]


def parse_dims(text: str) -> Layout:
    """Raises `INVALID_DIMS` with the position of the mistake, or `LIMIT_EXCEEDED`."""
    return _Parser(text).layout()


def is_axis_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and text not in _KEYWORDS


class _Parser:
    """Recursive descent, looking at one token and at whether whitespace came before it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._dims: list[Dim] = []
        self._names: set[str] = set()
        self._axes: set[str] = set()
        self._token = _END
        self._position = 0
        self._spaced = False
        self._advance()

    def layout(self) -> Layout:
        if self._token == _END:
            raise self._expected("a dim")
        while self._token not in ("#", _END):
            if self._dims and not self._spaced:
                raise self._expected("a space before the next dim")
            self._dims.append(self._dim())
        declarations: list[Use] = []
        if self._accept("#"):
            while self._token != _END:
                declarations.append(self._declaration())
        self._check_dim_count()
        return Layout(tuple(self._dims), tuple(declarations))

    def _dim(self) -> Dim:
        if self._accept("1"):
            return Dim("")
        name = self._product() if self._accept("(") else self._identifier("dim", self._names)
        if self._spaced or self._token not in _CLOSERS:
            return Dim(name)
        closer = _CLOSERS[self._advance()]
        return Dim(name, self._list(closer))

    def _product(self) -> str:
        names: list[str] = []
        while True:
            self._refuse_space()
            names.append(self._identifier("dim", self._names))
            self._refuse_space()
            if len(names) > 1 and self._accept(")"):
                return "*".join(names)
            if not self._accept("*"):
                raise self._expected("'*' or ')'" if len(names) > 1 else "'*', as in (a*b)")

    def _list(self, closer: str) -> tuple[Use, ...]:
        uses = []
        while True:
            axis, op = self._axis(), Op.CONCAT
            more = self._accept(",")
            if self._token in _QUALIFIERS if more else self._accept(":"):
                op = self._keyword(_QUALIFIERS)
                more = self._accept(",")
            uses.append(Use(axis, op))
            if not more:
                if not self._accept(closer):
                    raise self._expected(f"',' or '{closer}'")
                return tuple(uses)

    def _declaration(self) -> Use:
        axis = self._axis()
        if self._token != ":":
            raise self._expected(f"':', as in {axis}:replicated")
        self._refuse_space()
        self._advance()
        self._refuse_space()
        return Use(axis, self._keyword(_DECLARATIONS))

    def _axis(self) -> str:
        if self._token in _KEYWORDS:
            raise self._error(f"expected an axis name, found the keyword '{self._token}'")
        return self._identifier("axis", self._axes)

    def _identifier(self, kind: str, used: set[str]) -> str:
        if not (self._token.isascii() and self._token.isidentifier()):
            raise self._expected("an axis name" if kind == "axis" else "a dim name")
        if self._token in used:
            raise self._error(f"the {kind} {quote(self._token)} is used twice")
        used.add(self._token)
        return self._advance()

    def _keyword(self, ops: Mapping[str, Op]) -> Op:
        if self._token not in ops:
            raise self._expected(f"one of {', '.join(ops)}")
        return ops[self._advance()]

    def _accept(self, token: str) -> bool:
        found = self._token == token
        if found:
            self._advance()
        return found

    def _advance(self) -> str:
        """Move to the next token, and return the one that was passed."""
        passed = self._token
        match = _TOKEN.match(self._text, self._position + len(passed), MAX_CHARACTERS + 1)
        assert match, "the pattern matches anything"
        self._spaced, self._token, self._position = bool(match[1]), match[2], match.start(2)
        if match.end() > MAX_CHARACTERS:
            self._check_dim_count()
            self._position = MAX_CHARACTERS
            raise self._error(f"the limit is {MAX_CHARACTERS:,} characters")
        return passed

    def _check_dim_count(self) -> None:
        if len(self._dims) > MAX_DIMS:
            raise limit_exceeded(f"A layout may have at most {MAX_DIMS} dims")

    def _refuse_space(self) -> None:
        if self._spaced and self._token != _END:
            raise self._error(f"no space may come before {quote(self._token)}")

    def _expected(self, what: str) -> InvalidArgument:
        found = "the end" if self._token == _END else quote(self._token)
        return self._error(f"expected {what}, found {found}")

    def _error(self, problem: str) -> InvalidArgument:
        message = f"Invalid dims {quote(self._text)} at position {self._position}: {problem}"
        return InvalidArgument(Reason.INVALID_DIMS, message, {"position": str(self._position)})
