"""Callers share a server fairly, and what it sheds is refused and counted."""

import asyncio
import contextvars
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from benchmarks.driver import Driver
from benchmarks.rig import counted
from tests.faults.probes import Connection, children, status, suspended
from tests.support.catalogs import MODEL, apply, selected, shape, version_name
from tests.support.servers import eventually
from trainshape.client import ResourceExhausted
from trainshape.domain.callers import Caller, Role
from trainshape.server.access.tokens import new_token
from trainshape.server.admission.limits import ConcurrencyLimit
from trainshape.server.admission.queues import FairQueue, FairSemaphore, current_caller
from trainshape.v1.selection_pb2 import SelectShapeRequest

REQUEST = SelectShapeRequest(base_model=MODEL).SerializeToString()


def as_caller(name, function, *arguments):
    context = contextvars.copy_context()
    context.run(current_caller.set, name)
    return context.run(function, *arguments)


def test_a_full_limit_still_admits_callers_up_to_an_equal_share_and_twice_its_size():
    limit = ConcurrencyLimit("calls", 12)

    def admitted(name):
        before = limit.active
        with suppress(ResourceExhausted):
            for _ in range(100):
                as_caller(name, limit.__enter__)
        return limit.active - before

    assert list(map(admitted, "abcde")) == [12, 6, 4, 2, 0]
    for _ in range(8):
        as_caller("a", limit.__exit__)
    assert list(map(admitted, "ae")) == [0, 3]


def test_lines_take_turns_and_the_longest_bears_the_refusals(loop):
    async def run():
        queue = FairQueue()
        turns = [queue.join(caller) for caller in "aaaaaabbc"]
        turns[1].cancel()
        turns[6].cancel()
        queue.fail_longest(3, TimeoutError)
        assert "".join(iter(queue.wake_next, None)) == "abcaa"
        assert [type(turns[at].exception()) for at in (0, 2)] == [TimeoutError] * 2
        queue.join("d").cancel()
        await asyncio.sleep(0)
        assert len(queue) == 0

    loop.run(run())


def test_a_slot_is_kept_for_another_caller_and_none_is_lost_to_a_cancellation(loop):
    async def run():
        semaphore, holders = FairSemaphore(3), []

        async def hold():
            async with semaphore.slot():
                holders.append(current_caller.get())
                await asyncio.Event().wait()

        async def settle():
            for _ in range(5):
                await asyncio.sleep(0)

        # Cancelled while waiting, when just given a slot, and while holding one.
        for passes in range(4):
            tasks = [as_caller(name, asyncio.create_task, hold()) for name in "aaaabc"]
            await settle()
            assert holders == ["a", "a", "b"]
            tasks[4].cancel()
            for _ in range(passes):
                await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            holders.clear()

    loop.run(run())


def test_open_watches_take_nothing_from_the_calls_on_their_connection(start_server):
    server = start_server(max_pending=1, max_watches=300)
    client = server.client(retries=0)
    apply(client, shape("a"))
    with Connection(server.target) as connection:
        watches = [connection.watch() for _ in range(300)]
        assert {next(watch).revision for watch in watches} == {1}
        assert status(connection.watch()) == "RESOURCE_EXHAUSTED"
        assert {status(connection.start_select()) for _ in range(10)} == {"OK"}


@pytest.fixture
def shared(spawn_server, tmp_path):
    """A server, and the tokens of its readers: two of the account `loud`, and one of `quiet`."""
    callers = [Caller("editor", Role.EDITOR)]
    callers += [Caller(name, Role.READER, name.rstrip("2")) for name in ("loud", "loud2", "quiet")]
    made = {caller.name: new_token(caller) for caller in callers}
    (tmp_path / "tokens.yaml").write_text("".join(entry for _, entry in made.values()))
    server = spawn_server("--tokens", "tokens.yaml", "--metrics-listen", "127.0.0.1:0")
    apply(server.client(token=made["editor"][0]), shape("a"))
    return server, {name: token for name, (token, _) in made.items()}


def test_a_flood_is_served_or_refused_and_counted_and_a_quiet_caller_goes_first(shared):
    server, tokens = shared
    quiet, calls = server.client(token=tokens["quiet"], retries=0, timeout=60), 6000
    with (
        Driver(server.target, {"authorization": f"Bearer {tokens['loud']}"}) as driver,
        ThreadPoolExecutor(1) as thread,
    ):
        flooding = thread.submit(driver.closed_loop, itertools.repeat(REQUEST, calls), 60, calls)
        eventually(lambda: counted(server)["RESOURCE_EXHAUSTED"] > 40, 60)
        asked = 0
        while counted(server).total() < calls - 1500:
            assert selected(quiet) == version_name("a")
            asked += 1
        flood = flooding.result()

    assert flood.calls == calls
    refused = len(flood.failure_latencies)
    assert counted(server) == {"OK": calls - refused + asked, "RESOURCE_EXHAUSTED": refused}
    assert refused < calls / 10
    # Behind the 1,640 calls that the flood's connection holds, it would have had three answers.
    assert asked > 6


def test_one_accounts_large_plans_leave_room_for_anothers(shared):
    server, tokens = shared

    def plan(name):
        client = server.client(token=tokens[name], retries=0)
        try:
            client.plan_batches(sample_lengths=[200] * 5000, token_budget=4096)
        except ResourceExhausted as error:
            return error.reason
        return "OK"

    with ThreadPoolExecutor(24) as threads:
        eventually(lambda: set(threads.map(plan, ["loud"] * 4)) and len(children(server)) == 2, 60)
        with suspended(children(server)):
            plans = [threads.submit(plan, name) for name in ["loud", "loud2"] * 12]
            eventually(lambda: sum(each.done() for each in plans) == 8)
            assert plan("quiet") == "OK"
        assert Counter(each.result() for each in plans) == {"OK": 16, "OVERLOADED": 8}
    assert counted(server, "PlanBatches")["RESOURCE_EXHAUSTED"] == 8


def test_a_burst_from_grpcs_own_client_loses_no_call(spawn_server):
    server = spawn_server("--metrics-listen", "127.0.0.1:0")
    apply(server.client(), shape("a"))
    with Connection(server.target) as connection:
        assert status(connection.start_select()) == "OK"
        with suspended([psutil.Process(server.process.pid)]):
            calls = [connection.start_select() for _ in range(3000)]
        statuses = Counter(map(status, calls))
    assert set(statuses) == {"OK", "RESOURCE_EXHAUSTED"}
    assert counted(server) == statuses + Counter(["OK"])
