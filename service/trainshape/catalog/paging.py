"""Paging by key, with tokens that belong to one query."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from trainshape.domain.errors import InvalidArgument, Reason, check_not_negative

_Item = TypeVar("_Item")

_DEFAULT_SIZE = 200
_MAX_SIZE = 1000
_CHECKSUM_BYTES = 12


class PageRequest(Protocol):
    page_size: int
    page_token: str


class Page(NamedTuple, Generic[_Item]):
    items: Sequence[_Item]
    next_token: str


class Pager:
    """`query` is whatever must stay the same from one page to the next."""

    def __init__(self, request: PageRequest, *query: object) -> None:
        check_not_negative("page_size", request.page_size)
        self.size = min(request.page_size or _DEFAULT_SIZE, _MAX_SIZE)
        self._query = msgspec.json.encode(query)
        self.after: list[Any] = self._decode(request.page_token) if request.page_token else []
        """The key of the last item of the page before; empty on the first page."""

    def page(self, items: Sequence[_Item], key: Callable[[_Item], Sequence[Any]]) -> Page[_Item]:
        """`items` are the next in order: more than `size` of them, if there is another page."""
        if len(items) <= self.size:
            return Page(items, "")
        return Page(items[: self.size], self.token(key(items[self.size - 1])))

    def token(self, key: Sequence[Any]) -> str:
        body = msgspec.json.encode(list(key))
        return base64.urlsafe_b64encode(self._checksum(body) + body).decode()

    def _decode(self, token: str) -> list[Any]:
        try:
            raw = base64.urlsafe_b64decode(token)
        except ValueError:
            raw = b""
        checksum, body = raw[:_CHECKSUM_BYTES], raw[_CHECKSUM_BYTES:]
        if checksum != self._checksum(body):
            raise InvalidArgument(
                Reason.INVALID_PAGE_TOKEN,
                "page_token is damaged or belongs to another query; start again without it",
            )
        return list(msgspec.json.decode(body))

    def _checksum(self, body: bytes) -> bytes:
        # A checksum is enough: a key grants nothing, since every page checks what is visible.
        return hashlib.blake2b(self._query + body, digest_size=_CHECKSUM_BYTES).digest()
