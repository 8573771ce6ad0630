"""Reading the catalog: get, list and export."""

from itertools import groupby

from trainshape.catalog.paging import Page, Pager, PageRequest
from trainshape.domain import names
from trainshape.domain.accelerators import Accelerator
from trainshape.domain.callers import Caller
from trainshape.domain.catalogs import Catalog, CatalogShape
from trainshape.domain.changes import Event
from trainshape.domain.errors import check_not_negative, invalid_request, quote
from trainshape.domain.filters import parse_filter
from trainshape.domain.lifecycle import standing_version, version_not_found
from trainshape.domain.models import Model
from trainshape.domain.versions import State, Version
from trainshape.store.reader import Cell, Listing, Reader

_LAST_POSITION = 2**31 - 1


def get_version(reader: Reader, name: str, caller: Caller) -> Version:
    version = reader.version(*names.parse_version(name, "name"))
    if version is None or not caller.may_see(version):
        raise version_not_found(name)
    return version


def context_length_of(reader: Reader, pin: str, caller: Caller) -> int | None:
    """A validated version's context length; None if the caller can see no such version."""
    name = names.parse_pin(pin, "shape")
    if name == names.shape_of(name):
        name += "/versions/latest"
    version = reader.version(*names.parse_version(name, "shape"))
    if version and version.state is State.VALIDATED and caller.may_see(version):
        return version.snapshot.max_supported_context_length
    return None


def list_versions(
    reader: Reader, parent: str, filter: str, order_by: str, page: PageRequest, caller: Caller
) -> Page[Version]:
    listing = Listing(
        *names.parse_parent(parent),
        parse_filter(filter, reader.accelerators()) if filter else None,
        caller.account,
        *_parse_order(order_by),
    )
    pager = Pager(page, "versions", parent, filter, order_by)
    return pager.page(list(reader.versions(listing, pager.after, pager.size + 1)), listing.key_of)


def list_accelerators(reader: Reader, page: PageRequest) -> Page[Accelerator]:
    pager = Pager(page, "accelerators")
    found = sorted(reader.accelerators().by_type.items())
    rest = [each for name, each in found if [name] > pager.after]
    return pager.page(rest, lambda accelerator: [accelerator.accelerator_type])


def list_models(reader: Reader, page: PageRequest, caller: Caller) -> Page[Model]:
    pager = Pager(page, "models")
    rest = [model for name, model in reader.reference().models.items() if [name] > pager.after]
    if caller.account:
        visible = reader.models_named_for(caller.account)
        rest = [model for model in rest if model.base_model in visible]
    return pager.page(rest, lambda model: [model.base_model])


def list_events(reader: Reader, after_revision: int, page: PageRequest) -> Page[Event]:
    check_not_negative("after_revision", after_revision)
    pager = Pager(page, "events", after_revision)
    revision, position = pager.after or (after_revision, _LAST_POSITION)
    return pager.page(
        reader.events(revision, position, pager.size + 1),
        lambda event: (event.revision, event.position),
    )


def coverage(reader: Reader, account: str) -> list[Cell]:
    if account:
        names.check_account(account, "account")
    return reader.coverage(account)


def export_catalog(reader: Reader) -> Catalog:
    """Snapshots are as they were written, so applying the result makes no new version."""
    shapes = []
    for shape, versions in groupby(reader.versions(Listing()), lambda version: version.shape):
        reader.session.raise_if_abandoned()
        if version := standing_version(list(versions)):
            shapes.append(CatalogShape(shape, version.public, version.snapshot, version.evidence))
    shapes.sort(key=lambda shape: shape.name)
    reference = reader.reference()
    accelerators = list(reference.accelerators.stated.values())
    return Catalog(accelerators, list(reference.models.values()), shapes)


def _parse_order(order_by: str) -> tuple[bool, bool]:
    """Whether the order is by age, and whether it descends."""
    field, *direction = order_by.lower().split() or ["name"]
    if field not in ("name", "create_time") or direction not in ([], ["asc"], ["desc"]):
        raise invalid_request(
            f"order_by {quote(order_by)} is not name or create_time, with or without desc"
        )
    return field == "create_time", direction == ["desc"]
