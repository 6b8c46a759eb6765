"""Captures the kernels of a step as a graph of the device, which one launch then replays."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch


class DeviceGraphs:
    """The graphs of one model. They share the memory of their temporaries, so results must go elsewhere."""

    def __init__(self, device: torch.device, graph_class: str) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._new_graph = getattr(self._module, graph_class)
        self._stream = self._module.Stream(device)
        self._anchor: Any = None

    def warm_up(self, work: Callable[[], object]) -> None:
        """Libraries set themselves up for each stream on first use, which a capture cannot hold."""
        with self._on_own_stream():
            work()

    def waits_in(self, work: Callable[[], object]) -> bool:
        """Runs `work`, and tells whether it made the host wait. A capture that meets a wait is spoilt."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = self._module.get_sync_debug_mode()
            # An error in the middle of the work would leave the other ranks in their collectives.
            self._module.set_sync_debug_mode("warn")
            try:
                self.warm_up(work)
            finally:
                self._module.set_sync_debug_mode(before)
        return any("called a synchronizing" in str(each.message) for each in caught)

    def capture(self, work: Callable[[], object]) -> Any:
        """A graph with `replay()` and `reset()`. Nothing of `work` is computed yet."""
        # A pool ends with its last graph, and its memory is then held until the device runs out.
        self._anchor = self._anchor or self._trivial()
        try:
            return self._capture(work, self._anchor.pool())
        except Exception:
            # Only a capture that ends well takes torch's random generator out of its capturing state.
            self._anchor = None
            with contextlib.suppress(Exception):
                self._trivial()
            raise

    def _trivial(self) -> Any:
        return self._capture(lambda: torch.ones(1, device=self._device), None)

    def _capture(self, work: Callable[[], object], pool: object) -> Any:
        """Not through torch's context manager, which waits for the device and empties the allocator."""
        graph = self._new_graph()
        with self._on_own_stream():
            # The collective library's watchdog goes on polling from its own thread.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with contextlib.suppress(Exception):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = self._module.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with self._module.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)
