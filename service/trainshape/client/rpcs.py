"""The RPCs, read from the protos, and the one body that all of their methods share."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from trainshape.wire.rpcs import SERVICES, snake_case

_Client = TypeVar("_Client", bound=type)

_QUICK_SECONDS = 10
_SLOW_SECONDS = 600
_QUICK_RPCS = {"SelectShape", "BatchSelectShapes", "GetVersion"}
_QUICK_RPCS |= {"ListVersions", "ListAccelerators", "ListModels", "ListEvents", "ListRuns"}


class UnknownField(TypeError, ValueError):
    """A `TypeError` like any wrong keyword, and a `ValueError` as in the first release."""


class Rpc:
    def __init__(self, method: MethodDescriptor) -> None:
        self.name = snake_case(method.name)
        self.path = f"/{method.containing_service.full_name}/{method.name}"
        self.request_type = message_factory.GetMessageClass(method.input_type)
        self.response_type = message_factory.GetMessageClass(method.output_type)
        self.is_stream = method.server_streaming
        self.is_list = "next_page_token" in method.output_type.fields_by_name
        self.timeout = _QUICK_SECONDS if method.name in _QUICK_RPCS else _SLOW_SECONDS
        self._fields = frozenset(method.input_type.fields_by_name)

    def request(self, message: Message | None, fields: dict[str, Any]) -> Any:
        """A request of the caller's message or fields. It is a copy, which paging may change."""
        if message is not None and (fields or not isinstance(message, self.request_type)):
            raise TypeError(f"give a {self.request_type.__name__} or its fields as keywords")
        if unknown := fields.keys() - self._fields:
            raise UnknownField(f"{self.name}() got an unexpected keyword {min(unknown)!r}")
        request = self.request_type(**fields)
        if message is not None:
            request.CopyFrom(message)
        return request


RPCS = {rpc.request_type: rpc for service in SERVICES for rpc in map(Rpc, service.methods)}


def items_of(page: Message) -> Any:
    """The items of a list's response, which are its first field."""
    return getattr(page, page.DESCRIPTOR.fields[0].name)


def with_rpcs(client: _Client) -> _Client:
    """Give a client's methods their body. They keep the signatures of `v1/methods.py`."""
    for rpc in RPCS.values():
        setattr(client, rpc.name, _method(rpc, getattr(client, rpc.name)))
    return client


def _method(rpc: Rpc, declared: Callable[..., Any]) -> Callable[..., Any]:
    send = "_watch" if rpc.is_stream else "_items" if rpc.is_list else "_call"

    # Not `async def`: the request must be copied at the call, before its caller can change it.
    @functools.wraps(declared)
    def method(self: Any, message: Message | None = None, /, **fields: Any) -> Any:
        timeout, request_id = fields.pop("timeout", None), fields.pop("request_id", "")
        return getattr(self, send)(rpc, rpc.request(message, fields), timeout, request_id)

    # With this mark, `create_autospec` makes the method's mock awaitable.
    if inspect.iscoroutinefunction(declared):
        if sys.version_info >= (3, 12):
            inspect.markcoroutinefunction(method)
        else:
            vars(method)["_is_coroutine"] = vars(asyncio.coroutines)["_is_coroutine"]
    return method
