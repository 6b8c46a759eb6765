"""Serves the calls of one split model on one rank."""

from __future__ import annotations

import contextlib
import warnings
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from meshwright.capture.call import Arguments, State
from meshwright.capture.graph import bytes_of
from meshwright.capture.snapshot import Snapshot
from meshwright.errors import RankError, ShardingError
from meshwright.planning.placed import Placed
from meshwright.planning.planner import Planner
from meshwright.runtime.original import Original
from meshwright.runtime.variant import Variant
from meshwright.runtime.world import World
from meshwright.sharding.layout import is_whole, local_shape
from meshwright.sharding.sizes import evaluate

_MOST_VARIANTS_OF_A_KIND = 32
_SAMPLED_ELEMENTS = 1 << 16


class Engine:
    def __init__(
        self, planner: Planner, searched: Placed, world: World, state: State, kind: Hashable | None
    ) -> None:
        """`kind` is the kind of call that `searched` was captured from, if that was this very module."""
        self.planner, self.searched, self.world = planner, searched, world
        self.groups = world.groups(planner.mesh)
        self.original: Original | None = None
        self.latest: Variant | None = None
        self.compiles = False
        self._state, self._searched_kind = state, kind
        self._variants: dict[Hashable, list[Variant]] = defaultdict(list)
        self._is_trusted = False
        first = [value.shape[0] for value in searched.graph.inputs[:1] if value.shape]
        self.planned_batch: int | None = evaluate(first[0], searched.graph.sizes) if first else None
        self._snapshot, self._dtypes = self._observe()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], part: str = "") -> Any:
        """Calls the model, or the submodule at the path `part`."""
        call = self.arguments(args, kwargs)
        if not self._is_trusted:
            self.check(call)
        variants = self._variants[part, call.kind()]
        for variant in variants:
            if (sizes := call.sizes_for(variant.graph)) is not None:
                break
        else:
            variant = self._new_variant(call, part)
            variants[:] = [variant, *variants[: _MOST_VARIANTS_OF_A_KIND - 1]]
            sizes = call.sizes_for(variant.graph)
            assert sizes is not None, "a graph must serve the call that it was captured from"
        self.latest = variant
        return variant.run(call, sizes)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        return Arguments(args, kwargs, self._state, self.world.device.type)

    def check(self, call: Arguments) -> None:
        """Refuses inputs that differ between the ranks, and drops the programs if the module has changed."""
        changed = not self._snapshot.is_current() or self._dtypes != [
            each.dtype for each in self._weights_seen
        ]
        changed |= self.original is not None and self.original.is_changed()
        if self.world.size > 1:
            reports = self.world.numbers(_digest(call), changed)
            differing = [rank for rank, (digest, _) in enumerate(reports) if digest != reports[0][0]]
            if differing:
                raise RankError(
                    f"Rank {differing[0]} passed other inputs than rank 0. Every rank must pass the same "
                    "whole inputs: seed them alike, or broadcast them."
                )
            changed = any(flag for _, flag in reports)
        self._warn_of_larger_batch(call)
        if changed:
            self.world.together(self._check_changes)
            self._variants.clear()
            self.planner.key = self._searched_kind = None
            self._snapshot, self._dtypes = self._observe()

    @contextlib.contextmanager
    def trusting(self) -> Iterator[None]:
        """Leaves out `check`, for a loop that makes sure of the same things more cheaply."""
        before, self._is_trusted = self._is_trusted, True
        try:
            yield
        finally:
            self._is_trusted = before

    def _warn_of_larger_batch(self, call: Arguments) -> None:
        batch = max((each.shape[0] for each in call.tensors[:1] if each.ndim), default=0)
        if self.planned_batch and batch > self.planned_batch:
            sizes = f"A batch of {batch} is larger than the {self.planned_batch} that was planned for"
            warnings.warn(f"{sizes}, and may not fit in memory.", stacklevel=1)
            self.planned_batch = None

    def _observe(self) -> tuple[Snapshot, list[torch.dtype]]:
        self._weights_seen = list(named_weights(self.planner.module).values())
        return Snapshot(self.planner.module, self._state.unread), [each.dtype for each in self._weights_seen]

    def _new_variant(self, call: Arguments, part: str) -> Variant:
        placed = self.searched
        if part or call.kind() != self._searched_kind or call.sizes_for(placed.graph) is None:
            placed = Placed.decode(
                self.world.share(lambda: self.planner.follow(self.searched, call, part).encode())
            )
        weights = named_weights(self.planner.module)
        return Variant(placed, self.planner.mesh, self.world, self.groups, weights, self.compiles)

    def _check_changes(self) -> None:
        if self.original is not None:
            self.original.check()
        mesh, weights = self.planner.mesh, named_weights(self.planner.module)
        for value in self.searched.graph.parameters:
            layout = self.searched.sources[value.name]
            shape = local_shape(value.shape, layout, mesh, mesh.coordinates(self.world.rank))
            if not is_whole(layout) and (
                value.name not in weights or tuple(weights[value.name].shape) != shape
            ):
                raise ShardingError(
                    f"{value.name} was moved, removed or replaced after it was split: this rank's part has "
                    f"shape {list(shape)}. Change the model first, then split it."
                )


def named_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, then buffers. A tied tensor appears once, under its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _digest(call: Arguments) -> int:
    """Covers every shape, and the values of whole tensors: all of a small one, a spread of a large one."""
    digest = zlib.crc32(repr((call.kind(), call.whole_shapes(), call.counters)).encode())
    for tensor, layout in zip(call.tensors, call.layouts):
        if layout is None:
            flat = tensor.detach().reshape(-1)
            digest = zlib.crc32(bytes_of(flat[:: len(flat) // _SAMPLED_ELEMENTS | 1]), digest)
    return digest
