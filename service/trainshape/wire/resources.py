"""Snapshots, versions, models, accelerators and catalogs, to and from their messages."""

from enum import StrEnum
from typing import Any, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from trainshape.domain.accelerators import Accelerator
from trainshape.domain.catalogs import Catalog, CatalogShape
from trainshape.domain.models import Model
from trainshape.domain.snapshots import (
    Evidence,
    EvidenceKind,
    ShardingScheme,
    Snapshot,
    TrainerMode,
)
from trainshape.domain.versions import State, Version
from trainshape.v1 import resources_pb2 as pb

_Member = TypeVar("_Member", bound=StrEnum)


def by_number(enum: type[_Member], wire_enum: Any) -> dict[int, _Member]:
    """The members of a domain enum, by the numbers that the API gives their names."""
    return {wire_enum.Value(member.name): member for member in enum}


_MODES = by_number(TrainerMode, pb.TrainerMode)
_KINDS = by_number(EvidenceKind, pb.Evidence.Kind)


def read_snapshot(message: pb.Snapshot) -> Snapshot:
    scheme = message.trainer_sharding_scheme
    return Snapshot(
        message.base_model,
        message.model_type,
        message.parameter_count,
        _MODES.get(message.trainer_mode),
        message.accelerator_type,
        message.node_count,
        message.accelerator_count,
        message.max_supported_context_length,
        message.base_model_weight_precision,
        message.trainer_image_tag,
        message.deployment_shape_version,
        message.deployment_image_tag,
        ShardingScheme._make(getattr(scheme, field) for field in ShardingScheme._fields),
        tuple(sorted(message.labels.items())),
    )


def read_evidence(message: pb.Evidence) -> Evidence:
    return Evidence(
        _KINDS.get(message.kind),
        message.uri,
        message.note,
        message.tokens_per_second_per_accelerator,
    )


def read_model(message: pb.Model) -> Model:
    return Model._make(getattr(message, field) for field in Model._fields)


def read_accelerator(message: pb.Accelerator) -> Accelerator:
    aliases = tuple(sorted(set(message.aliases)))
    return Accelerator(message.accelerator_type, message.vendor, message.memory_gb, aliases)


def read_catalog(message: pb.Catalog) -> Catalog:
    return Catalog(
        [read_accelerator(each) for each in message.accelerators],
        [read_model(each) for each in message.models],
        [
            CatalogShape(
                shape.name,
                shape.public if shape.HasField("public") else None,
                read_snapshot(shape.snapshot),
                read_evidence(shape.evidence) if shape.HasField("evidence") else None,
            )
            for shape in message.shapes
        ],
    )


def write_time(microseconds: int) -> Timestamp:
    seconds, rest = divmod(microseconds, 1_000_000)
    return Timestamp(seconds=seconds, nanos=rest * 1000)


def write_snapshot(snapshot: Snapshot) -> pb.Snapshot:
    scheme = snapshot.trainer_sharding_scheme
    fields = snapshot._asdict()
    fields["trainer_sharding_scheme"] = scheme._asdict() if any(scheme) else None
    fields["labels"] = dict(snapshot.labels)
    return pb.Snapshot(**fields)


def write_evidence(evidence: Evidence | None) -> pb.Evidence | None:
    return pb.Evidence(**evidence._asdict()) if evidence else None


def write_model(model: Model) -> pb.Model:
    return pb.Model(**model._asdict())


def write_accelerator(accelerator: Accelerator) -> pb.Accelerator:
    return pb.Accelerator(**accelerator._asdict())


def write_version(version: Version) -> pb.TrainingShapeVersion:
    snapshot = write_snapshot(version.snapshot)
    snapshot.model_type = version.model_type
    snapshot.parameter_count = version.parameter_count
    return pb.TrainingShapeVersion(
        name=version.name,
        snapshot=snapshot,
        digest=version.digest,
        state=pb.TrainingShapeVersion.State.Value(version.state),
        validated=version.state is State.VALIDATED,
        latest_validated=version.latest_validated,
        public=version.public,
        evidence=write_evidence(version.evidence),
        revoke_reason=version.revoke_reason,
        create_time=write_time(version.create_time),
    )


def write_catalog(catalog: Catalog) -> pb.Catalog:
    message = pb.Catalog(
        accelerators=map(write_accelerator, catalog.accelerators),
        models=map(write_model, catalog.models),
    )
    for name, public, snapshot, evidence in catalog.shapes:
        message.shapes.add(
            name=name,
            public=public,
            snapshot=write_snapshot(snapshot),
            evidence=write_evidence(evidence),
        )
    return message
