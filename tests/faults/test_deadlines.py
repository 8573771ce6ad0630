"""A call whose caller has left commits nothing, and leaves nothing behind."""

import threading
import time

import pytest

from tests.faults.probes import Connection, sessions_waiting_for_locks, status, writes_held_up
from tests.support.catalogs import apply, shape, version_name
from tests.support.servers import eventually
from trainshape.v1.catalog_pb2 import ExportCatalogRequest
from trainshape.wire import resources

pytestmark = pytest.mark.slow


def ended_calls(server, method):
    codes = ("DEADLINE_EXCEEDED", "CANCELLED")
    return sum(server.metric("trainshape_calls_total", method=method, code=each) for each in codes)


def test_a_write_whose_deadline_passed_while_it_waited_commits_nothing(server, client):
    with Connection(server.target) as connection, writes_held_up(server.database):
        assert connection.health() == "SERVING"
        # The first waits for the database's lock, and the second for the first.
        writes = [connection.start_apply(shape(name), timeout=1) for name in "ab"]
        assert [status(write) for write in writes] == ["DEADLINE_EXCEEDED"] * 2
        eventually(lambda: ended_calls(server, "ApplyCatalog") == 2)

    assert apply(client, shape("c")).revision == 1
    assert [version.name for version in client.list_versions()] == [version_name("c")]


def test_a_write_that_gave_up_leaves_no_session_waiting(start_server, postgres):
    """Such sessions would add up to max_connections, and then selections would fail too."""
    server = start_server(postgres.new_database())
    with Connection(server.target) as connection, writes_held_up(server.database):
        write = connection.start_apply(shape("a"))
        eventually(lambda: sessions_waiting_for_locks(server.database))
        write.cancel()
        eventually(lambda: not sessions_waiting_for_locks(server.database))


def test_an_abandoned_export_fails_no_other_call(start_server, postgres, monkeypatch):
    """Its connection is cut while no statement runs on it, and must not be used again."""
    building, finish = threading.Event(), threading.Event()
    write_catalog = resources.write_catalog

    def write_slowly(catalog):
        building.set()
        finish.wait(60)
        return write_catalog(catalog)

    monkeypatch.setattr(resources, "write_catalog", write_slowly)
    server = start_server(postgres.new_database())
    apply(server.client(), shape("a"))
    with Connection(server.target) as connection:
        export = connection.catalog.ExportCatalog.future(ExportCatalogRequest())
        assert building.wait(60)
        export.cancel()
        eventually(lambda: ended_calls(server, "ExportCatalog"))
        time.sleep(1.5)  # The server cuts a connection a second after its caller left.
        finish.set()
        assert {status(connection.start_select()) for _ in range(100)} == {"OK"}
    assert not server.logs("database_lost")
