"""A load driver that writes HTTP/2 frames itself.

A Python gRPC client spends as much on a call as the server does, so on two cores it can neither
saturate a server nor overload it. This one spends a few microseconds. It reads no headers: a call
that was answered with a message succeeded, and any other failed.
"""

import select
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

SELECT_SHAPE = "/trainshape.v1.SelectionService/SelectShape"

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_WINDOW = 2**30
_MAX_WAIT_SECONDS = 60


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    """Of the calls that succeeded, in seconds."""
    failure_latencies: list[float] = field(default_factory=list)
    response_bytes: int = 0
    seconds: float = 0

    @property
    def calls(self) -> int:
        return len(self.latencies) + len(self.failure_latencies)

    @property
    def goodput(self) -> float:
        """Successes a second."""
        return len(self.latencies) / self.seconds


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


class Driver:
    """One connection, which calls SelectShape."""

    def __init__(self, target: str, headers: dict[str, str] | None = None) -> None:
        host, _, port = target.rpartition(":")
        self._socket = socket.create_connection((host, int(port)))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setblocking(False)
        fields = {
            ":method": "POST",
            ":scheme": "http",
            ":path": SELECT_SHAPE,
            ":authority": target,
            "content-type": "application/grpc",
            "te": "trailers",
            **(headers or {}),
        }
        # HPACK: the first call spells each short field out, and later ones give its table index.
        self._headers = b"".join(
            b"\x40%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
            for name, value in fields.items()
        )
        self._indexed_headers = bytes(0x80 | 61 + age for age in range(len(fields), 0, -1))
        self._outgoing = bytearray(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0))
        self._outgoing += _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _WINDOW))
        self._incoming = b""
        self._may_send = 65_535
        self._next_stream = 1
        self._started: dict[int, float] = {}
        self._answered: set[int] = set()

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_error: object) -> None:
        self._socket.close()

    def closed_loop(self, requests: Iterator[bytes], seconds: float, callers: int = 64) -> Tally:
        """Keep `callers` calls under way, until the time or the requests run out."""
        return self._run(requests, seconds, lambda _elapsed, _sent: callers - len(self._started))

    def open_loop(self, requests: Iterator[bytes], seconds: float, rate: float) -> Tally:
        """Start `rate` calls a second, whether or not earlier ones have been answered."""
        return self._run(requests, seconds, lambda elapsed, sent: int(elapsed * rate) - sent)

    def _run(self, requests, seconds, due) -> Tally:
        tally, sent, began = Tally(), 0, time.perf_counter()
        sending = True
        while sending or self._started:
            now = time.perf_counter()
            if now - began > seconds + _MAX_WAIT_SECONDS:
                raise TimeoutError(f"{len(self._started)} calls were never answered")
            sending = sending and now - began < seconds
            for _ in range(due(now - began, sent) if sending else 0):
                if self._may_send < 2048:
                    break
                if (request := next(requests, None)) is None:
                    sending = False
                    break
                self._start(request, now)
                sent += 1
            writers = [self._socket] if self._outgoing else []
            readable, writable, _ = select.select([self._socket], writers, [], 0.0005)
            if writable:
                del self._outgoing[: self._socket.send(self._outgoing)]
            if readable:
                self._receive(tally)
        tally.seconds = time.perf_counter() - began
        return tally

    def _start(self, request: bytes, now: float) -> None:
        stream, self._next_stream = self._next_stream, self._next_stream + 2
        message = struct.pack(">BI", 0, len(request)) + request
        self._outgoing += _frame(_HEADERS, _END_HEADERS, stream, self._headers)
        self._outgoing += _frame(_DATA, _END_STREAM, stream, message)
        self._headers = self._indexed_headers
        self._may_send -= len(message)
        self._started[stream] = now

    def _receive(self, tally: Tally) -> None:
        received = self._socket.recv(1 << 20)
        if not received:
            raise ConnectionError("the server closed the connection")
        data, at, now, taken = self._incoming + received, 0, time.perf_counter(), 0
        while len(data) - at >= 9:
            head, flags, stream = struct.unpack_from(">IBI", data, at)
            length, kind, body = head >> 8, head & 0xFF, at + 9
            if body + length > len(data):
                break
            at = body + length
            if kind == _DATA:
                self._answered.add(stream)
                taken += length
            elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
                if (started := self._started.pop(stream, None)) is not None:
                    succeeded = stream in self._answered and kind == _HEADERS
                    (tally.latencies if succeeded else tally.failure_latencies).append(
                        now - started
                    )
                    self._answered.discard(stream)
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._outgoing += _frame(kind, _ACK, 0, data[body:at] if kind == _PING else b"")
            elif kind == _WINDOW_UPDATE and stream == 0:
                self._may_send += int.from_bytes(data[body:at])
            elif kind == _GOAWAY:
                raise ConnectionError(f"the server sent GOAWAY: {data[body + 8 : at]!r}")
        self._incoming = data[at:]
        if taken:
            tally.response_bytes += taken
            self._outgoing += _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", taken))
