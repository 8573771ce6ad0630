"""A small shape, and what a command becomes on it."""

import shlex

from trainshape.client import Snapshot as SnapshotMessage
from trainshape.domain.snapshots import Snapshot
from trainshape.launch import Script
from trainshape.launch.workload import workload_of

VERSION = "accounts/acme/trainingShapes/tiny/versions/3"


def snapshot(recipe=None, *, tp=0, pp=0, cp=0, ep=0, sp=False, **fields):
    """Two nodes of eight GPUs, with a context of 4,096."""
    scheme = {
        "tensor_parallelism": tp,
        "pipeline_parallelism": pp,
        "context_parallelism": cp,
        "expert_parallelism": ep,
        "sequence_parallelism": sp,
    }
    usual = {
        "trainer_mode": "POLICY_TRAINER",
        "node_count": 2,
        "accelerator_count": 8,
        "max_supported_context_length": 4096,
        "base_model_weight_precision": "BF16",
    }
    message = SnapshotMessage(**usual | fields, trainer_sharding_scheme=scheme, recipe=recipe)
    return Snapshot.of(message)


def workload(shape, line, **options):
    return workload_of(VERSION, shape, Script(shlex.split(line), **options))
