"""Fills a tensor on a device from the host, reading each block while the one before it is being copied."""

from __future__ import annotations

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from meshwright.backends.streams import TensorStream, mapped_bytes, open_stream

BUFFERS = 3
"""One being read into, one being copied, and one to even out their speeds."""
_STALL_SECONDS = 1


class Staging:
    """A stream and at most `BUFFERS` host buffers. A callback hands each back when its copy is done."""

    def __init__(self, stream: TensorStream, block_bytes: int) -> None:
        self._stream = stream
        self._block_bytes = -(-block_bytes // 16) * 16  # whole elements of any dtype
        self._free: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        self._made = 0

    @functools.cached_property
    def _scratch(self) -> torch.Tensor:
        return mapped_bytes(self._block_bytes)

    def fill(self, result: torch.Tensor, stored: torch.dtype, read: Callable[[torch.Tensor], object]) -> None:
        """`read` writes the next elements, as `stored`, into the flat host tensor that it is given."""
        flat, step = result.view(-1), self._block_bytes // max(stored.itemsize, result.itemsize)
        sent = stored if self._stream.converts else result.dtype
        for start in range(0, len(flat), step):
            part, buffer = flat[start : start + step], self._take()
            block = buffer.view(sent)[: len(part)]
            if sent == stored:
                read(block)
            else:
                read(unconverted := self._scratch.view(stored)[: len(part)])
                block.copy_(unconverted)
            self._stream.copy(part, block)
            self._stream.callback(functools.partial(self._free.put, buffer))
        self._stream.synchronize()

    def _take(self) -> torch.Tensor:
        if self._free.empty() and self._made < BUFFERS:
            self._made += 1
            return self._stream.host_buffer(self._block_bytes)
        with contextlib.suppress(queue.Empty):
            return self._free.get(timeout=_STALL_SECONDS)
        self._stream.synchronize()  # a device that has failed calls nothing back, and only this says so
        return self._free.get_nowait()


_kept: ContextVar[dict[tuple[torch.device, int], tuple[Staging, contextlib.ExitStack]] | None]
_kept = ContextVar("kept", default=None)


@contextlib.contextmanager
def kept_open() -> Iterator[None]:
    """Within this, all of a device's loads share one stream and one set of buffers."""
    kept: dict[tuple[torch.device, int], tuple[Staging, contextlib.ExitStack]] = {}
    token = _kept.set(kept)
    with contextlib.ExitStack() as closing:
        try:
            yield
        finally:
            _kept.reset(token)
            for _, stack in kept.values():
                closing.push(stack)


@contextlib.contextmanager
def staging(device: torch.device, block_bytes: int) -> Iterator[Staging]:
    """After a failure the stream is closed, since it may hold work and buffers of the load that failed."""
    kept, key = _kept.get(), (device, block_bytes)
    with contextlib.ExitStack() as stack:
        if kept and key in kept:
            found, earlier = kept.pop(key)
            stack.push(earlier)
        else:
            found = Staging(stack.enter_context(open_stream(device)), block_bytes)
        yield found
        if kept is not None:
            kept[key] = found, stack.pop_all()
