"""Which pages of the KV cache are in use, and which hold a prefix that can be used again."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

PADDING_PAGE = 0
"""No request gets it. The tokens that fill a step up to a graph's size write there."""


def page_key(parent: bytes, tokens: list[int]) -> bytes:
    """Stands for a page's tokens and all before them. A weaker hash could give one request another's text."""
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


class PagePool:
    """Pages are numbered from 1. A full one that nobody uses keeps its contents until room is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._users = [0] * (count + 1)
        self._blank = list(range(count, PADDING_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        """With a key and no user, the least recently used first."""
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def take(self, count: int, shared: Iterable[int] = ()) -> list[int] | None:
        """The `shared` pages, and `count` more to write to. None, with nothing taken, if there is no room."""
        pages = list(shared)
        if count + sum(page in self._idle for page in pages) > self.free:
            return None
        for page in pages:
            self._idle.pop(page, None)
        while len(self._blank) < count:
            self.forget([next(iter(self._idle))])
        pages += sorted(self._blank.pop() for _ in range(count))  # kernels read neighbours as one
        for page in pages:
            self._users[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """It is full, and nothing writes to it any more."""
        if key not in self._by_key and page not in self._keys:
            self._by_key[key], self._keys[page] = page, key

    def release(self, pages: list[int]) -> None:
        """The last goes first, since a page is of no use without those before it."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def forget(self, pages: Iterable[int]) -> None:
        """No later request will find them."""
        for page in pages:
            if page in self._keys:
                del self._by_key[self._keys.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
