"""The table of requests, each with its shards and full tensor or with its error."""

import json
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import json_format

from trainshape.unshard import execute
from trainshape.v1.unshard_pb2 import PlanUnshardRequest

_LINES = Path(__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()
_CASES = [json.loads(line) for line in _LINES]

REBUILT = [pytest.param(case, id=case["name"]) for case in _CASES if "full" in case]
REFUSED = [pytest.param(case, id=case["name"]) for case in _CASES if "error" in case]


def request_of(case):
    return json_format.ParseDict(case["request"], PlanUnshardRequest())


def assert_rebuilds(plan, case):
    full = execute(plan, [np.array(shard) for shard in case["shards"]])
    assert full.tolist() == case["full"]


def assert_is_the_error(error, case):
    assert error.reason == case["error"]["reason"]
    assert case["error"].get("message_contains", "") in str(error)
