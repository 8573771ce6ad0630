"""`trainshape.v1.PlanningService`. Small plans are made inline, and large ones in a process."""

from trainshape.catalog.queries import context_length_of
from trainshape.catalog.selector import Selector
from trainshape.catalog.views import Views
from trainshape.server import launch
from trainshape.server.calls import Call
from trainshape.server.plan_pool import PlanPool
from trainshape.store.aio import AsyncDatabase, Lane
from trainshape.store.reader import Reader
from trainshape.v1.batching_pb2 import PlanBatchesRequest
from trainshape.v1.launch_pb2 import PlanLaunchRequest
from trainshape.v1.slots_pb2 import ResolveSlotsRequest
from trainshape.v1.unshard_pb2 import PlanUnshardRequest
from trainshape.wire import batching, slots, unshard

# A few milliseconds of planning.
_INLINE_BYTES = 4096


class PlanningService:
    def __init__(
        self, selector: Selector, views: Views, database: AsyncDatabase, pool: PlanPool
    ) -> None:
        self._selector = selector
        self._views = views
        self._database = database
        self._pool = pool

    async def resolve_slots(self, request: ResolveSlotsRequest, call: Call) -> bytes:
        large = launch.is_large_pool(request)
        return await self._pool.respond(slots.resolve_slots, request, large=large)

    async def plan_launch(self, request: PlanLaunchRequest, call: Call) -> bytes:
        return await launch.plan_launch(request, call, self._selector, self._views, self._pool)

    async def plan_unshard(self, request: PlanUnshardRequest, call: Call) -> bytes:
        large = call.request_bytes > _INLINE_BYTES
        return await self._pool.respond(unshard.plan_unshard, request, large=large)

    async def plan_batches(self, request: PlanBatchesRequest, call: Call) -> bytes:
        context_length = None
        if request.shape:
            context_length = await self._database.run(
                Lane.QUERY,
                lambda session: context_length_of(Reader(session), request.shape, call.caller),
            )
        large = call.request_bytes > _INLINE_BYTES
        return await self._pool.respond(batching.plan_batches, request, context_length, large=large)
