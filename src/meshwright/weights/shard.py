"""How a tensor that one rank holds relates to the whole one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

import torch

from meshwright import torch_compat
from meshwright.capture.object_kinds import IS_INTERNAL, SHARD
from meshwright.distributed.world import World
from meshwright.lowering.autograd_collectives import DifferentiableGroup
from meshwright.lowering.group import Group
from meshwright.lowering.localize import partition_of
from meshwright.sharding.layout import REPLICATED, Layout, held_units, is_absent, local_shape, owners, splits
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.redistribute import route
from meshwright.weights.sources import Selection


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    """Of the weight."""
    shape: tuple[int, ...]
    """Of the whole weight."""
    layout: Layout
    mesh: Mesh
    world: World
    warned: set[tuple[str, int]] = field(default_factory=set)
    """The lines that have had a warning. The shards of a model share it."""
    derived_cuts: frozenset[int] | None = None
    """For a tensor that no longer has the weight's shape: the dims that are cut, counted from the end."""

    @property
    def cuts(self) -> frozenset[int]:
        if self.derived_cuts is not None:
            return self.derived_cuts
        dims = (
            range(len(self.shape)) if owners(self.layout) else (each.dim for _, each in splits(self.layout))
        )
        return frozenset(dim - len(self.shape) for dim in dims)

    @property
    def selection(self) -> Selection:
        return selection(self.layout, self.mesh, self.world.rank)

    @property
    def local_shape(self) -> tuple[int, ...]:
        at = self.mesh.coordinates(self.world.rank)
        shape: Any = local_shape(self.shape, self.layout, self.mesh, at)
        return (0, *self.shape[1:]) if is_absent(self.layout, at) else shape

    def cut_along(self, dims: frozenset[int]) -> Shard:
        return replace(self, derived_cuts=dims)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Differentiably. Every rank must call this."""
        groups = [DifferentiableGroup(each) for each in self.world.groups(self.mesh)]
        with torch_compat.without_subclass_overrides():
            return gather(tensor.to_dense(), self.layout, self.shape, self.mesh, self.world.rank, groups)

    def __deepcopy__(self, memo: object) -> Shard:
        return self


setattr(Shard, IS_INTERNAL, True)


def shard_in(tensor: object) -> Shard | None:
    found: Shard | None = vars(tensor).get(SHARD) if isinstance(tensor, torch.Tensor) else None
    return found


stepped_optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()


def shard_of_state(tensor: torch.Tensor) -> Shard | None:
    """An optimizer's state is of plain tensors, which are split as their parameter is."""
    for optimizer in list(stepped_optimizers):
        for parameter, state in optimizer.state.items():
            if isinstance(state, dict) and any(each is tensor for each in state.values()):
                return shard_in(parameter) if tensor.shape == parameter.shape else None
    return None


def selection(layout: Layout, mesh: Mesh, rank: int) -> Selection:
    at = mesh.coordinates(rank)
    if is_absent(layout, at):
        return {0: [(0, 0)]}
    return {split.dim: split.cut.runs(*units) for split, units in held_units(layout, mesh, at).items()}


def gather(
    tensor: torch.Tensor, layout: Layout, shape: Any, mesh: Mesh, rank: int, groups: Sequence[Group]
) -> torch.Tensor:
    at = mesh.coordinates(rank)
    for step in route(layout, (REPLICATED,) * len(layout)):
        group, placement = groups[step.axis], step.before[step.axis]
        if isinstance(placement, int) and not is_absent(step.after, at):
            own: Any = local_shape(shape, step.after, mesh, at)
            tensor = group.broadcast(tensor, placement, own)
        elif not is_absent(step.after, at):
            tensor = group.gather(tensor, partition_of(step.before, step.axis, mesh, at))
    return tensor
