"""What a Fireworks listing says about the size of a job."""

import json

import pytest

from tests.manifest.helpers import checked, errors
from tests.support.catalogs import MODEL


def listing(version=(), **snapshot):
    snapshot = {
        "baseModel": MODEL,
        "trainerMode": "POLICY_TRAINER",
        "acceleratorType": "NVIDIA_H200_141GB",
        "acceleratorCount": 4,
        "maxSupportedContextLength": 4096,
        **snapshot,
    }
    name = "accounts/a/trainingShapes/s/versions/x"
    entry = {"name": name, "latestValidated": True, "public": True, "snapshot": snapshot}
    return json.dumps({"trainingShapeVersions": [entry | dict(version)]})


@pytest.mark.parametrize(
    ("fields", "nodes", "warned"),
    [
        ({}, 1, False),
        ({"nodeCount": 0}, 1, False),
        ({"node_count": None}, 1, False),
        ({"nodeCount": 2, "minTotalAcceleratorCount": 0}, 2, False),
        ({"nodeCount": 2, "minTotalAcceleratorCount": None}, 2, False),
        ({"nodeCount": 2, "minTotalAcceleratorCount": 3}, 2, False),
        ({"nodeCount": 2, "minTotalAcceleratorCount": 8}, 2, False),
        ({"nodeCount": 2, "minTotalAcceleratorCount": 24}, 6, True),
        ({"min_total_accelerator_count": "8"}, 2, True),
    ],
)
def test_a_shape_is_never_smaller_than_what_was_validated(write, fields, nodes, warned):
    manifest = checked(write("f.json", listing(**fields)))
    (shape,) = manifest.catalog.shapes
    assert (shape.snapshot.node_count, shape.snapshot.accelerator_count) == (nodes, 4)
    assert [f"takes {nodes} nodes" in each.description for each in manifest.warnings] == [
        True
    ] * warned


@pytest.mark.parametrize(
    ("minimum", "cause"),
    [
        (10, "10 is no whole number of replicas of 2 x 4 accelerators"),
        (12, "12 is no whole number of replicas of 2 x 4 accelerators"),
        (-8, "must not be negative"),
        ("many", "'many' is not a number"),
        ([16], "must be a single value"),
        (2**40, "is out of range"),
    ],
)
def test_a_minimum_that_cant_be_met_is_refused(write, minimum, cause):
    (error,) = errors(write("f.json", listing(nodeCount=2, minTotalAcceleratorCount=minimum)))
    assert error.startswith("f.json:1: trainingShapeVersions[0].snapshot.minTotalAcceleratorCount")
    assert cause in error


def test_a_minimum_does_not_hide_a_bad_count(write):
    (error,) = errors(write("f.json", listing(acceleratorCount=0, minTotalAcceleratorCount=8)))
    assert "snapshot.acceleratorCount: must be positive" in error


def test_no_field_is_left_out_in_silence(write):
    text = listing(
        {"retired": True, "updateTime": "2026-01-05T10:00:00Z"},
        recipe={"theirs": 1},
        trainerShardingScheme={"replicaParallelism": 2},
    )
    manifest = checked(write("f.json", text))
    assert {each.field for each in manifest.warnings} == {"retired", "recipe", "replicaParallelism"}


def test_a_launch_takes_every_replica(write, start_server):
    client = start_server().client()
    path = write("f.json", listing(minTotalAcceleratorCount=8))
    client.apply_catalog(catalog=checked(path).catalog)
    plan = client.plan_launch(
        job={"base_model": MODEL, "accelerator_type": "H200"},
        slots={"hostfile": "a:4\nb:4\nc:4"},
        command=["train.py"],
    )
    assert (len(plan.nodes), len(plan.ranks)) == (2, 8)
