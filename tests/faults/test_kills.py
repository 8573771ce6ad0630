"""`kill -9` at the worst moment: an apply has written its versions, and has not committed."""

from pathlib import Path

import psycopg
import pytest

from tests.faults.probes import (
    Connection,
    many_shapes,
    sessions_waiting_for_locks,
    sqlite_path,
    status,
)
from tests.support.catalogs import apply, revision, shape, version_name
from tests.support.servers import eventually

pytestmark = pytest.mark.slow


def test_on_postgresql(spawn_server, start_server, postgres):
    database = postgres.new_database()
    server = spawn_server("--database", database)
    apply(server.client(), shape("a"))
    with Connection(server.target) as connection, psycopg.connect(database) as blocker:
        # Events are written after versions.
        blocker.execute("LOCK TABLE events IN SHARE MODE")
        write = connection.start_apply(*many_shapes(100))
        eventually(lambda: sessions_waiting_for_locks(database))
        server.kill()
        assert status(write) == "UNAVAILABLE"

    assert_only_the_first_write_is_there(start_server(database).client())


def test_on_sqlite(spawn_server, start_server, tmp_path):
    database = f"sqlite:///{tmp_path}/catalog.db"
    server = spawn_server("--database", database)
    apply(server.client(), shape("a"))
    log = Path(f"{sqlite_path(database)}-wal")
    size = log.stat().st_size
    with Connection(server.target) as connection:
        # Many times SQLite's cache, so that pages reach the disk long before the commit.
        write = connection.start_apply(*many_shapes(20_000, trainer_image_tag="x" * 1000))
        eventually(lambda: log.stat().st_size > size + 100_000, 60)
        server.kill()
        assert status(write) == "UNAVAILABLE"

    assert_only_the_first_write_is_there(start_server(database).client())


def assert_only_the_first_write_is_there(client):
    assert [version.name for version in client.list_versions()] == [version_name("a")]
    assert {event.name for event in client.list_events()} == {version_name("a")}
    assert revision(client) == 1
    assert apply(client, shape("b")).revision == 2
