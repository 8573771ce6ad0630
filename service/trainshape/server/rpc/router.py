"""From a call's path to its handler."""

from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor

from trainshape.server.admission.turns import Turns

_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"


class Router(grpc.GenericRpcHandler):
    """gRPC asks it as it hands a call over, which is the first that `Turns` can know of one."""

    def __init__(self) -> None:
        self._routes: dict[str, tuple[_Handler, Turns | None]] = {}

    def add(self, method: MethodDescriptor, handler: _Handler, turns: Turns | None) -> None:
        self._routes[f"/{method.containing_service.full_name}/{method.name}"] = handler, turns

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "_Handler | None":
        handler, turns = self._routes.get(handler_call_details.method, (None, None))
        if turns:
            turns.expect()
        return handler
