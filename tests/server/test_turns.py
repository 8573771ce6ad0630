"""When calls are kept waiting for their turn. The test stands in for gRPC, pass by pass."""

import asyncio

from trainshape.server.admission.limits import ConcurrencyLimit
from trainshape.server.admission.turns import Turns


async def longest_queue(calls, passes_between):
    turns, longest = Turns(ConcurrencyLimit("calls", 1000)), 0
    for _ in range(calls):
        turns.expect()
        for _ in range(passes_between):
            await asyncio.sleep(0)
        turns.take(is_large=False)
        longest = max(longest, turns.waiting)
    return longest


def test_calls_that_come_steadily_are_not_held_for_more():
    assert asyncio.run(longest_queue(1000, passes_between=40)) == 1


def test_calls_that_come_back_to_back_are_queued():
    assert asyncio.run(longest_queue(1000, passes_between=4)) > 64
