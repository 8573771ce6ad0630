"""PostgreSQL stops or freezes under a running server."""

import time
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest

from tests.faults.probes import Connection, status
from tests.support.catalogs import MODEL, apply, refused, shape, version_name
from tests.support.servers import eventually
from trainshape.client import Unavailable
from trainshape.v1 import catalog_pb2, selection_pb2


@contextmanager
def stopped(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


def frozen(postgres):
    return postgres.frozen()


@pytest.fixture
def server(spawn_server, own_postgres):
    server = spawn_server("--database", own_postgres.new_database())
    apply(server.client(), shape("a"))
    return server


def start_every_kind_of_call(connection):
    catalog, selection = connection.catalog, connection.selection
    explain = selection_pb2.ExplainSelectionRequest(request={"base_model": MODEL})
    return {
        "a selection made before": connection.start_select(),
        "a new selection": connection.start_select(max_seq_len=100),
        "a miss": connection.start_select("acme/unknown"),
        "a miss that may be stale": connection.start_select(
            "acme/unknown", max_staleness=timedelta(hours=1)
        ),
        "a write": connection.start_apply(shape("a")),
        "a write behind it": connection.start_apply(shape("a")),
        "a dry run": connection.start_apply(shape("b"), dry_run=True),
        "a list": catalog.ListVersions.future(catalog_pb2.ListVersionsRequest(), timeout=60),
        "an export": catalog.ExportCatalog.future(catalog_pb2.ExportCatalogRequest(), timeout=60),
        "an explanation": selection.ExplainSelection.future(explain, timeout=60),
    }


@pytest.mark.parametrize("outage", [stopped, frozen])
def test_calls_are_unavailable_within_5_seconds_and_service_resumes(server, own_postgres, outage):
    client = server.client(retries=0)
    watch = client.watch_catalog(timeout=120)
    assert next(watch).revision == 1
    with Connection(server.target) as connection:
        before = start_every_kind_of_call(connection)
        assert {status(call) for call in before.values()} == {"OK", "NOT_FOUND"}

        with outage(own_postgres):
            started = time.monotonic()
            calls = start_every_kind_of_call(connection)
            statuses = {name: status(call) for name, call in calls.items()}
            assert time.monotonic() - started < 5
            assert statuses == dict.fromkeys(calls, "UNAVAILABLE")
            eventually(lambda: connection.health() == "NOT_SERVING")
            assert connection.health("liveness") == "SERVING"

            answer = client.select_shape(base_model=MODEL, max_staleness=timedelta(hours=1))
            assert (answer.version.name, answer.stale) == (version_name("a"), True)
            age = timedelta(seconds=time.monotonic() - started)
            with refused("DATABASE_UNAVAILABLE", kind=Unavailable):
                client.select_shape(base_model=MODEL, max_staleness=age / 2)

        eventually(lambda: connection.health() == "SERVING")
    # With its usual retries: a connection from before the outage may fail one call more.
    client = server.client()
    assert apply(client, shape("b", accelerator_count=1), expected_revision=1).revision == 2
    answer = client.select_shape(base_model=MODEL)
    assert (answer.version.name, answer.stale) == (version_name("b"), False)
    assert next(watch).revision == 2
    assert server.logs("database_lost")
    assert server.logs("database_back")


def test_a_long_freeze_collects_no_threads_and_does_not_hold_up_a_stop(server, own_postgres):
    process = psutil.Process(server.process.pid)
    with Connection(server.target) as connection:

        def fail_many_calls():
            calls = [start_every_kind_of_call(connection).values() for _ in range(5)]
            assert {status(call) for some in calls for call in some} == {"UNAVAILABLE"}

        assert status(connection.start_select()) == "OK"
        with own_postgres.frozen():
            fail_many_calls()
            threads, files = process.num_threads(), process.num_fds()
            fail_many_calls()
            # Pools may still be growing to their sizes; a leak would add one for each of 50 calls.
            assert process.num_threads() < threads + 10
            assert process.num_fds() < files + 10
            # A server joins its threads before it exits, so none is stuck on the database.
            assert server.stop() == 0
