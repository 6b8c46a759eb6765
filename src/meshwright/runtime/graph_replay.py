"""Runs a call whose tensors stay in place as a graph of the device, on all ranks or on none."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from meshwright.backends.device_graphs import DeviceGraphs, HostGraphs
from meshwright.capture.graph import Graph
from meshwright.distributed.world import World
from meshwright.errors import MeshwrightError
from meshwright.runtime.variant import Variant


class NotReplayable(MeshwrightError):
    """Raised on every rank alike. The message completes "..., because"."""


class GraphReplays:
    """What one model knows of replaying its steps on this rank."""

    is_on_host = False
    page_size = 128
    """In tokens. Ascend's kernels want a multiple of this."""
    least_room = 1024
    """Tokens that the pages have room for, unless generation must end sooner. Full pages are doubled."""
    fewest_steps = 3
    """Capturing a graph takes about as long as two steps."""

    def __init__(self, world: World, graph_class: str) -> None:
        self._world, self._graph_class = world, graph_class
        self._checked: WeakKeyDictionary[Variant, set[int]] = WeakKeyDictionary()
        self._said: set[str] = set()
        self.refusals: dict[int, str] = {}
        """Why the model cannot be replayed, by the digest of its mode."""

    @functools.cached_property
    def graphs(self) -> Any:
        return DeviceGraphs(self._world.device, self._graph_class)

    def checked_batches(self, variant: Variant) -> set[int]:
        """The batch sizes at which a replay has been seen to give the plain program's result."""
        return self._checked.setdefault(variant, set())

    def pays_for(self, steps: int) -> bool:
        """Whether a loop of up to so many steps gains from being ours."""
        return True

    def say_once(self, reason: str) -> None:
        if reason not in self._said and self._world.rank == 0:
            warnings.warn(
                f"Decoding launches its kernels one by one and not as a graph, which is slower, because "
                f"{reason}. The results are not affected.",
                stacklevel=1,
            )
        self._said.add(reason)

    def require(self, obstacle: str) -> None:
        """Raises the first obstacle that any rank has met. Every rank must call this."""
        for found in filter(None, self._world.exchange(obstacle.encode())):
            raise NotReplayable(found.decode())

    @contextlib.contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """Around work that waits for no other rank. If it fails on one rank, all give up."""
        obstacle = ""
        try:
            yield
        except Exception as error:
            line = str(error).strip().partition("\n")[0][:200].rstrip(".")
            obstacle = f"{what} failed on rank {self._world.rank} ({type(error).__name__}: {line})"
        self.require(obstacle)

    def require_close(self, found: Tensor, expected: Tensor, dtype: torch.dtype, what: str) -> None:
        """In each row, to half the digits of `dtype`: other kernels round otherwise in every layer."""
        rounding = max(torch.finfo(each).eps for each in (dtype, found.dtype))
        found, expected = found.cpu().double(), expected.cpu().double()
        is_finite = expected.isfinite()
        same_elsewhere = torch.equal(found[~is_finite].nan_to_num(), expected[~is_finite].nan_to_num())
        errors, sizes = (each.where(is_finite, 0).norm(dim=-1) for each in (found - expected, expected))
        is_close = same_elsewhere and bool((errors <= sizes * rounding**0.5).all())
        self.require("" if is_close else f"{what} gave another result on rank {self._world.rank}")

    def require_no_waits(self, work: Callable[[], object]) -> None:
        waits = self.graphs.waits_in(work)
        self.require("one of its operators reads from the device" if waits else "")


class HostReplays(GraphReplays):
    """On the CPU, where a step saves only the Python around its program, and no step runs ahead."""

    is_on_host, graphs = True, HostGraphs()
    page_size = least_room = 64
    """Pages are quick to enlarge here, and slow to clear."""
    fewest_steps = 16

    def __init__(self, world: World, has_kernels: Callable[[], bool]) -> None:
        super().__init__(world, "")
        self._has_kernels = has_kernels

    def pays_for(self, steps: int) -> bool:
        return steps >= self.fewest_steps and self._has_kernels()

    def say_once(self, reason: str) -> None:
        """The other way is nearly as fast."""

    def require_no_waits(self, work: Callable[[], object]) -> None:
        """The host is the device."""


def obstacle_in(graph: Graph, known_to_host: set[str]) -> str:
    """Why the device could not run `graph` alone, if the host knows only the values of these inputs."""
    if sized := graph.first_to_give_size:
        return f"a size depends on a tensor's values at {sized.line}"
    if not graph.can_repeat:
        return "the model draws random numbers or keeps state in its buffers"
    unknown = {value.name for value in graph.inputs} - known_to_host
    return "the model branches on the values of its tokens" if unknown & graph.branched_on else ""
