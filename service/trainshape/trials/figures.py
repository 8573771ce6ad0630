"""What a script says about its own run, in lines such as `trainshape: max_seq_len=8192`."""

import contextlib
import functools
import math
import re
from pathlib import Path
from typing import NamedTuple

_MAX_LINE_BYTES = 2**16
# Anywhere in a line, since launchers and loggers put a rank or a time first.
_STATEMENT = re.compile(rb"trainshape:((?:[ \t,]++\w++=[\w.+-]*+)+)")
_PAIR = re.compile(rb"(\w+)=([\w.+-]*)")
_LIMITS = {
    "max_seq_len": 2**31,
    "peak_memory_bytes": 2**63,
    "tokens_per_second_per_accelerator": math.inf,
}


class Figures(NamedTuple):
    max_seq_len: int | None = None
    """None only if the script says nothing about it. One that can't be read counts as 0."""
    peak_memory_bytes: int = 0
    tokens_per_second_per_accelerator: float = 0.0


def figures_in(log: Path) -> Figures:
    """The largest length and memory that any rank states, and the last throughput."""
    largest: dict[str, int] = {}
    throughput = 0.0
    with log.open("rb") as file:
        for line in iter(functools.partial(file.readline, _MAX_LINE_BYTES), b""):
            for key, text in _PAIR.findall(b" ".join(_STATEMENT.findall(line))):
                if (name := key.decode()) == "tokens_per_second_per_accelerator":
                    throughput = _number(text, name)
                elif name in _LIMITS:
                    largest[name] = max(largest.get(name, 0), int(_number(text, name)))
    return Figures(largest.get("max_seq_len"), largest.get("peak_memory_bytes", 0), throughput)


def _number(text: bytes, name: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < _LIMITS[name]:
            return float(text)
    return 0.0
