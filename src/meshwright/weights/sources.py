"""Tensors that are not in memory yet, of which any part can be had without the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from meshwright.distributed.world import World

Runs: TypeAlias = Sequence[tuple[int, int]]
"""Ranges of one dim as `(start, length)`, in ascending order."""
Selection: TypeAlias = Mapping[int, Runs]
"""By dim. Dims that are left out are taken whole."""


class Source(ABC):
    """`torch.cat` and `torch.stack` work on sources, and give sources."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read(self, selection: Selection) -> torch.Tensor:
        """A new contiguous tensor."""

    def load(self, selection: Selection, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        return self.read(selection).to(device, dtype)

    def held(self) -> Source:
        """The same, for reading many small parts."""
        return self

    def shape_of(self, selection: Selection) -> list[int]:
        return [
            sum(n for _, n in selection[dim]) if dim in selection else size
            for dim, size in enumerate(self.shape)
        ]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (torch.cat, torch.stack):
            return NotImplemented
        parts, dim = args[0], args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
        joined = function([torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts], dim)
        return Joined(tuple(joined.shape), joined.dtype, tuple(parts), dim % joined.ndim)


@dataclass
class Joined(Source):
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: tuple[Source, ...]
    dim: int

    def read(self, selection: Selection) -> torch.Tensor:
        return self.load(selection, torch.device("cpu"), self.dtype)

    def load(self, selection: Selection, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Part by part, so that the host never holds the whole of a shard that is bound for a device."""
        result = torch.empty(self.shape_of(selection), dtype=dtype, device=device)
        runs = selection.get(self.dim, [(0, self.shape[self.dim])])
        start = filled = 0
        for part in self.parts:
            is_stacked = len(part.shape) < len(self.shape)
            end = start + (1 if is_stacked else part.shape[self.dim])
            inside = [(max(a, start), min(a + n, end)) for a, n in runs]
            own = [(first - start, last - first) for first, last in inside if first < last]
            if own and is_stacked:
                others = {dim - (dim > self.dim): each for dim, each in selection.items() if dim != self.dim}
                result.select(self.dim, filled).copy_(part.load(others, device, dtype))
            elif own:
                result.narrow(self.dim, filled, sum(n for _, n in own)).copy_(
                    part.load({**selection, self.dim: own}, device, dtype)
                )
            start, filled = end, filled + sum(n for _, n in own)
        return result


@dataclass
class Computed(Source):
    """A tensor that can only be made whole. It is dropped as soon as the part is taken."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], torch.Tensor]

    def read(self, selection: Selection) -> torch.Tensor:
        return select(self.make(), selection)

    def held(self) -> Source:
        return Computed(self.shape, self.dtype, self.make().detach)


@dataclass
class FromRankZero(Source):
    """Ranks that were seeded differently made different weights, and all take rank 0's."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], torch.Tensor]
    _agreed: torch.Tensor | None = None

    def agree(self, world: World) -> None:
        """Every rank calls this, just before it reads its part."""
        self._agreed = world.agreed(world.run_on_all(self.make))

    def read(self, selection: Selection) -> torch.Tensor:
        return self.held().read(selection)

    def held(self) -> Source:
        tensor, self._agreed = self._agreed, None
        assert tensor is not None, "the ranks must agree first"
        return Computed(self.shape, self.dtype, tensor.detach)


def from_rank_zero(like: torch.Tensor, make: Callable[[], torch.Tensor]) -> Source:
    return FromRankZero(tuple(like.shape), like.dtype, make)


def select(tensor: torch.Tensor, selection: Selection) -> torch.Tensor:
    """A contiguous copy of a part of a tensor."""
    tensor = tensor.detach()
    for dim, runs in selection.items():
        tensor = torch.cat([tensor.narrow(dim, start, length) for start, length in runs], dim)
    return tensor.contiguous() if selection else tensor.clone(memory_format=torch.contiguous_format)
