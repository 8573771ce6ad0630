"""`trainshape.v1.CatalogService`."""

from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from trainshape.catalog import edits, queries
from trainshape.catalog.apply import apply_catalog
from trainshape.catalog.demand import DemandRecorder
from trainshape.catalog.follow import Follower
from trainshape.catalog.paging import PageRequest
from trainshape.catalog.transaction import Outcome, WriteOptions
from trainshape.server.calls import Call
from trainshape.store.aio import AsyncDatabase, Lane
from trainshape.store.database import Session
from trainshape.store.reader import Reader
from trainshape.telemetry.logs import Logger
from trainshape.v1 import catalog_pb2 as pb
from trainshape.v1.resources_pb2 import TrainingShapeVersion
from trainshape.wire import changes, resources

_Response = TypeVar("_Response")


class CatalogService:
    """Messages are built in the database's threads: a large one would hold the event loop."""

    def __init__(
        self,
        database: AsyncDatabase,
        follower: Follower,
        demand: DemandRecorder,
        clock: Callable[[], int],
        log: Logger,
    ) -> None:
        self._database = database
        self._follower = follower
        self._demand = demand
        self._clock = clock
        self._log = log

    async def create_version(
        self, request: pb.CreateVersionRequest, call: Call
    ) -> pb.CreateVersionResponse:
        def write(session: Session, options: WriteOptions) -> Outcome:
            snapshot = resources.read_snapshot(request.snapshot)
            return edits.create_version(session, options, request.parent, snapshot)

        return await self._write(request, call, write, changes.write_created)

    async def validate_version(
        self, request: pb.ValidateVersionRequest, call: Call
    ) -> pb.ValidateVersionResponse:
        def write(session: Session, options: WriteOptions) -> Outcome:
            evidence = resources.read_evidence(request.evidence)
            return edits.validate_version(
                session, options, request.name, evidence, request.reinstate
            )

        return await self._write(request, call, write, changes.write_validated)

    async def revoke_versions(
        self, request: pb.RevokeVersionsRequest, call: Call
    ) -> pb.RevokeVersionsResponse:
        def write(session: Session, options: WriteOptions) -> Outcome:
            return edits.revoke_versions(
                session, options, request.names, request.filter, request.reason
            )

        return await self._write(request, call, write, changes.write_revoked)

    async def apply_catalog(
        self, request: pb.ApplyCatalogRequest, call: Call
    ) -> pb.ApplyCatalogResponse:
        def write(session: Session, options: WriteOptions) -> Outcome:
            catalog = resources.read_catalog(request.catalog)
            return apply_catalog(session, options, catalog, request.prune)

        return await self._write(request, call, write, changes.write_applied)

    async def export_catalog(
        self, request: pb.ExportCatalogRequest, call: Call
    ) -> pb.ExportCatalogResponse:
        def read(reader: Reader) -> pb.ExportCatalogResponse:
            catalog = resources.write_catalog(queries.export_catalog(reader))
            return pb.ExportCatalogResponse(catalog=catalog, revision=reader.revision)

        return await self._read(read, Lane.REPORT)

    async def get_version(self, request: pb.GetVersionRequest, call: Call) -> TrainingShapeVersion:
        def read(reader: Reader) -> TrainingShapeVersion:
            return resources.write_version(queries.get_version(reader, request.name, call.caller))

        return await self._read(read)

    async def list_versions(
        self, request: pb.ListVersionsRequest, call: Call
    ) -> pb.ListVersionsResponse:
        def read(reader: Reader) -> pb.ListVersionsResponse:
            query = queries.VersionQuery(request.parent, request.filter, request.order_by)
            page = queries.list_versions(reader, query, _paging(request), call.caller)
            return pb.ListVersionsResponse(
                training_shape_versions=map(resources.write_version, page.items),
                next_page_token=page.next_token,
                revision=reader.revision,
            )

        return await self._read(read)

    async def list_accelerators(
        self, request: pb.ListAcceleratorsRequest, call: Call
    ) -> pb.ListAcceleratorsResponse:
        page = await self._read(lambda reader: queries.list_accelerators(reader, _paging(request)))
        return pb.ListAcceleratorsResponse(
            accelerators=map(resources.write_accelerator, page.items),
            next_page_token=page.next_token,
        )

    async def list_models(self, request: pb.ListModelsRequest, call: Call) -> pb.ListModelsResponse:
        paging = _paging(request)
        page = await self._read(lambda reader: queries.list_models(reader, paging, call.caller))
        return pb.ListModelsResponse(
            models=map(resources.write_model, page.items), next_page_token=page.next_token
        )

    async def get_coverage(
        self, request: pb.GetCoverageRequest, call: Call
    ) -> pb.GetCoverageResponse:
        def read(reader: Reader) -> pb.GetCoverageResponse:
            response = pb.GetCoverageResponse(revision=reader.revision)
            for cell in queries.coverage(reader, request.account):
                response.cells.add(**cell._asdict())
            return response

        return await self._read(read, Lane.REPORT)

    async def list_events(self, request: pb.ListEventsRequest, call: Call) -> pb.ListEventsResponse:
        after, paging = request.after_revision, _paging(request)
        page = await self._read(lambda reader: queries.list_events(reader, after, paging))
        return pb.ListEventsResponse(
            events=map(changes.write_event, page.items), next_page_token=page.next_token
        )

    async def watch_catalog(
        self, request: pb.WatchCatalogRequest, call: Call
    ) -> AsyncIterator[pb.WatchCatalogResponse]:
        async for revision, events, count in self._follower.watch(request.after_revision):
            yield pb.WatchCatalogResponse(
                revision=revision, events=map(changes.write_event, events), event_count=count
            )

    async def _read(
        self, read: Callable[[Reader], _Response], lane: Lane = Lane.QUERY
    ) -> _Response:
        return await self._database.run(lane, lambda session: read(Reader(session)))

    async def _write(
        self,
        request: Any,
        call: Call,
        write: Callable[[Session, WriteOptions], Outcome],
        respond: Callable[[Outcome], _Response],
    ) -> _Response:
        expected = request.expected_revision if request.HasField("expected_revision") else None

        def work(session: Session) -> _Response:
            options = WriteOptions(call.caller.name, self._clock(), expected, request.dry_run)
            outcome = write(session, options)
            if outcome.changes and not request.dry_run:
                self._log.info(
                    "catalog_changed",
                    request_id=call.request_id,
                    actor=call.caller.name,
                    revision=outcome.revision,
                    changes=len(outcome.changes),
                )
            return respond(outcome)

        if request.dry_run:
            await self._demand.catch_up()
        return await self._database.run(Lane.WRITE, work)


def _paging(request: Any) -> PageRequest:
    return PageRequest(request.page_size, request.page_token)
