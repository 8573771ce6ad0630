"""CheckShape's messages, to and from the checks' values."""

from collections.abc import Iterable

from trainshape.domain.findings import Finding
from trainshape.domain.models import Model
from trainshape.domain.snapshots import Snapshot
from trainshape.v1 import messages as pb


def read_check(request: pb.CheckShapeRequest) -> tuple[Snapshot, Model | None]:
    stated = Model.of(request.model) if request.HasField("model") else None
    return Snapshot.of(request.snapshot), stated


def write_check(findings: Iterable[Finding]) -> pb.CheckShapeResponse:
    return pb.CheckShapeResponse(findings=(pb.Finding(**each.stated()) for each in findings))
