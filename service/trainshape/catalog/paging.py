"""Paging by key, with tokens that belong to one query."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import orjson

from trainshape.domain.errors import InvalidArgument

_Item = TypeVar("_Item")

_DEFAULT_SIZE = 200
_MAX_SIZE = 1000
_SEAL_BYTES = 12


class PageRequest(NamedTuple):
    size: int = 0
    token: str = ""


class Page(NamedTuple, Generic[_Item]):
    items: Sequence[_Item]
    next_token: str


class Pager:
    """`query` is whatever must stay the same from one page to the next."""

    def __init__(self, request: PageRequest, *query: object) -> None:
        if request.size < 0:
            raise InvalidArgument(
                "INVALID_REQUEST", f"page_size must not be negative, not {request.size}"
            )
        self.size = min(request.size or _DEFAULT_SIZE, _MAX_SIZE)
        self._query = orjson.dumps(query)
        self.after: list[Any] = self._open(request.token) if request.token else []
        """The key of the last item of the page before; empty on the first page."""

    def page(self, items: Sequence[_Item], key: Callable[[_Item], Sequence[Any]]) -> Page[_Item]:
        """`items` are the next in order: more than `size` of them, if there is another page."""
        if len(items) <= self.size:
            return Page(items, "")
        return Page(items[: self.size], self.token(key(items[self.size - 1])))

    def token(self, key: Sequence[Any]) -> str:
        body = orjson.dumps(list(key))
        return base64.urlsafe_b64encode(self._seal(body) + body).decode()

    def _open(self, token: str) -> list[Any]:
        try:
            raw = base64.urlsafe_b64decode(token)
        except ValueError:
            raw = b""
        seal, body = raw[:_SEAL_BYTES], raw[_SEAL_BYTES:]
        if seal != self._seal(body):
            raise InvalidArgument(
                "INVALID_PAGE_TOKEN",
                "page_token is damaged or belongs to another query; start again without it",
            )
        return list(orjson.loads(body))

    def _seal(self, body: bytes) -> bytes:
        # A checksum is enough: a key grants nothing, since every page checks what is visible.
        return hashlib.blake2b(self._query + body, digest_size=_SEAL_BYTES).digest()
