"""Calls that wait inside gRPC, where no handler can count them.

`grpc.aio` hands calls over one at a time, so a server that is short of CPU never has many under
way: the rest queue in gRPC's core. This measures that queue, and refuses its excess.

A refusal from Python costs over half of what a selection does, so under a lasting overload,
refusing all the excess would leave no time to serve. Refusals are therefore rationed. Beyond the
ration the queue grows to the core's own limit, which drops calls for next to nothing, but can only
say CANCELLED.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from grpc_channelz.v1 import channelz, channelz_pb2

_CHANNELZ: Any = channelz.ChannelzServicer  # Called in place: no RPC, and so no context.
_CALLS_BETWEEN_LOOKS = 200
_LOOK_GOOD_FOR_SECONDS = 0.002
_COUNT_SECONDS = 0.1
_COUNTS_REMEMBERED = 5
_MAX_REFUSALS = 500
_RATION_EARNED_A_COUNT = 5


def core_limits(max_pending: int) -> list[tuple[str, int]]:
    """Server options. Between the two lengths of its queue, the core drops a growing share."""
    return [
        ("grpc.server.max_pending_requests", max_pending + _MAX_REFUSALS),
        ("grpc.server.max_pending_requests_hard_limit", max_pending + 2 * _MAX_REFUSALS),
    ]


class Backlog:
    """Create it right after its server, which is then the newest that channelz knows.

    A call that ends in the queue stays open in channelz for good. So the backlog is taken as the
    rise over the lowest recent count, and no overload outlives those few counts.
    """

    def __init__(self, max_pending: int, long_lived: Callable[[], int]) -> None:
        """`long_lived` counts the open calls that are no part of the backlog."""
        self._max_pending = max_pending
        self._long_lived = long_lived
        self._request = channelz_pb2.GetServerRequest(server_id=_newest_server_id())
        self._recent = deque([0], _COUNTS_REMEMBERED)
        self._calls_until_look = 0
        self._looked_at = 0.0
        self._excess = 0
        self._ration = _MAX_REFUSALS

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(_COUNT_SECONDS)
            self._recent.append(self._look())
            self._ration = min(self._ration + _RATION_EARNED_A_COUNT, _MAX_REFUSALS)

    def should_refuse(self) -> bool:
        """Ask as each call is handed over."""
        self._calls_until_look -= 1
        # Nobody is refused on an old look: its calls may have been of other kinds, or have left.
        if self._calls_until_look < 0 or (
            self._would_refuse() and time.monotonic() - self._looked_at > _LOOK_GOOD_FOR_SECONDS
        ):
            self._look()
        if refused := self._would_refuse():
            self._ration -= 1
        self._excess -= 1
        return refused

    def _would_refuse(self) -> bool:
        return self._excess > 0 and self._ration > 0

    def _look(self) -> int:
        """Renew the excess. Returns the count of open calls."""
        counts = _CHANNELZ.GetServer(self._request, None).server.data
        ended = counts.calls_succeeded + counts.calls_failed
        open_calls: int = counts.calls_started - ended - self._long_lived()
        self._excess = open_calls - min(self._recent) - self._max_pending
        self._calls_until_look, self._looked_at = _CALLS_BETWEEN_LOOKS, time.monotonic()
        return open_calls


def _newest_server_id() -> int:
    newest = 0
    while True:
        request = channelz_pb2.GetServersRequest(start_server_id=newest + 1)
        listed = _CHANNELZ.GetServers(request, None)
        newest = max([newest, *(server.ref.server_id for server in listed.server)])
        if listed.end:
            return newest
