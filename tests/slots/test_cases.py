import base64
import json
import subprocess
import sys

import pytest

from tests.slots.cases import CASES
from trainshape.domain.errors import InvalidArgument
from trainshape.server.services import plans
from trainshape.slots import resolve_slots
from trainshape.v1.slots_pb2 import ResolveSlotsRequest


@pytest.mark.parametrize("case", CASES)
def test_case(case):
    request = ResolveSlotsRequest(**case["request"])
    if "error" in case:
        with pytest.raises(InvalidArgument) as refusal:
            plans.resolve_slots(request)
        assert refusal.value.reason == case["error"]["reason"]
        assert case["error"].get("message_contains", "") in str(refusal.value)
        return

    response = plans.resolve_slots(request)
    expected = [(host["hostname"], host["slots"]) for host in case["hosts"]]
    assert [(host.hostname, host.slots) for host in response.hosts] == expected
    assert response.world_size == sum(len(slots) for _, slots in expected)
    assert list(json.loads(base64.urlsafe_b64decode(response.world_info)).items()) == expected


def test_world_info_is_spaced_and_padded_as_deepspeed_writes_it():
    world_info = resolve_slots("a:2\nb:3", include="a@b:2").world_info
    assert world_info == base64.urlsafe_b64encode(b'{"a": [0, 1], "b": [2]}').decode()
    assert world_info.endswith("=")


def test_a_pool_may_be_a_mapping():
    assert resolve_slots(pool={"b": 1, "a": 2}).hosts == {"b": (0,), "a": (0, 1)}


def test_a_hostfile_error_carries_its_line():
    with pytest.raises(ValueError, match="line 3") as refusal:
        resolve_slots("# hosts\r\na:1\r\nb")
    assert refusal.value.metadata == {"line": "3"}


def test_the_library_loads_neither_grpc_nor_sql():
    code = "import sys, trainshape.slots; print({'grpc', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
