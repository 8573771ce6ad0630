"""The table of cases, through the library and through the RPC's messages."""

import subprocess
import sys

import pytest
from google.protobuf import json_format

from tests.unshard.cases import REBUILT, REFUSED, assert_is_the_error, assert_rebuilds, request_of
from trainshape import unshard
from trainshape.domain.errors import InvalidArgument
from trainshape.server.services import plans
from trainshape.v1.unshard_pb2 import UnshardStep


def by_library(case):
    request = dict(case["request"])
    parts = {name: fused["weights"] for name, fused in request.pop("fused_parts", {}).items()}
    return unshard.plan_unshard(**request, fused_parts=parts)


def by_messages(case):
    return plans.plan_unshard(request_of(case))


@pytest.mark.parametrize("plan", [by_library, by_messages])
@pytest.mark.parametrize("case", REBUILT)
def test_rebuilds(case, plan):
    assert_rebuilds(plan(case), case)


@pytest.mark.parametrize("plan", [by_library, by_messages])
@pytest.mark.parametrize("case", REFUSED)
def test_refuses(case, plan):
    with pytest.raises(InvalidArgument) as refusal:
        plan(case)
    assert_is_the_error(refusal.value, case)


def test_response_sets_only_the_fields_that_a_step_uses():
    ranks = [
        {"axes": {name: {"rank": rank, "size": size} for name, (rank, size) in axes.items()}}
        for axes in unshard.mesh(cp=2, dp=2, tp=2)
    ]
    request = {
        "dims": "t[cp:zigzag,dp:avg] qkv[tp]",
        "ranks": ranks,
        "sequence_lengths": [4, 8],
        "fused_parts": {"qkv": {"weights": [4, 2, 2]}},
        "true_sizes": {"t": 9},
    }
    response = by_messages({"request": request})
    steps = json_format.MessageToDict(response, preserving_proto_field_name=True)["steps"]
    groups = [[group["inputs"] for group in step.pop("groups")] for step in steps]
    assert groups == [[[0, 2], [1, 3], [4, 6], [5, 7]], [[0, 1], [2, 3]], [[0, 1]], [[0]]]
    assert steps == [
        {"op": "AVERAGE", "axis": "dp"},
        {
            "op": "ZIGZAG_CONCAT",
            "axis": "cp",
            "dim": 0,
            "dim_name": "t",
            "sequence_lengths": ["4", "8"],
        },
        {
            "op": "CONCAT",
            "axis": "tp",
            "dim": 1,
            "dim_name": "qkv",
            "part_weights": ["4", "2", "2"],
        },
        {"op": "TRIM", "dim": 0, "dim_name": "t", "size": "9"},
    ]


def test_ops_have_the_numbers_of_the_api():
    assert [(op.name, op.value) for op in unshard.Op] == UnshardStep.Op.items()[1:]


@pytest.mark.slow
def test_rebuilding_arrays_loads_no_torch_grpc_or_sql():
    script = (
        "import sys; from trainshape.unshard import mesh, unshard;"
        "print(unshard('h[tp]', mesh(tp=2), [[1], [2]]),"
        " {'torch', 'grpc', 'sqlalchemy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1 2] set()\n"
