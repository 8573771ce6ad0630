"""When calls are kept waiting for their turn. The test stands in for gRPC, pass by pass."""

import asyncio
import math

import pytest

from trainshape.server.admission.limits import ConcurrencyLimit
from trainshape.server.admission.turns import Turns


@pytest.fixture(autouse=True)
def poll_by_passes(monkeypatch):
    """How many calls come during a timed poll would depend on the machine."""
    monkeypatch.setattr("trainshape.server.admission.turns._POLL_SECONDS", 0)


async def longest_queue(calls, passes_between, *, one_gives_up=False):
    turns, longest = Turns(ConcurrencyLimit("calls", 10_000)), 0
    for _ in range(calls):
        turns.expect()
        for _ in range(passes_between):
            await asyncio.sleep(0)
        turn = turns.take(is_large=False)
        if turn and one_gives_up:
            turn.cancel()
            one_gives_up = False
        longest = max(longest, turns.waiting)
    return longest


def test_calls_that_come_steadily_are_not_held_for_more():
    assert asyncio.run(longest_queue(1000, passes_between=40)) == 1


def test_calls_that_come_back_to_back_are_queued():
    assert asyncio.run(longest_queue(1000, passes_between=4)) > 64


def test_the_queue_is_kept_short_once_a_caller_gives_up(monkeypatch):
    monkeypatch.setattr("trainshape.server.admission.turns._SHORT_QUEUE_SECONDS", math.inf)
    assert asyncio.run(longest_queue(2000, passes_between=4)) > 1000
    assert asyncio.run(longest_queue(2000, passes_between=4, one_gives_up=True)) < 300


def test_the_queue_may_grow_again_when_nobody_has_given_up_for_a_while(monkeypatch):
    monkeypatch.setattr("trainshape.server.admission.turns._SHORT_QUEUE_SECONDS", 0)
    assert asyncio.run(longest_queue(2000, passes_between=4, one_gives_up=True)) > 1000
