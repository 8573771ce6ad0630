"""`trainshape.v1.SelectionService`."""

from collections.abc import Callable

from trainshape.catalog.demand import DemandRecorder, list_demand
from trainshape.catalog.explain import explain
from trainshape.catalog.paging import PageRequest
from trainshape.catalog.selector import Selector
from trainshape.server.calls import Call
from trainshape.store.aio import AsyncDatabase, Lane
from trainshape.store.database import Session
from trainshape.store.reader import Reader
from trainshape.v1 import selection_pb2 as pb
from trainshape.wire.selection import Ask, read_ask, write_answer, write_demand, write_explanation


class SelectionService:
    def __init__(
        self,
        selector: Selector,
        database: AsyncDatabase,
        demand: DemandRecorder,
        clock: Callable[[], int],
    ) -> None:
        self._selector = selector
        self._database = database
        self._demand = demand
        self._clock = clock

    async def select_shape(self, ask: Ask, call: Call) -> pb.SelectShapeResponse:
        job, max_alternatives, max_staleness = ask
        (answer,) = await self._selector.select([job], call.request_id, max_staleness)
        return write_answer(answer, max_alternatives, call.request_id)

    async def batch_select_shapes(
        self, request: pb.BatchSelectShapesRequest, call: Call
    ) -> pb.BatchSelectShapesResponse:
        asks = [read_ask(each) for each in request.requests]
        # One revision answers them all, so the strictest bound holds.
        max_staleness = min((ask.max_staleness for ask in asks), default=0)
        jobs = [ask.job for ask in asks]
        answers = await self._selector.select(jobs, call.request_id, max_staleness)
        return pb.BatchSelectShapesResponse(
            responses=[
                write_answer(answer, ask.max_alternatives, call.request_id)
                for ask, answer in zip(asks, answers, strict=True)
            ]
        )

    async def explain_selection(
        self, request: pb.ExplainSelectionRequest, call: Call
    ) -> pb.ExplainSelectionResponse:
        ask = read_ask(request.request)
        revision = request.revision if request.HasField("revision") else None

        def work(session: Session) -> pb.ExplainSelectionResponse:
            explanation = explain(session, ask.job, revision)
            return write_explanation(explanation, ask.max_alternatives, call.request_id)

        return await self._database.run(Lane.REPORT, work)

    async def list_demand(self, request: pb.ListDemandRequest, call: Call) -> pb.ListDemandResponse:
        paging = PageRequest(request.page_size, request.page_token)

        def work(session: Session) -> pb.ListDemandResponse:
            page = list_demand(Reader(session), paging, self._clock(), request.unmet_only)
            return pb.ListDemandResponse(
                demand=[write_demand(*item) for item in page.items],
                next_page_token=page.next_token,
            )

        await self._demand.catch_up()
        return await self._database.run(Lane.REPORT, work)
