"""The blocking client."""

import time
from collections.abc import Iterator
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from trainshape.client.base import BaseClient
from trainshape.client.retries import seconds_until
from trainshape.client.rpcs import RPCS, Rpc, items_of, with_rpcs
from trainshape.v1.methods import Methods


@with_rpcs
class Client(BaseClient, Methods):
    """A connection to a server. Share one between threads, and close it when done."""

    _grpc = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        """End the connection, and any call or watch on it."""
        self._closed = True
        self._channel.close()

    def pages(self, request: Message) -> Iterator[Any]:
        """The responses of a list, a page at a time, for callers that want more than its items."""
        rpc = RPCS[type(request)]
        return self._pages(rpc, rpc.request(request, {}), None, "")

    def _call(self, rpc: Rpc, request: Any, timeout: float | None, request_id: str) -> Any:
        attempts = self._attempts(rpc, request, timeout)
        while True:
            try:
                response = self._start(rpc, request, attempts.seconds_left, request_id)
                break
            except grpc.RpcError as error:
                time.sleep(attempts.pause_after(self._error(error)))
        if self._check.needs_spellings(request, response):
            with self._check.learning():
                self._check.learn(self.list_accelerators(timeout=attempts.seconds_left))
        self._check.enforce(request, response)
        return response

    def _pages(
        self, rpc: Rpc, request: Any, timeout: float | None, request_id: str
    ) -> Iterator[Any]:
        while True:
            page = self._call(rpc, request, timeout, request_id)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _items(self, *call: Any) -> Iterator[Any]:
        for page in self._pages(*call):
            yield from items_of(page)

    def _watch(
        self, rpc: Rpc, request: Any, timeout: float | None, request_id: str
    ) -> Iterator[Any]:
        seconds_left = seconds_until(timeout)
        failures = 0
        while True:
            stream = self._start(rpc, request, seconds_left(), request_id)
            try:
                for message in stream:
                    self._resume_after(request, message)
                    failures = 0
                    yield message
            except grpc.RpcError as error:
                failures += 1
                time.sleep(self._pause_before_resuming(error, failures))
            finally:
                stream.cancel()
