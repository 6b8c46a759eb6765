"""Where the mesh of an annotation lies in the mesh of a plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meshwright.errors import ShardingError
from meshwright.sharding.mesh import Mesh


class Place(NamedTuple):
    owners: tuple[int, ...]
    """For each axis of the plan, the one position that the sub-mesh has, or -1. Empty if it has all ranks."""
    spans: tuple[int, ...]
    """For each axis of the plan, the axis of the sub-mesh that runs along it, or -1."""


class NeedsFinerMesh(ShardingError):
    """The sub-mesh is a slice of `finer`, as ranks 0 and 1 are of four ranks seen as two rows."""

    def __init__(self, message: str, finer: Mesh) -> None:
        super().__init__(message)
        self.finer = finer


def place_of(part: Mesh, mesh: Mesh, where: str) -> Place:
    if not isinstance(part, Mesh) or not set(part.ranks) <= set(mesh.ranks):
        raise ShardingError(
            f"{where}: this annotation is on {part!r}, which is not within the plan's {mesh._given!r}. Plan "
            "on a mesh that has all its ranks."
        )
    if place := _place(part, mesh):
        return place
    message = (
        f"{where}: this annotation is on {part!r}, which is neither the plan's {mesh._given!r} nor a slice "
        "of it. A sub-mesh must be one of the equal blocks or strides into which the plan's mesh divides, "
        "as ranks [2, 3] and [1, 3] are of Mesh(tp=4)."
    )
    for finer in _finer_meshes(mesh):
        if place := _place(part, finer):
            raise NeedsFinerMesh(message, _named_after(part, place, finer, mesh))
    raise ShardingError(message)


def _place(part: Mesh, mesh: Mesh) -> Place | None:
    positions = [mesh.ranks.index(rank) for rank in part.ranks]
    owners, spans = [], []
    for parts, along in zip(
        mesh.shape, np.unravel_index(np.reshape(positions, part.shape), mesh.shape), strict=True
    ):
        varying = [axis for axis in range(part.ndim) if np.diff(along, axis=axis).any()]
        if len(varying) > 1:
            return None
        spans.append(varying[0] if varying else -1)
        owners.append(-1 if varying or parts == 1 else int(along.flat[0]))
    sizes = (
        math.prod(n for n, span in zip(mesh.shape, spans, strict=True) if span == axis)
        for axis in range(part.ndim)
    )
    return Place(tuple(owners) if max(owners) >= 0 else (), tuple(spans)) if (*sizes,) == part.shape else None


def _finer_meshes(mesh: Mesh) -> Iterator[Mesh]:
    """Those with the fewest axes first."""
    for factors in sorted(itertools.product(*map(_factorings, mesh.shape)), key=lambda f: sum(map(len, f))):
        yield mesh._finer(
            tuple(
                (name if len(sizes) == 1 else f"{name}.{index}", size, parent)
                for name, parent, sizes in zip(mesh.names, mesh._parents, factors, strict=True)
                for index, size in enumerate(sizes)
            )
        )


def _factorings(size: int, most: int = 3) -> list[tuple[int, ...]]:
    firsts = [first for first in range(2, size) if size % first == 0 and most > 1]
    return [(size,), *((first, *rest) for first in firsts for rest in _factorings(size // first, most - 1))]


def _named_after(part: Mesh, place: Place, finer: Mesh, mesh: Mesh) -> Mesh:
    """A new axis that is one of the sub-mesh's takes its name, where that is free."""
    axes = []
    for (name, size, parent), span in zip(finer._axes, place.spans, strict=True):
        is_same = name not in mesh.names and span >= 0 and size == part.shape[span]
        axes.append(
            (part.names[span] if is_same and part.names[span] not in finer.names else name, size, parent)
        )
    return mesh._finer(tuple(axes))
