"""Captures the kernels of a step as a graph of the device, which one launch then replays.

A collective that goes through the host, as gloo's do, cannot be part of a graph. The step is then captured in
pieces, with those collectives between them.
"""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor

from meshwright import torch_compat
from meshwright.lowering.group import Group, Partition

Work: TypeAlias = Callable[[], object]
_Collective: TypeAlias = Callable[[], Tensor]
_on_host: ContextVar[Callable[[_Collective], Tensor]] = ContextVar("on_host", default=lambda run: run())
replaying: ContextVar[object] = ContextVar("replaying", default=None)
"""On the host: one object for all runs of a captured step. In them, a tensor that stays keeps its shape."""


class Replay:
    def __init__(self) -> None:
        self.graphs: list[Any] = []
        self.steps: list[Work] = []

    def __call__(self) -> None:
        for step in self.steps:
            step()

    def release(self) -> None:
        self.steps.clear()
        while self.graphs:
            self.graphs.pop().reset()


class DeviceGraphs:
    """The graphs of one model. They share the memory of their temporaries, so results must go elsewhere."""

    def __init__(self, device: torch.device, graph_class: str) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._new_graph = getattr(self._module, graph_class)
        self._stream = self._module.Stream(device)
        self._anchor: Replay | None = None
        self._host_results: list[tuple[torch.Size, torch.dtype]] = []

    def warm_up(self, work: Work) -> None:
        """Must come before `capture`: libraries set themselves up for each stream on first use."""

        def noted(collective: _Collective) -> Tensor:
            with self._reporting_waits("default"):
                result = collective()
            self._host_results.append((result.shape, result.dtype))
            return result

        self._host_results = []
        with self._on_own_stream(noted):
            work()

    def waits_in(self, work: Work) -> bool:
        """Runs `work`, and tells whether it made the host wait. A capture that meets a wait is spoilt."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # An error in the middle of the work would leave the other ranks in their collectives.
            with self._reporting_waits("warn"):
                self.warm_up(work)
        return any("called a synchronizing" in str(each.message) for each in caught)

    def capture(self, work: Work) -> Replay:
        """Nothing of `work` is computed yet, and no other rank is waited for."""
        # A pool ends with its last graph, and its memory is then held until the device runs out.
        self._anchor = self._anchor or self._trivial()
        pool = self._anchor.graphs[0].pool()
        try:
            return self._capture(work, pool)
        except Exception:
            # Or CUDA's allocator would think itself in a capture for good, and never free its cache.
            if self._device.type == "cuda":
                with contextlib.suppress(Exception):
                    torch_compat.end_allocating_to_pool(self._device, pool)
            # Only a capture that ends well takes torch's random generator out of its capturing state.
            self._anchor = None
            with contextlib.suppress(Exception):
                self._trivial()
            raise

    def _trivial(self) -> Replay:
        return self._capture(lambda: torch.ones(1, device=self._device), None)

    def _capture(self, work: Work, pool: object) -> Replay:
        """Not through torch's context manager, which waits for the device and empties the allocator."""
        replay, results = Replay(), iter(self._host_results)

        def begin() -> None:
            replay.graphs.append(graph := self._new_graph())
            replay.steps.append(graph.replay)
            # The first graph makes the generator's tensors, which later ones write to in any mode.
            with torch.inference_mode(mode=False):
                # The collective library's watchdog goes on polling from its own thread.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")

        def between_pieces(collective: _Collective) -> Tensor:
            replay.graphs[-1].capture_end()
            shape, dtype = next(results)
            result = torch.empty(shape, dtype=dtype, device=self._device)
            replay.steps.append(lambda: result.copy_(collective()))
            begin()
            return result

        with self._on_own_stream(between_pieces), _without_collection(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Graph is empty")  # between two collectives
            begin()
            try:
                work()
            except BaseException:
                with contextlib.suppress(Exception):
                    replay.graphs[-1].capture_end()
                raise
            replay.graphs[-1].capture_end()
        return replay

    @contextlib.contextmanager
    def _on_own_stream(self, on_host: Callable[[_Collective], Tensor]) -> Iterator[None]:
        current, token = self._module.current_stream(self._device), _on_host.set(on_host)
        self._stream.wait_stream(current)
        try:
            with self._module.stream(self._stream):
                yield
        finally:
            _on_host.reset(token)
            current.wait_stream(self._stream)

    @contextlib.contextmanager
    def _reporting_waits(self, mode: str) -> Iterator[None]:
        before = self._module.get_sync_debug_mode()
        if not before and mode == "default":
            yield
            return
        self._module.set_sync_debug_mode(mode)
        try:
            yield
        finally:
            self._module.set_sync_debug_mode(before)


class HostGraphs:
    """For a device whose launches cost nothing. A replay runs the step again."""

    def warm_up(self, work: Work) -> None:
        work()

    def capture(self, work: Work) -> Replay:
        def step() -> None:
            token = replaying.set(identity)
            try:
                work()
            finally:
                replaying.reset(token)

        replay, identity = Replay(), object()
        replay.steps.append(step)
        return replay


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing another model's graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class BetweenGraphs(Group):
    """A group whose collectives go through the host, and so end the piece that is being captured."""

    def __init__(self, inner: Group) -> None:
        self.size, self.index, self._inner = inner.size, inner.index, inner

    def all_gather(self, tensor: Tensor, dim: int, sizes: Sequence[int]) -> list[Tensor]:
        joined = _on_host.get()(lambda: torch.cat(self._inner.all_gather(tensor, dim, sizes), dim))
        return list(torch.split_with_sizes(joined, sizes, dim))

    def all_reduce(self, tensor: Tensor, overwrite: bool = False) -> Tensor:
        return _on_host.get()(lambda: self._inner.all_reduce(tensor, overwrite))

    def gather(self, tensor: Tensor, deal: Partition) -> Tensor:
        return _on_host.get()(lambda: self._inner.gather(tensor, deal))

    def reduce_scatter(self, tensor: Tensor, deal: Partition) -> Tensor:
        return _on_host.get()(lambda: self._inner.reduce_scatter(tensor, deal))

    def all_to_all(self, tensor: Tensor, have: Partition, want: Partition) -> Tensor:
        return _on_host.get()(lambda: self._inner.all_to_all(tensor, have, want))

    def broadcast(self, tensor: Tensor, owner: int, shape: Sequence[int]) -> Tensor:
        return _on_host.get()(lambda: self._inner.broadcast(tensor, owner, shape))
