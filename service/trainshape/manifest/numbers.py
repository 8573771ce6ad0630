"""Numbers as spreadsheets write them, with decimal commas and grouped digits."""

import re
from decimal import Decimal

from trainshape.domain.errors import quote

_GROUP_MARKS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_CONVENTIONS = {
    point: re.compile(
        rf"(?P<whole>-?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_GROUP_MARKS}][0-9]{{3}})+))"
        rf"(?:[{point}](?P<fraction>[0-9]+))?"
    )
    for point, group in (".,", ",.")
}
_EXPONENT = re.compile(r"[0-9.,]+[eE][-+]?[0-9]+")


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
