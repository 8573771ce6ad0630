"""Every RPC as a method, declared once for both clients."""

from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, overload

from google.protobuf import message_factory
from google.protobuf.message import Message

from trainshape.v1 import (
    batching_pb2,
    catalog_pb2,
    launch_pb2,
    planning_pb2,
    resources_pb2,
    selection_pb2,
    slots_pb2,
    unshard_pb2,
)

if TYPE_CHECKING:
    from trainshape.client.aio import AsyncClient
    from trainshape.client.blocking import Client

_Result = TypeVar("_Result")
_Returned = TypeVar("_Returned", covariant=True)

_QUICK_SECONDS = 10
_SLOW_SECONDS = 600

_METHODS = {
    method.name: method
    for module in (catalog_pb2, selection_pb2, planning_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Method(Protocol[_Returned]):
    """Takes the request message, or its fields. `timeout` is in seconds and covers retries."""

    def __call__(
        self,
        request: Message | None = None,
        /,
        *,
        timeout: float | None = None,
        request_id: str = "",
        **fields: Any,
    ) -> _Returned: ...


class Rpc:
    """An attribute that stands for the RPC of the same name, in snake case."""

    def __init__(self, timeout: float = _QUICK_SECONDS) -> None:
        self.timeout = timeout

    def __set_name__(self, _owner: type, name: str) -> None:
        method = _METHODS[name.title().replace("_", "")]
        self.path = f"/{method.containing_service.full_name}/{method.name}"
        self.request_type = message_factory.GetMessageClass(method.input_type)
        self.response_type = message_factory.GetMessageClass(method.output_type)
        self.is_stream = method.server_streaming

    def request(self, message: Message | None, fields: dict[str, Any]) -> Any:
        """A request of the caller's message or fields. It is a copy, which paging may change."""
        if message is not None and (fields or not isinstance(message, self.request_type)):
            raise TypeError(f"give a {self.request_type.__name__} or its fields as keywords")
        request = self.request_type(**fields)
        if message is not None:
            request.CopyFrom(message)
        return request

    def _bind(self, client: Any, how: str) -> Any:
        if client is None:
            return self

        def method(
            request: Message | None = None,
            /,
            *,
            timeout: float | None = None,
            request_id: str = "",
            **fields: Any,
        ) -> Any:
            return getattr(client, how)(self, self.request(request, fields), timeout, request_id)

        return method


class Unary(Rpc, Generic[_Result]):
    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: "Client", owner: type) -> Method[_Result]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Method[Coroutine[Any, Any, _Result]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self._bind(client, "_call")


class Iterated(Rpc, Generic[_Result]):
    """A list, which yields the items of every page, or the watch."""

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: "Client", owner: type) -> Method[Iterator[_Result]]: ...
    @overload
    def __get__(self, client: "AsyncClient", owner: type) -> Method[AsyncIterator[_Result]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return self._bind(client, "_watch" if self.is_stream else "_items")


def items_of(page: Message) -> Any:
    """The items of a list's response, which are its first field."""
    return getattr(page, page.DESCRIPTOR.fields[0].name)


class Rpcs:
    select_shape = Unary[selection_pb2.SelectShapeResponse]()
    batch_select_shapes = Unary[selection_pb2.BatchSelectShapesResponse]()
    explain_selection = Unary[selection_pb2.ExplainSelectionResponse](_SLOW_SECONDS)
    list_demand = Iterated[selection_pb2.Demand](_SLOW_SECONDS)

    create_version = Unary[catalog_pb2.CreateVersionResponse](_SLOW_SECONDS)
    validate_version = Unary[catalog_pb2.ValidateVersionResponse](_SLOW_SECONDS)
    revoke_versions = Unary[catalog_pb2.RevokeVersionsResponse](_SLOW_SECONDS)
    apply_catalog = Unary[catalog_pb2.ApplyCatalogResponse](_SLOW_SECONDS)
    export_catalog = Unary[catalog_pb2.ExportCatalogResponse](_SLOW_SECONDS)
    get_version = Unary[resources_pb2.TrainingShapeVersion]()
    get_coverage = Unary[catalog_pb2.GetCoverageResponse](_SLOW_SECONDS)
    list_versions = Iterated[resources_pb2.TrainingShapeVersion]()
    list_accelerators = Iterated[resources_pb2.Accelerator]()
    list_models = Iterated[resources_pb2.Model]()
    list_events = Iterated[catalog_pb2.Event]()
    watch_catalog = Iterated[catalog_pb2.WatchCatalogResponse]()

    resolve_slots = Unary[slots_pb2.ResolveSlotsResponse](_SLOW_SECONDS)
    plan_launch = Unary[launch_pb2.PlanLaunchResponse](_SLOW_SECONDS)
    plan_unshard = Unary[unshard_pb2.PlanUnshardResponse](_SLOW_SECONDS)
    plan_batches = Unary[batching_pb2.PlanBatchesResponse](_SLOW_SECONDS)


def rpc_taking(request_type: type[Message]) -> Rpc:
    rpcs = (rpc for rpc in vars(Rpcs).values() if isinstance(rpc, Rpc))
    return {rpc.request_type: rpc for rpc in rpcs}[request_type]
