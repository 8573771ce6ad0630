"""Typed errors as gRPC statuses with `google.rpc` details, and back. The only such mapping."""

import urllib.parse

import grpc
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2

from trainshape.domain import errors
from trainshape.domain.errors import NoTrainingConfiguration, TrainshapeError, Violation

DETAILS_KEY = "grpc-status-details-bin"

_DOMAIN = "trainshape"
# Clients drop large trailers. The message travels twice, once percent-encoded, and the details
# in base64: these keep the whole under 4 KiB.
_MAX_ENCODED_MESSAGE = 900
_MAX_DETAILS_BYTES = 2200
_MAX_METADATA_CHARACTERS = 200

_BY_CODE: dict[str, type[TrainshapeError]] = {
    kind.code: kind for kind in TrainshapeError.__subclasses__() if "code" in vars(kind)
}


def write_status(error: TrainshapeError, request_id: str) -> status_pb2.Status:
    status = status_pb2.Status(
        code=grpc.StatusCode[error.code].value[0], message=_clip(error.message)
    )
    metadata = {key: _clip(text, _MAX_METADATA_CHARACTERS) for key, text in error.metadata.items()}
    status.details.add().Pack(
        details.ErrorInfo(reason=error.reason, domain=_DOMAIN, metadata=metadata)
    )
    status.details.add().Pack(details.RequestInfo(request_id=request_id))
    if error.violations:
        packed = status.details.add()
        listed = details.BadRequest()
        packed.Pack(listed)
        room = _MAX_DETAILS_BYTES - status.ByteSize()
        for field, description, reason in error.violations:
            listed.field_violations.add(field=field, description=description, reason=reason)
            if listed.ByteSize() > room:
                del listed.field_violations[-1]
                break
        packed.Pack(listed)
    return status


def read_status(code: grpc.StatusCode, message: str, packed: bytes | None) -> TrainshapeError:
    """The error that a status stands for. Without our details, the reason is the code's name."""
    info = details.ErrorInfo(reason=code.name)
    request, listed = details.RequestInfo(), details.BadRequest()
    for detail in status_pb2.Status.FromString(packed or b"").details:
        for known in (info, request, listed):
            detail.Unpack(known)
    kind = _BY_CODE.get(code.name, errors.TrainshapeError)
    if info.reason == NoTrainingConfiguration.REASON:
        kind = NoTrainingConfiguration
    violations = [
        Violation(each.field, each.description, each.reason) for each in listed.field_violations
    ]
    error = kind(info.reason, message, info.metadata, violations)
    error.request_id = request.request_id
    return error


def _clip(text: str, limit: int = _MAX_ENCODED_MESSAGE) -> str:
    """As much of `text` as takes `limit` bytes when gRPC has percent-encoded it."""
    clipped = text[:limit]
    while len(urllib.parse.quote(clipped, safe=_SENT_AS_IS)) > limit:
        clipped = clipped[: len(clipped) * 9 // 10]
    return text if clipped == text else f"{clipped}…"


_SENT_AS_IS = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
