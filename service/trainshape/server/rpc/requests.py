"""From a request's bytes to what its servicer takes: parsed, confined and within the limits."""

import functools
from collections.abc import Callable
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from trainshape.domain.callers import Caller
from trainshape.domain.errors import invalid_request, refuse
from trainshape.server.rpc.policy import Policy
from trainshape.wire.limits import limit_violations

_MAX_CACHED_REQUESTS = 2048
_MAX_CACHED_REQUEST_BYTES = 1024


def request_reader(method: MethodDescriptor, policy: Policy) -> Callable[[bytes, Caller], Any]:
    request_type = message_factory.GetMessageClass(method.input_type)
    account_path = policy.confinement.split(".") if isinstance(policy.confinement, str) else []
    holder: Any = method.input_type
    for name in account_path:
        if holder is None or name not in holder.fields_by_name:
            raise TypeError(f"{method.input_type.name} has no field {policy.confinement}")
        holder = holder.fields_by_name[name].message_type

    def read(payload: bytes, caller: Caller) -> Any:
        try:
            request = request_type.FromString(payload)
        except DecodeError:
            problem = f"the request is not a {method.input_type.name}, or its text is not UTF-8"
            raise invalid_request(problem) from None
        if caller.account and account_path:
            _confine(request, account_path, caller)
        if not policy.own_limits:
            refuse(limit_violations(request))
        return policy.parse(request) if policy.parse else request

    cached = functools.lru_cache(_MAX_CACHED_REQUESTS)(read)

    def read_cached(payload: bytes, caller: Caller) -> Any:
        return (cached if len(payload) <= _MAX_CACHED_REQUEST_BYTES else read)(payload, caller)

    return read_cached if policy.parse else read


def _confine(message: Message, path: list[str], caller: Caller) -> None:
    """Make the account at `path` the caller's, in every item of a list, or refuse the request."""
    name, *rest = path
    value = getattr(message, name)
    if not rest:
        setattr(message, name, caller.acting_as(value))
        return
    for part in [value] if isinstance(value, Message) else value:
        _confine(part, rest, caller)
