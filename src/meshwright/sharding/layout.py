"""Where a tensor's elements are: along each mesh axis it is replicated, split, or a partial sum."""

from __future__ import annotations

import functools
from typing import Final, Literal, TypeAlias

import msgspec

from meshwright.sharding.cut import Cut
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.sizes import Shape, Size, apply, product

REPLICATED: Final[Literal["replicated"]] = "replicated"
PARTIAL: Final[Literal["partial"]] = "partial"


class Split(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    dim: int
    cut: Cut

    def __repr__(self) -> str:
        return f"dim {self.dim} in {self.cut}"


Placement: TypeAlias = Split | Literal["replicated", "partial"] | int
"""A number is an owner: only the ranks at that position along the axis hold the tensor."""
Layout: TypeAlias = tuple[Placement, ...]
"""One placement per mesh axis. Axes that split the same dim have the same cut: each deals out the units
that the axes before it left."""


def replicated(mesh: Mesh) -> Layout:
    return (REPLICATED,) * mesh.ndim


def splits(layout: Layout) -> list[tuple[int, Split]]:
    """Each axis that splits the tensor, with how."""
    return [(axis, placement) for axis, placement in enumerate(layout) if isinstance(placement, Split)]


def owners(layout: Layout) -> dict[int, int]:
    """The owner along each axis that has one."""
    return {axis: placement for axis, placement in enumerate(layout) if isinstance(placement, int)}


def is_absent(layout: Layout, at: tuple[int, ...]) -> bool:
    return any(at[axis] != owner for axis, owner in owners(layout).items())


def is_whole(layout: Layout) -> bool:
    return all(placement == REPLICATED for placement in layout)


def is_valid(layout: Layout) -> bool:
    distinct = {split for _, split in splits(layout)}
    return len(distinct) == len({split.dim for split in distinct})


def held_units(layout: Layout, mesh: Mesh, at: tuple[int, ...]) -> dict[Split, tuple[Size, Size]]:
    """For each split dim, the first unit and the number of units at the coordinates `at`."""
    held: dict[Split, tuple[Size, Size]] = {}
    for axis, split in splits(layout):
        start, units = held.get(split, (0, split.cut.units))
        edge, share = mesh.share(axis, units, at[axis])
        held[split] = (apply("add", start, edge), share)
    return held


def local_shape(shape: Shape, layout: Layout, mesh: Mesh, at: tuple[int, ...]) -> Shape:
    if is_absent(layout, at):
        return (0,)
    local = list(shape)
    for split, (_, share) in held_units(layout, mesh, at).items():
        local[split.dim] = product(share, split.cut.unit_size)
    return tuple(local)


def whole_shape(shape: Shape, layout: Layout) -> Shape:
    """The inverse of `local_shape`."""
    whole = list(shape)
    for placement in layout:
        if isinstance(placement, Split):
            whole[placement.dim] = _whole_size(placement.cut)
    return tuple(whole)


@functools.cache
def _whole_size(cut: Cut) -> Size:
    return product(cut.units, cut.unit_size)
