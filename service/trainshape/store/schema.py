"""Bringing a database's schema up to date, and moving a catalog between databases."""

from importlib.resources import files

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from trainshape.data import builtin_accelerators
from trainshape.domain.errors import FailedPrecondition
from trainshape.store import rows, tables
from trainshape.store.database import Database, DatabaseUnavailable, Session
from trainshape.store.reader import read_head
from trainshape.store.writer import lock_head

# Any fixed number: replicas that start together take this advisory lock in turn.
_MIGRATION_LOCK = 0x7472_6169_6E73


def migrate(database: Database) -> tuple[str | None, str]:
    """Upgrade in one transaction, under a lock. Returns the schema's version before and after."""
    config = Config()
    location = str(files("trainshape") / "migrations")
    config.set_main_option("script_location", location.replace("%", "%%"))
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    try:
        with database.session() as session:
            if session.is_sqlite:
                # With a write-ahead log, readers never wait for a writer.
                session.execute_when_free("PRAGMA journal_mode = WAL")
            with session.transaction():
                if not session.is_sqlite:
                    session.execute(sa.text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
                before = MigrationContext.configure(session.connection).get_current_revision()
                if before is not None and before not in known:
                    raise FailedPrecondition(
                        "SCHEMA_TOO_NEW",
                        f"{database.name} has schema {before}, newer than this trainshape's "
                        f"{known[0]}; upgrade trainshape",
                    )
                config.attributes["connection"] = session.connection
                command.upgrade(config, "head")
                if before is None:
                    _seed(session)
                session.commit()
    except (DatabaseUnavailable, sa.exc.DBAPIError) as error:
        cause = error.cause if isinstance(error, DatabaseUnavailable) else error.orig
        raise FailedPrecondition(
            "DATABASE_UNUSABLE", f"can't use {database.name}: {cause}"
        ) from None
    return before, known[0]


def copy_catalog(source: Database, target: Database) -> int:
    """Copy everything, history and demand too, into an unused database. Returns the revision.

    Writes to the source wait meanwhile, so the copy shows one revision.
    """
    migrate(source)
    with source.session() as reading:
        # A mistyped path would otherwise give a backup of nothing.
        if not read_head(reading).revision:
            raise FailedPrecondition("DATABASE_EMPTY", f"{source.name} holds no catalog")
        migrate(target)
        with target.session() as writing, writing.transaction():
            if lock_head(writing).revision:
                raise FailedPrecondition(
                    "DATABASE_IN_USE", f"{target.name} holds a catalog already; use a new database"
                )
            with reading.transaction():
                revision = lock_head(reading).revision
                for table in tables.metadata.sorted_tables:
                    writing.execute(table.delete())
                    writing.insert(table, reading.execute(table.select()))
            writing.analyze(tables.versions)
            writing.commit()
    return revision


def _seed(session: Session) -> None:
    session.insert(tables.head, [(1, 0, 0)])
    accelerators = builtin_accelerators().by_type.values()
    session.insert(
        tables.accelerators,
        [(*rows.accelerator_row(each), 0, tables.OPEN) for each in accelerators],
    )
