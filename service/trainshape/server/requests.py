"""From a request's bytes to what its servicer takes: parsed, confined and within the limits."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from trainshape.domain.callers import Caller
from trainshape.domain.errors import InvalidArgument, refuse
from trainshape.server.access import confine
from trainshape.wire.limits import limit_violations
from trainshape.wire.selection import read_ask

RequestReader: TypeAlias = Callable[[bytes, Caller], Any]

_MAX_REMEMBERED = 2048
_MAX_CACHED_REQUEST_BYTES = 1024


def request_reader(method: MethodDescriptor) -> RequestReader:
    """SelectShape's servicer takes an `Ask`, and every other its request message."""
    request_type = message_factory.GetMessageClass(method.input_type)
    # The planners have limits and reasons of their own.
    check_limits = method.containing_service.name != "PlanningService"

    def read(payload: bytes, caller: Caller) -> Any:
        try:
            request = request_type.FromString(payload)
        except DecodeError:
            raise InvalidArgument(
                "INVALID_REQUEST",
                f"the request is not a {method.input_type.name}, or its text is not UTF-8",
            ) from None
        if caller.account:
            confine(request, caller)
        if check_limits:
            refuse(limit_violations(request))
        return request

    if method.name != "SelectShape":
        return read

    # Backends send the same few requests all day.
    remembered = functools.lru_cache(_MAX_REMEMBERED)(lambda *call: read_ask(read(*call)))

    def read_selection(payload: bytes, caller: Caller) -> Any:
        small = len(payload) <= _MAX_CACHED_REQUEST_BYTES
        return (remembered if small else remembered.__wrapped__)(payload, caller)

    return read_selection
