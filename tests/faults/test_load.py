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

        def abandon_a_plan(when_stuck_in):
            assert status(connection.start_plan(10_000)) == "OK"
            (planner,) = children(server)
            if when_stuck_in == "request":
                planner.suspend()
                plan = connection.start_plan(HUGE, timeout=2)
            else:
                written = planner.io_counters().write_chars
                plan = connection.start_plan(HUGE)
                while planner.io_counters().write_chars == written:
                    pass
                # Its answer has begun, and is far larger than a pipe holds.
                planner.suspend()
                plan.cancel()
            if status(plan) == "OK":
                planner.resume()  # On a busy machine, it may get all of its answer out first.
            else:
                eventually(lambda: not planner.is_running())

        def holds():
            ours = [each for each in process.threads() if each.id not in at_start]
            return len(ours), process.num_fds()

        at_start = {each.id for each in process.threads()}
        abandon_a_plan("request")
        descriptors = holds()[1]
        for stage in ("request", "answer") * 2:
            abandon_a_plan(stage)
        for _ in range(15):
            assert status(connection.start_plan(HUGE, timeout=0.15)) == "DEADLINE_EXCEEDED"
        eventually(lambda: not children(server))
        eventually(lambda: holds()[1] <= descriptors)
        assert holds()[0] < 10
    server.process.terminate()
    assert server.process.wait(20) == 0
