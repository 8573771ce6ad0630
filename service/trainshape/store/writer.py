"""One write: it holds the revision's lock, and saves its changes as the next revision."""

from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from trainshape.domain.accelerators import Accelerator
from trainshape.domain.changes import Change, Head
from trainshape.domain.lifecycle import Shape
from trainshape.domain.models import Model
from trainshape.domain.versions import State, Version
from trainshape.store import rows, tables
from trainshape.store.database import Session, chunks
from trainshape.store.tables import versions

_IS_OPEN = sa.text(tables.IS_OPEN)
_BULK_ROWS = 500


def lock_head(session: Session) -> Head:
    """Wait for every earlier writer. On SQLite the transaction has done so already."""
    query = sa.select(tables.head.c.revision, tables.head.c.time).with_for_update()
    return Head._make(session.execute(query).one())


class Writer:
    """Used inside `session.transaction()`. Nothing is kept until the session commits."""

    def __init__(self, session: Session, now: int) -> None:
        self._session = session
        self.before = lock_head(session)
        # Replicas' clocks differ, and a later revision must never look older.
        self.after = Head(self.before.revision + 1, max(now, self.before.time + 1))

    def load_shapes(self, shape_names: Iterable[str]) -> dict[str, Shape]:
        """Working copies of these shapes, in the order given. One that is new has no versions."""
        stored: dict[str, list[Version]] = {name: [] for name in shape_names}
        for chunk in chunks(stored):
            query = sa.select(*rows.VERSION_COLUMNS).where(_IS_OPEN, versions.c.shape.in_(chunk))
            for row in self._session.execute(query.order_by(versions.c.shape, versions.c.number)):
                stored[row.shape].append(rows.read_version(row))
        return {name: Shape(name, found, self.after) for name, found in stored.items()}

    def live_shapes_in(self, accounts: Iterable[str]) -> list[str]:
        """The accounts' shapes that have a version that is not revoked."""
        live = versions.c.state != State.REVOKED.value
        return self._shapes_where(versions.c.account, accounts, live)

    def shapes_of(self, base_models: Iterable[str]) -> list[str]:
        return self._shapes_where(versions.c.base_model, base_models, sa.true())

    def save(
        self,
        accelerators: Sequence[Accelerator],
        models: Sequence[Model],
        edited: Sequence[Version],
        changes: Sequence[Change],
        actor: str,
    ) -> None:
        """Store what changed, its events and the new revision."""
        self._replace(tables.accelerators, accelerators, map(rows.accelerator_row, accelerators))
        self._replace(tables.models, models, models)
        older = [each for each in edited if each.create_revision != self.after.revision]
        self._replace(versions, older, map(rows.version_row, edited))
        if len(edited) >= _BULK_ROWS:
            self._session.analyze(versions)
        revision, time = self.after
        self._session.insert(
            tables.events,
            (
                (revision, position, time, actor, change.action.value, change.name)
                for position, change in enumerate(changes)
            ),
        )
        self._session.execute(tables.head.update().values(revision=revision, time=time))

    def _replace(self, table: sa.Table, old: Iterable[rows.Row], new: Iterable[rows.Row]) -> None:
        """Close the rows that share their first field with one of `old`, then open `new`."""
        revision = self.after.revision
        for keys in chunks(each[0] for each in old):
            closing = table.update().where(table.c[0].in_(keys), _IS_OPEN)
            self._session.execute(closing.values(until_revision=revision))
        self._session.insert(table, ((*row, revision, tables.OPEN) for row in new))

    def _shapes_where(self, column: Any, values: Iterable[str], condition: Any) -> list[str]:
        found: set[str] = set()
        for chunk in chunks(values):
            query = sa.select(versions.c.shape).where(_IS_OPEN, column.in_(chunk), condition)
            found.update(self._session.execute(query).scalars())
        return sorted(found)
