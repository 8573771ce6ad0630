"""Calls that wait inside gRPC, where no handler can count them.

`grpc.aio` hands calls over one at a time, so a server that is short of CPU never has many under
way: the rest queue in gRPC's core. This measures that queue, and refuses its excess.

A refusal from Python costs over half of what a selection does, so under a lasting overload,
refusing all the excess would leave no time to serve. So refusals are rate-limited, with a token
bucket. When that is empty, the queue grows to the core's own limit. The core drops calls cheaply,
but can only say CANCELLED.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from grpc_channelz.v1 import channelz, channelz_pb2

_CHANNELZ: Any = channelz.ChannelzServicer  # Called in place: no RPC, and so no context.
_CALLS_BETWEEN_SAMPLES = 200
_MAX_SAMPLE_AGE_SECONDS = 0.002
_TICK_SECONDS = 0.1
_WINDOW_TICKS = 5
_REFUSAL_BURST = 500
_REFUSALS_PER_TICK = 5


def core_limits(max_pending: int) -> list[tuple[str, int]]:
    """Server options. Between the two lengths of its queue, the core drops a growing share."""
    return [
        ("grpc.server.max_pending_requests", max_pending + _REFUSAL_BURST),
        ("grpc.server.max_pending_requests_hard_limit", max_pending + 2 * _REFUSAL_BURST),
    ]


class Backlog:
    """Create it right after its server, which is then the newest that channelz knows.

    channelz never sees a call end if it is dropped in the queue. So the backlog is measured against
    the lowest recent count of open calls, which forgets those within half a second.
    """

    def __init__(self, max_pending: int, long_lived: Callable[[], int]) -> None:
        """`long_lived` counts the open calls that are no part of the backlog."""
        self._max_pending = max_pending
        self._long_lived = long_lived
        self._request = channelz_pb2.GetServerRequest(server_id=_newest_server_id())
        self._recent = deque([0], _WINDOW_TICKS)
        self._calls_until_sample = 0
        self._sampled_at = 0.0
        self._excess = 0
        self._refusals_left = _REFUSAL_BURST

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._recent.append(self._sample())
            self._refusals_left = min(self._refusals_left + _REFUSALS_PER_TICK, _REFUSAL_BURST)

    def should_refuse(self) -> bool:
        """Call this once for each call that gRPC hands over."""
        self._calls_until_sample -= 1
        # Measure again before refusing: the calls of an older sample may have ended since.
        if self._calls_until_sample < 0 or (
            self._would_refuse() and time.monotonic() - self._sampled_at > _MAX_SAMPLE_AGE_SECONDS
        ):
            self._sample()
        if refused := self._would_refuse():
            self._refusals_left -= 1
        self._excess -= 1
        return refused

    def _would_refuse(self) -> bool:
        return self._excess > 0 and self._refusals_left > 0

    def _sample(self) -> int:
        """Measure the excess anew. Returns the count of open calls."""
        counts = _CHANNELZ.GetServer(self._request, None).server.data
        ended = counts.calls_succeeded + counts.calls_failed
        open_calls: int = counts.calls_started - ended - self._long_lived()
        self._excess = open_calls - min(self._recent) - self._max_pending
        self._calls_until_sample, self._sampled_at = _CALLS_BETWEEN_SAMPLES, time.monotonic()
        return open_calls


def _newest_server_id() -> int:
    newest = 0
    while True:
        request = channelz_pb2.GetServersRequest(start_server_id=newest + 1)
        listed = _CHANNELZ.GetServers(request, None)
        newest = max([newest, *(server.ref.server_id for server in listed.server)])
        if listed.end:
            return newest
