"""`list`, `show`, `events` and `demand`: reading the catalog."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from trainshape.cli import describe
from trainshape.cli.options import MAX_INT64, Connection, number_option
from trainshape.cli.output import JsonFlag, print_columns, print_json, progress
from trainshape.domain import names
from trainshape.domain.errors import plain
from trainshape.v1 import catalog_pb2 as pb
from trainshape.v1.selection_pb2 import ListDemandRequest

if TYPE_CHECKING:
    from trainshape.client import Client

_PAGE_SIZE = 1000

Limit = Annotated[int, number_option(help="List at most this many; 0 lists all.")]


def list_versions(
    connection: Connection,
    parent: Annotated[
        str, typer.Argument(help="accounts/ACCOUNT/trainingShapes/SHAPE, with - for any.")
    ] = "",
    filter: Annotated[str, typer.Option(help="Such as 'snapshot.node_count<=2'.")] = "",
    order_by: Annotated[str, typer.Option(help="name or create_time, and perhaps desc.")] = "",
    limit: Limit = 0,
    as_json: JsonFlag = False,
) -> None:
    """List versions.

    Example: trainshape list --filter 'snapshot.accelerator_type=B200 AND latest_validated=true'
    """
    request = pb.ListVersionsRequest(parent=parent, filter=filter, order_by=order_by)
    with connection.client() as client:
        listed = _all_pages(client, request, limit)
    if as_json:
        print_json(listed)
        return
    rows = [
        (
            version.snapshot.base_model,
            *describe.snapshot_cells(version.snapshot),
            describe.standing(version),
            version.name,
        )
        for version in listed.training_shape_versions
    ]
    _print_listing(("MODEL", *describe.SNAPSHOT_HEADERS, "STATE", "VERSION"), rows, listed)


def show(
    connection: Connection,
    name: Annotated[str, typer.Argument(help="A version, or a shape for its latest validated.")],
    as_json: JsonFlag = False,
) -> None:
    """Show one version.

    Example: trainshape show accounts/acme/trainingShapes/qwen3-8b/versions/2
    """
    with connection.client() as client:
        is_shape = name == names.shape_of(name)
        version = client.get_version(name=f"{name}/versions/latest" if is_shape else name)
    if as_json:
        print_json(version)
        return
    describe.print_version(
        version,
        [
            ("note", version.evidence.note),
            ("state", describe.standing(version)),
            ("revoked because", version.revoke_reason),
            ("visible to", "every account" if version.public else names.account_of(version.name)),
            ("created", _time(version.create_time)),
            ("digest", version.digest),
        ],
    )


def events(
    connection: Connection,
    after_revision: Annotated[
        int, number_option(maximum=MAX_INT64, help="Start past this revision.")
    ] = 0,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep printing; with --json, a revision a line.")
    ] = False,
    limit: Limit = 0,
    as_json: JsonFlag = False,
) -> None:
    """Show who changed what, oldest first.

    Example: trainshape events --after-revision 1 --follow
    """
    if follow and limit:
        raise typer.BadParameter("--limit doesn't go with --follow")
    with connection.client() as client:
        if follow:
            _follow(client, after_revision, as_json)
            return
        listed = _all_pages(client, pb.ListEventsRequest(after_revision=after_revision), limit)
    if as_json:
        print_json(listed)
        return
    rows = [_event_cells(event) for event in listed.events]
    _print_listing(("REVISION", "TIME", "ACTOR", "ACTION", "NAME"), rows, listed)


def demand(
    connection: Connection,
    unmet_only: Annotated[
        bool, typer.Option("--unmet-only", help="Only what today's catalog can't meet.")
    ] = False,
    limit: Limit = 50,
    as_json: JsonFlag = False,
) -> None:
    """List what callers asked for in the last 30 days. The unmet say what to validate next.

    Example: trainshape demand --unmet-only
    """
    with connection.client() as client:
        listed = _all_pages(client, ListDemandRequest(unmet_only=unmet_only), limit)
    if as_json:
        print_json(listed)
        return
    rows = [
        (
            f"{each.count:,}",
            "yes" if each.met else "NO",
            _time(each.last_time),
            describe.describe_request(each.request),
        )
        for each in listed.demand
    ]
    _print_listing(("CALLS", "MET", "LAST", "REQUEST"), rows, listed)


def _all_pages(client: "Client", request: Any, limit: int) -> Any:
    """One response with the items of every page. It has a token if `limit` cut it short."""
    from trainshape.client.rpcs import items_of

    whole: Any = None
    with progress("Listing"):
        while whole is None or whole.next_page_token:
            listed = len(items_of(whole)) if whole else 0
            if limit and listed >= limit:
                break
            request.page_size = min(limit - listed, _PAGE_SIZE) if limit else _PAGE_SIZE
            page = next(client.pages(request))
            whole = whole or type(page)()
            whole.MergeFrom(page)
            whole.next_page_token = request.page_token = page.next_page_token
    return whole


def _print_listing(headers: tuple[str, ...], rows: list[Any], listed: Any) -> None:
    if rows:
        print_columns([headers, *rows])
    else:
        typer.echo("Nothing to list.", err=True)
    if listed.next_page_token:
        typer.echo("There may be more; --limit 0 lists all.", err=True)


def _follow(client: "Client", after_revision: int, as_json: bool) -> None:
    # A watch waits out any outage, so a wrong address would look like a quiet catalog.
    next(client.list_events(after_revision=after_revision, page_size=1), None)
    for message in client.watch_catalog(after_revision=after_revision):
        if message.event_count > len(message.events):
            rest = client.list_events(after_revision=message.revision - 1, page_size=_PAGE_SIZE)
            message.events.extend(islice(rest, len(message.events), message.event_count))
        if as_json:
            print_json(message, indent=None)
        else:
            lines = (plain("  ".join(_event_cells(event))) for event in message.events)
            print(*lines, sep="\n", flush=True)


def _event_cells(event: pb.Event) -> tuple[str, ...]:
    action = pb.Action.Name(event.action).lower()
    return str(event.revision), _time(event.time), event.actor, action, event.name


def _time(timestamp: Timestamp) -> str:
    return timestamp.ToDatetime().isoformat(timespec="seconds") + "Z"
