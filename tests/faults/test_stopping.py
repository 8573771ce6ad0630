"""SIGTERM."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from tests.faults.probes import Connection, children, has_ended, many_shapes, status, writes_held_up
from tests.support.catalogs import apply, revision, selected, shape, version_name
from tests.support.servers import eventually
from trainshape.client import TrainshapeError


def test_calls_in_flight_finish_and_open_watches_do_not_hold_up_the_exit(
    spawn_server, start_server, new_database
):
    database = new_database()
    # Longer than the test waits for the exit.
    server = spawn_server("--database", database, "--drain-seconds", 600)
    apply(server.client(), shape("a"), *many_shapes(200))
    apply(server.client(), *many_shapes(200, trainer_image_tag="2"))
    with Connection(server.target) as connection, Connection(server.target, 1024) as slow:
        health = connection.checks.Watch(HealthCheckRequest(), timeout=60)
        assert next(health).status == HealthCheckResponse.SERVING
        watch, _never_read = connection.watch(1), slow.watch()
        assert next(watch).revision == 2
        with writes_held_up(database):
            write, plan = connection.start_apply(shape("b")), connection.start_plan(10_000)
            planners = eventually(lambda: children(server))
            server.process.terminate()

            assert next(health).status == HealthCheckResponse.NOT_SERVING
            with pytest.raises(grpc.RpcError):
                next(watch)
            assert status(watch) == "UNAVAILABLE"
            eventually(lambda: status(connection.start_select()) == "UNAVAILABLE")
            assert not write.done()

        assert (status(write), status(plan)) == ("OK", "OK")
        assert server.process.wait(60) == 0
    eventually(lambda: all(map(has_ended, planners)))
    assert revision(start_server(database).client()) == 3


def test_a_call_that_outlasts_the_drain_is_ended_and_commits_nothing(
    spawn_server, start_server, new_database
):
    database = new_database()
    server = spawn_server("--database", database, "--drain-seconds", 0.2)
    with Connection(server.target) as connection, writes_held_up(database):
        write = connection.start_apply(shape("a"))
        assert status(connection.start_select()) == "NOT_FOUND"
        server.process.terminate()

        assert status(write) == "UNAVAILABLE"
        assert server.process.wait(20) == 0
    assert revision(start_server(database).client()) == 0


def test_a_stop_under_load_gives_only_errors_that_clients_retry(spawn_server):
    server = spawn_server()
    client = server.client(retries=0)
    apply(client, shape("a"))
    answers, lock = Counter(), threading.Lock()

    def select_until_refused(_caller):
        try:
            while True:
                name = selected(client)
                with lock:
                    answers[name] += 1
        except TrainshapeError as error:
            return error.code

    with ThreadPoolExecutor(32) as threads:
        endings = threads.map(select_until_refused, range(32))
        try:
            eventually(lambda: answers[version_name("a")] > 300)
        finally:
            server.process.terminate()
        assert set(endings) == {"UNAVAILABLE"}
    assert server.process.wait(60) == 0
