"""Versions and requests in words."""

from collections.abc import Sequence

from google.protobuf import json_format

from trainshape.cli.output import print_columns
from trainshape.v1 import resources_pb2 as resources
from trainshape.v1.resources_pb2 import Snapshot, TrainingShapeVersion
from trainshape.v1.selection_pb2 import SelectShapeRequest

MODE_WORDS = {
    resources.POLICY_TRAINER: "full",
    resources.FORWARD_ONLY: "forward",
    resources.LORA_TRAINER: "LoRA",
}
SNAPSHOT_HEADERS = ("MODE", "ACCELERATOR", "NODES", "CONTEXT", "PRECISION")


def standing(version: TrainingShapeVersion) -> str:
    if version.validated:
        return "validated" if version.latest_validated else "superseded"
    return TrainingShapeVersion.State.Name(version.state).lower()


def snapshot_cells(snapshot: Snapshot) -> tuple[str, ...]:
    return (
        MODE_WORDS.get(snapshot.trainer_mode, "?"),
        snapshot.accelerator_type,
        f"{snapshot.node_count}x{snapshot.accelerator_count}",
        f"{snapshot.max_supported_context_length:,}",
        snapshot.base_model_weight_precision or "-",
    )


def describe_request(request: SelectShapeRequest) -> str:
    fields = json_format.MessageToDict(request, preserving_proto_field_name=True)
    words = [fields.pop("base_model", "")]
    fields |= {f"model.{name}": fact for name, fact in fields.pop("model", {}).items()}
    for name, value in fields.items():
        shown = ",".join(value) if isinstance(value, list) else value
        words.append(name if value is True else f"{name}={shown}")
    return " ".join(words)


def print_version(version: TrainingShapeVersion, more: Sequence[tuple[str, object]] = ()) -> None:
    snapshot, evidence = version.snapshot, version.evidence
    scheme = snapshot.trainer_sharding_scheme
    degrees = {
        "tp": scheme.tensor_parallelism,
        "pp": scheme.pipeline_parallelism,
        "cp": scheme.context_parallelism,
        "ep": scheme.expert_parallelism,
    }
    parallelism = [f"{axis}={degree or 1}" for axis, degree in degrees.items()]
    throughput = evidence.tokens_per_second_per_accelerator
    kind = resources.Evidence.Kind.Name(evidence.kind)
    rows = [
        ("version", version.name),
        ("model", snapshot.base_model),
        ("mode", resources.TrainerMode.Name(snapshot.trainer_mode)),
        (
            "accelerators",
            f"{snapshot.node_count} x {snapshot.accelerator_count} {snapshot.accelerator_type}",
        ),
        ("context", f"{snapshot.max_supported_context_length:,} tokens"),
        ("parallelism", " ".join(parallelism + ["sequence"] * scheme.sequence_parallelism)),
        ("precision", snapshot.base_model_weight_precision),
        ("trainer image", snapshot.trainer_image_tag),
        ("deployment", snapshot.deployment_shape_version),
        ("deployment image", snapshot.deployment_image_tag),
        ("labels", " ".join(f"{key}={text}" for key, text in sorted(snapshot.labels.items()))),
        ("evidence", f"{kind} {evidence.uri}" if evidence.kind else ""),
        ("throughput", f"{throughput:,g} tokens/s an accelerator" if throughput else ""),
        *more,
    ]
    print_columns([row for row in rows if row[1] != ""])
