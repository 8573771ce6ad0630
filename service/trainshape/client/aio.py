"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Self

import grpc
from google.protobuf.message import Message

from trainshape.client.base import BaseClient
from trainshape.client.retries import seconds_until
from trainshape.client.rpcs import RPCS, Rpc, items_of, with_rpcs
from trainshape.v1.methods import AsyncMethods


@with_rpcs
class AsyncClient(BaseClient, AsyncMethods):
    """As `Client`, for asyncio. Create it in the event loop that uses it."""

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the connection, and any call or watch on it."""
        self._closed = True
        await self._channel.close()

    def pages(self, request: Message) -> AsyncIterator[Any]:
        """The responses of a list, a page at a time, for callers that want more than its items."""
        rpc = RPCS[type(request)]
        return self._pages(rpc, rpc.request(request, {}), None, "")

    async def _call(self, rpc: Rpc, request: Any, timeout: float | None, request_id: str) -> Any:
        attempts = self._attempts(rpc, request, timeout)
        while True:
            try:
                response = await self._start(rpc, request, attempts.seconds_left, request_id)
                break
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(self._error(error)))
        if self._check.needs_spellings(request, response):
            with self._check.learning():
                listed = self.list_accelerators(timeout=attempts.seconds_left)
                self._check.learn([accelerator async for accelerator in listed])
        self._check.enforce(request, response)
        return response

    async def _pages(
        self, rpc: Rpc, request: Any, timeout: float | None, request_id: str
    ) -> AsyncIterator[Any]:
        while True:
            page = await self._call(rpc, request, timeout, request_id)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _items(self, *call: Any) -> AsyncIterator[Any]:
        async for page in self._pages(*call):
            for item in items_of(page):
                yield item

    async def _watch(
        self, rpc: Rpc, request: Any, timeout: float | None, request_id: str
    ) -> AsyncIterator[Any]:
        seconds_left = seconds_until(timeout)
        failures = 0
        while True:
            stream = self._start(rpc, request, seconds_left(), request_id)
            try:
                async for message in stream:
                    self._resume_after(request, message)
                    failures = 0
                    yield message
            except grpc.RpcError as error:
                failures += 1
                await asyncio.sleep(self._pause_before_resuming(error, failures))
            finally:
                stream.cancel()
