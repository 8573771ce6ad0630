"""Too many calls, huge plans and slow watchers. benchmarks/ measures what they cost in speed."""

from collections import Counter

import psutil
import pytest

from tests.faults.probes import (
    Connection,
    children,
    has_ended,
    many_shapes,
    status,
    suspended,
    writes_held_up,
)
from tests.support.catalogs import apply, revision, selected, shape, version_name
from tests.support.servers import ServerProcess, eventually

pytestmark = pytest.mark.slow

MAX_PENDING = 16
HUGE = 1_000_000
"""Samples in a plan that takes far longer than a test needs to catch its process."""


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('load')}/catalog.db"


@pytest.fixture(scope="module")
def server(tmp_path_factory, database):
    log = tmp_path_factory.mktemp("load") / "server.log"
    server = ServerProcess(log, "--database", database, "--max-pending", MAX_PENDING)
    try:
        apply(server.client(), shape("a"))
        yield server
    finally:
        exit_status = server.stop()
    assert exit_status == 0, "something that these tests did kept the server from a clean stop"


@pytest.fixture
def connection(server):
    with Connection(server.target) as connection:
        yield connection


def test_a_flood_of_selections_is_answered_or_refused(server, connection):
    assert status(connection.start_select()) == "OK"
    # One Python thread can't send faster than the server answers, so the calls are saved up.
    with suspended([psutil.Process(server.process.pid)]):
        calls = [connection.start_select() for _ in range(500)]

    assert {status(call) for call in calls} == {"OK", "RESOURCE_EXHAUSTED"}
    answers = {call.result().version.name for call in calls if status(call) == "OK"}
    assert answers == {version_name("a")}
    assert status(connection.start_select()) == "OK"


def test_the_excess_is_refused_without_waiting_and_changes_nothing(client, connection, database):
    before = revision(client)
    with writes_held_up(database):
        writes = [connection.start_apply(each) for each in many_shapes(100)]
        eventually(lambda: sum(write.done() for write in writes) >= len(writes) - MAX_PENDING)
        assert status(connection.start_select()) == "OK"

    statuses = Counter(map(status, writes))
    assert set(statuses) == {"OK", "RESOURCE_EXHAUSTED"}
    assert revision(client) == before + statuses["OK"]


def planners_frozen(server):
    """A plan that takes as long as the test likes."""
    return suspended(eventually(lambda: children(server)))


def test_selections_go_on_during_a_huge_plan(server, client, connection):
    plan = connection.start_plan(HUGE)
    with planners_frozen(server):
        assert {selected(client) for _ in range(50)} == {version_name("a")}
        assert not plan.done()
    assert sum(len(batch.samples) for batch in plan.result().batches) == HUGE


def test_a_planner_that_is_killed_is_replaced(server, connection):
    assert status(connection.start_plan(10_000)) == "OK"
    with planners_frozen(server) as planners:
        plan = connection.start_plan(100_000)
        assert status(connection.start_select()) == "OK"
        for planner in planners:
            planner.kill()
        eventually(lambda: all(map(has_ended, planners)))

    assert sum(len(batch.samples) for batch in plan.result().batches) == 100_000


def test_a_deadline_ends_a_plan(server, connection):
    assert status(connection.start_plan(10_000)) == "OK"
    with planners_frozen(server) as planners:
        assert status(connection.start_plan(100_000, timeout=2)) == "DEADLINE_EXCEEDED"
        eventually(lambda: any(map(has_ended, planners)))

    assert status(connection.start_plan(10_000)) == "OK"


def test_a_watcher_that_stops_reading_holds_up_nobody_and_misses_nothing(server, client):
    start = revision(client)
    with Connection(server.target, window_bytes=1024) as slow, Connection(server.target) as quick:
        stalled = [slow.watch(start) for _ in range(2 * MAX_PENDING)]
        following = quick.watch(start)
        for number in range(1, 6):
            apply(client, *many_shapes(200, trainer_image_tag=str(number)))
            assert next(following).revision == start + number
            assert selected(client) == version_name("a")

        for watch in stalled:
            assert [next(watch).revision - start for _ in range(5)] == [1, 2, 3, 4, 5]


def test_abandoned_plans_leave_no_thread_descriptor_or_process_and_no_slow_stop(spawn_server):
    server = spawn_server()
    process = psutil.Process(server.process.pid)
    with Connection(server.target) as connection:

        def idle_planner():
            assert status(connection.start_plan(10_000)) == "OK"
            (planner,) = children(server)
            return planner

        def abandon_halfway_through_the_request():
            planner = idle_planner()
            planner.suspend()
            assert status(connection.start_plan(200_000, timeout=3)) == "DEADLINE_EXCEEDED"
            eventually(lambda: not planner.is_running())

        def abandon_halfway_through_the_answer():
            planner = idle_planner()
            before = planner.io_counters()
            plan = connection.start_plan(HUGE)
            size = HUGE // 1000 * (127 + 2 * 873)  # Lengths of up to 127 take one byte, others two.
            eventually(lambda: planner.io_counters().read_chars > before.read_chars + size)
            with suspended([process]):
                # The answer is far larger than a pipe holds, so only its start gets out.
                eventually(lambda: planner.io_counters().write_chars > before.write_chars, 120)
                planner.suspend()
            plan.cancel()
            eventually(lambda: not planner.is_running())

        abandon_halfway_through_the_request()
        threads, descriptors = process.num_threads(), process.num_fds()
        abandon_halfway_through_the_answer()
        abandon_halfway_through_the_request()
        for _ in range(15):
            assert status(connection.start_plan(HUGE, timeout=0.15)) == "DEADLINE_EXCEEDED"
        eventually(lambda: not children(server))
        eventually(lambda: process.num_fds() <= descriptors)
        # Pools of threads, gRPC's too, may grow a little.
        assert process.num_threads() < threads + 10
    server.process.terminate()
    assert server.process.wait(20) == 0
