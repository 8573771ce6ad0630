"""The behaviour tables of ResolveSlots: a request, and its `hosts` or its `error`."""

import json
from pathlib import Path

import pytest

CASES = [
    pytest.param(case, id=case["name"])
    for path in sorted(Path(__file__).parent.glob("*.jsonl"))
    for case in map(json.loads, path.read_text(encoding="utf-8").splitlines())
]
