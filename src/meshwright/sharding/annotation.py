"""A user's wish for how a tensor is split."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from meshwright.errors import ShardingError
from meshwright.sharding.layout import REPLICATED, Layout, Split
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.sizes import Shape
from meshwright.sharding.submesh import place_of

Spec = Sequence[str | Sequence[str] | None]


class Annotation(msgspec.Struct, frozen=True, array_like=True):
    dims: tuple[int, ...]
    """For each mesh axis, the dim that it splits, or -1."""
    owners: tuple[int, ...] = ()
    """On a sub-mesh: for each mesh axis, the one position that the sub-mesh has, or -1."""

    @classmethod
    def of(cls, spec: Spec, shape: Sequence[object], mesh: Mesh, where: str) -> Annotation:
        if not isinstance(spec, list | tuple):
            raise ShardingError(f"{where}: {spec!r} is not a spec. Give a tuple with an entry per dim.")
        if len(spec) != len(shape):
            raise ShardingError(
                f"{where}: the spec {spec!r} has {len(spec)} entries for a tensor of {len(shape)} dims. "
                "Give one per dim, with None for a dim that stays whole."
            )
        dims = [-1] * mesh.ndim
        for dim, entry in enumerate(spec):
            names = () if entry is None else entry if isinstance(entry, list | tuple) else (entry,)
            for name in names:
                if name not in mesh.names:
                    raise ShardingError(
                        f"{where}: the spec {spec!r} names the axis {name!r}, which {mesh!r} lacks."
                    )
                if (other := dims[mesh.names.index(name)]) != -1:
                    raise ShardingError(
                        f"{where}: the spec {spec!r} uses the axis {name!r} twice, on dims {other} and "
                        f"{dim}. An axis can split one dim. Use None, or add an axis to the mesh."
                    )
                dims[mesh.names.index(name)] = dim
        return cls(tuple(dims))

    def within(self, part: Mesh, mesh: Mesh, where: str) -> Annotation:
        """This mark on `part`, in terms of the axes of `mesh`."""
        owners, spans = place_of(part, mesh, where)
        return Annotation(tuple(self.dims[span] if span >= 0 else -1 for span in spans), owners)

    def allows(self, layout: Layout, shape: Shape, mesh: Mesh) -> bool:
        """The planner chooses the units of each cut. What has one part or one element stays whole."""
        for axis, (dim, placement) in enumerate(zip(self.dims, layout, strict=False)):
            if dim < 0 or mesh.shape[axis] == 1 or shape[dim] in (0, 1):
                if placement != (self.owners[axis] if self.owners and self.owners[axis] >= 0 else REPLICATED):
                    return False
            elif not (isinstance(placement, Split) and placement.dim == dim):
                return False
        return True
