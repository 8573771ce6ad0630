"""When only writes fail, the caller is told why, the cause is logged, and selections go on."""

import sys
from contextlib import ExitStack

import psutil
import pytest
import sqlalchemy as sa

from tests.support.catalogs import apply, refused, revision, selected, shape, version_name
from tests.support.servers import eventually
from trainshape.client import ResourceExhausted, Unavailable

MANY = [shape(f"s{number}", node_count=2) for number in range(300)]


def failures(server, kind, work="write"):
    return server.metric("trainshape_database_failures_total", work=work, kind=kind)


def causes(server, work="write"):
    return [line["cause"] for line in server.logs("database_failed") if line["work"] == work]


@pytest.fixture
def server_with(start_server):
    """A server on a SQLite catalog of one shape, whose writing connections have this pragma."""

    def start(pragma):
        first = start_server()
        apply(first.client(), shape("a"))
        first.stop()
        server = start_server(first.database)
        sa.event.listen(
            sa.Engine, "engine_connect", hook := lambda each: each.exec_driver_sql(pragma)
        )
        stack.callback(sa.event.remove, sa.Engine, "engine_connect", hook)
        return server

    with ExitStack() as stack:
        yield start


def test_a_full_sqlite_file(server_with):
    server = server_with("PRAGMA max_page_count = 1")
    client = server.client()
    for _ in range(2):
        with refused("DATABASE_FULL", "full, so nothing was written", ResourceExhausted):
            apply(client, *MANY, expected_revision=1)
    assert failures(server, "full") == 2, "the client doesn't retry"
    assert causes(server) == ["database or disk is full"]
    assert (selected(client), revision(client)) == (version_name("a"), 1)


def test_a_read_only_sqlite_file_and_the_demand_that_it_refuses(server_with):
    server = server_with("PRAGMA query_only = ON")
    client = server.client()
    with refused("DATABASE_READ_ONLY", "nothing was written", Unavailable):
        apply(client, shape("b"))
    assert selected(client) == version_name("a")
    eventually(lambda: failures(server, "read_only", "demand"))
    assert causes(server) == ["attempt to write a readonly database"]
    assert eventually(lambda: causes(server, "demand"))[0] == causes(server)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a running process")
def test_a_file_size_limit_that_is_lifted(spawn_server, tmp_path):
    server = spawn_server("--database", tmp_path / "catalog.db")
    client, process = server.client(), psutil.Process(server.process.pid)
    apply(client, shape("a"))
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (200_000, limits[1]))
    with refused("DATABASE_UNAVAILABLE", "past a quota", Unavailable):
        apply(client, *MANY)
    assert causes(server) == ["disk I/O error"]
    assert selected(client) == version_name("a")
    process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert apply(client, *MANY).revision == 2


def test_the_cause_is_logged_too_when_only_a_selections_query_fails(start_server, postgres):
    server = start_server(postgres.new_database())
    client = server.client(retries=0)
    apply(client, shape("a"))
    selected(client)
    postgres.ask("ALTER TABLE versions RENAME TO gone", server.database.rpartition("/")[2])
    with refused("DATABASE_UNAVAILABLE", kind=Unavailable):
        selected(client, max_node_count=1)
    assert '"versions" does not exist' in causes(server, "lookup")[0]


@pytest.mark.parametrize(
    ("state", "reason", "kind", "error"),
    [
        ("disk_full", "DATABASE_FULL", "full", ResourceExhausted),
        ("insufficient_privilege", "DATABASE_READ_ONLY", "read_only", Unavailable),
        ("io_error", "DATABASE_UNAVAILABLE", "disk", Unavailable),
        ("out_of_memory", "DATABASE_UNAVAILABLE", "unavailable", Unavailable),
    ],
)
def test_postgresql_refuses_a_write_halfway(postgres, start_server, state, reason, kind, error):
    """A trigger raises PostgreSQL's own code, since a test can't fill a disk."""
    server = start_server(postgres.new_database())
    client = server.client()
    apply(client, shape("a"))
    postgres.ask(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS"
        f" $$ BEGIN RAISE {state} USING MESSAGE = 'file base/16384'; END $$;"
        " CREATE TRIGGER fail BEFORE INSERT ON events EXECUTE FUNCTION fail()",
        server.database.rpartition("/")[2],
    )
    with refused(reason, kind=error) as caught:
        apply(client, shape("b", accelerator_count=1))
    assert "16384" not in caught.value.message
    assert "16384" in causes(server)[0]
    assert failures(server, kind) == 1
    assert (selected(client), revision(client)) == (version_name("a"), 1)
