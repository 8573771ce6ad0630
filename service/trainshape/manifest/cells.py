"""Rows and numbers as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from trainshape.domain.errors import quote
from trainshape.manifest.problems import Unreadable

_DELIMITERS = ",;\t|"
_LINE = re.compile(r".*\n|.+")
_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z])(?=[A-Z])")
_MAX_TITLE_LINES = 50
_GROUP_MARKS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_CONVENTIONS = {
    point: re.compile(
        rf"(?P<whole>-?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_GROUP_MARKS}][0-9]{{3}})+))"
        rf"(?:[{point}](?P<fraction>[0-9]+))?"
    )
    for point, group in (".,", ",.")
}
_EXPONENT = re.compile(r"[0-9.,]+[eE][-+]?[0-9]+")


class Row(NamedTuple):
    line: int
    cells: list[str]


def column_key(heading: str) -> str:
    """`Base Model`, `base-model` and `baseModel` are all `base_model`."""
    return _WORD_BREAK.sub("_", heading).lower()


def find_header(text: str, columns: frozenset[str]) -> tuple[int, str]:
    """The header's line and delimiter. It is the first line that names two of `columns`."""
    for number, line in enumerate(itertools.islice(_lines(text), _MAX_TITLE_LINES), start=1):
        for delimiter in _DELIMITERS:
            headings = {column_key(cell.strip().strip('"')) for cell in line.split(delimiter)}
            if len(headings & columns) >= 2:
                return number, delimiter
    raise Unreadable(1, "has no header row with columns such as base_model and trainer_mode")


def rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, with their cells trimmed."""
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed):
                yield Row(line, trimmed)
            line = reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(line, f"is not valid CSV: {error}; check this row's quotes") from None


def plain_number(text: str, *, whole: bool, delimiter: str) -> str:
    """`text` without grouping and with a decimal point, if it can mean only one number."""
    if whole and _EXPONENT.fullmatch(text):
        raise ValueError(f"{quote(text)} may have lost digits in a spreadsheet; write all of them")
    readings = {
        point: Decimal(re.sub("[^-0-9]", "", match["whole"]) + "." + (match["fraction"] or ""))
        for point, convention in _CONVENTIONS.items()
        if (match := convention.fullmatch(text))
    }
    # Between commas a point is a decimal point. A count has no decimals, so 128.000 stays open.
    if not whole and delimiter == "," and "." in readings and "." in text:
        return format(readings["."], "f")
    numbers = sorted({n for n in readings.values() if not whole or n == n.to_integral_value()})
    if len(numbers) > 1:
        low, high = (format(number.normalize(), "f") for number in numbers)
        raise ValueError(f"{quote(text)} could be {low} or {high}; write it without grouping")
    return format(numbers[0], ".0f" if whole else "f") if numbers else text


def _lines(text: str) -> Iterator[str]:
    # str.splitlines would also break at characters that may stand in a cell.
    return (match[0] for match in _LINE.finditer(text))
