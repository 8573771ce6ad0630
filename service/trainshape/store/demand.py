"""The jobs that callers asked for. They are no part of the catalog, and have no revision."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from trainshape.domain.jobs import Demand, Job
from trainshape.store.database import Session, chunks
from trainshape.store.tables import demand

_BY_CALLS = (demand.c.calls, demand.c.last_time, demand.c.id)
# Replicas that add to the same rows in different orders would deadlock.
_DEMAND_LOCK = 0x7472_6169_6E64
_COMPATIBLE_FINE_TUNE = "stated_parent <> '' AND allow_compatible"
_ADD_TO_EXISTING = (
    "ON CONFLICT (id) DO UPDATE SET calls = demand.calls + excluded.calls,"
    " last_time = excluded.last_time"
)
# One statement for a whole batch: the PostgreSQL driver takes longer over a row than the server.
_POSTGRES_UPSERT = sa.text(
    "INSERT INTO demand SELECT (r->>0)::bigint, r->>1, r->>2, r->>3, r->>4, (r->>5)::boolean,"
    " (r->>6)::bigint, (r->>7)::bigint FROM json_array_elements(CAST(:rows AS json)) AS r "
    + _ADD_TO_EXISTING
)


def record_demand(session: Session, calls: Mapping[Job, int], now: int, keep: int) -> None:
    """Add to the counts. Past `keep` jobs, the least asked for go, the oldest first."""
    found = [_row(job, count, now) for job, count in calls.items()]
    with session.transaction(lock=_DEMAND_LOCK):
        if session.is_sqlite:
            holes = ", ".join("?" * len(demand.columns))
            session.execute_many(f"INSERT INTO demand VALUES ({holes}) {_ADD_TO_EXISTING}", found)
        else:
            session.execute(_POSTGRES_UPSERT, {"rows": msgspec.json.encode(found).decode()})
        total = session.execute(sa.select(sa.func.count()).select_from(demand)).scalar_one()
        if total > keep:
            rarest = sa.select(demand.c.id).order_by(*_BY_CALLS).limit(total - keep)
            session.execute(demand.delete().where(demand.c.id.in_(rarest)))
        session.commit()


def forget_demand(session: Session, before: int) -> None:
    with session.transaction(lock=_DEMAND_LOCK):
        session.execute(demand.delete().where(demand.c.last_time < before))
        session.commit()


def list_demand(
    session: Session, since: int, after: Sequence[int], limit: int
) -> list[tuple[list[int], Demand]]:
    """Jobs asked for since then, most frequent first, each with its key for `after`."""
    query = demand.select().where(demand.c.last_time >= since)
    if after:
        query = query.where(sa.tuple_(*_BY_CALLS) < tuple(after))
    query = query.order_by(*(column.desc() for column in _BY_CALLS)).limit(limit)
    return [([row.calls, row.last_time, row.id], _read(row)) for row in session.execute(query)]


def demand_for(
    session: Session,
    since: int,
    *,
    models: Collection[str],
    compatible_models: Collection[str],
    model_types: Collection[str],
) -> list[Demand]:
    """Jobs for `models` or for their own fine-tunes of them, and jobs that allow compatible
    shapes and are for (or derive from) `compatible_models`, or state one of `model_types`."""
    searches: list[tuple[Any, Iterable[str], Any]] = [
        (demand.c.base_model, models, sa.true()),
        (demand.c.stated_parent, models, sa.text("stated_parent <> ''")),
        (demand.c.base_model, compatible_models, demand.c.allow_compatible == sa.true()),
        (demand.c.stated_parent, compatible_models, sa.text(_COMPATIBLE_FINE_TUNE)),
        (demand.c.stated_model_type, model_types, sa.text("stated_model_type <> ''")),
    ]
    found = {
        row.id: row
        for column, values, condition in searches
        for chunk in chunks(values)
        for row in session.execute(demand.select().where(column.in_(chunk), condition))
        if row.last_time >= since
    }
    ordered = sorted(found.values(), key=lambda row: (-row.calls, row.job))
    return [_read(row) for row in ordered]


def _row(job: Job, calls: int, now: int) -> Sequence[Any]:
    text = job.to_json()
    key = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
    parent = job.model.derived_from if job.model else ""
    model_type = job.model.model_type if job.model and job.allow_compatible else ""
    return key, text, job.base_model, parent, model_type, job.allow_compatible, calls, now


def _read(row: Any) -> Demand:
    return Demand(Job.from_json(row.job), row.calls, row.last_time)
