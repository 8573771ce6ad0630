"""Calls that wait inside gRPC, where no handler can count them.

`grpc.aio` hands calls over one at a time, so a server that is short of CPU never has many under
way: the rest queue in gRPC's core. This measures that queue, and refuses its excess.

A refusal from Python costs over half of what a selection does, so under a lasting overload,
refusing all the excess would leave no time to serve. Refusals are therefore rationed. Beyond the
ration the queue grows to the core's own limit, which drops calls for next to nothing, but can only
say CANCELLED.
"""

from typing import Any

from grpc_channelz.v1 import channelz, channelz_pb2

_CHANNELZ: Any = channelz.ChannelzServicer  # Called in place: no RPC, and so no context.
_CALLS_BETWEEN_LOOKS = 200
_MOST_RATION = 500
_RATION_EARNED_A_CALL = 1 / 16


def core_limits(max_pending: int) -> list[tuple[str, int]]:
    """Server options. Between the two lengths of its queue, the core drops a growing share."""
    return [
        ("grpc.server.max_pending_requests", max_pending + 1000),
        ("grpc.server.max_pending_requests_hard_limit", max_pending + 2000),
    ]


class Backlog:
    """Create it right after its server, which is then the newest that channelz knows."""

    def __init__(self, max_pending: int) -> None:
        self._max_pending = max_pending
        self._request = channelz_pb2.GetServerRequest(server_id=_newest_server_id())
        self._calls_until_look = 0
        self._excess = 0
        self._ration = float(_MOST_RATION)

    def should_refuse(self, long_lived: int) -> bool:
        """Ask as each call is handed over. `long_lived` open calls are no part of the backlog."""
        self._calls_until_look -= 1
        if self._calls_until_look < 0:
            self._calls_until_look = _CALLS_BETWEEN_LOOKS
            self._excess = self._open_calls() - long_lived - self._max_pending
        self._excess -= 1
        if self._excess >= 0 and self._ration >= 1:
            self._ration -= 1
            return True
        if self._ration < _MOST_RATION:
            self._ration += _RATION_EARNED_A_CALL
        return False

    def _open_calls(self) -> int:
        counts = _CHANNELZ.GetServer(self._request, None).server.data
        return int(counts.calls_started - counts.calls_succeeded - counts.calls_failed)


def _newest_server_id() -> int:
    newest = 0
    while True:
        request = channelz_pb2.GetServersRequest(start_server_id=newest + 1)
        listed = _CHANNELZ.GetServers(request, None)
        newest = max([newest, *(server.ref.server_id for server in listed.server)])
        if listed.end:
            return newest
