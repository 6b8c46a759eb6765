"""Named axes over ranks."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from meshwright.errors import ShardingError
from meshwright.sharding.sizes import Size, apply, product, quotient

Axes: TypeAlias = tuple[tuple[str, int, int], ...]
"""Of a finer mesh: each axis's name and size, and the axis of the given mesh of which it is a factor."""
MOST_RANKS = 1 << 16
"""The planner's time grows with the number of ranks."""


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """Named axes over ranks in row-major order. A value: it needs no process group.

    >>> Mesh(dp=2, tp=3).group(rank=4, axis=1)
    (3, 4, 5)
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    _proportions: tuple[tuple[int, ...], ...] = field(default=(), compare=False)
    _axes: Axes = field(default=(), compare=False)
    _coarser: Mesh | None = field(default=None, compare=False)

    def __init__(self, /, **axes: int) -> None:
        if not axes:
            raise ShardingError("Mesh() has no axis. Name at least one, as in Mesh(tp=2).")
        for name, size in axes.items():
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise ShardingError(f"Mesh axis {name!r} has size {size!r}. Use a whole number from 1 up.")
        if math.prod(axes.values()) > MOST_RANKS:
            raise ShardingError(
                f"A mesh has at most {MOST_RANKS:,} ranks, and the sizes of {' x '.join(axes)} give more. "
                "Use smaller axes."
            )
        object.__setattr__(self, "names", tuple(axes))
        object.__setattr__(self, "shape", tuple(axes.values()))
        object.__setattr__(self, "ranks", tuple(range(math.prod(axes.values()))))

    @classmethod
    def of(cls, ranks: Sequence[Any], names: Sequence[str]) -> Mesh:
        """A mesh of explicit ranks, nested one level per axis: `Mesh.of([[0, 1], [2, 3]], ("dp", "tp"))`."""
        names = (names,) if isinstance(names, str) else tuple(names)
        try:
            grid = np.asarray(ranks)
        except ValueError:
            raise ShardingError(f"Mesh.of({ranks!r}): rows differ in length. Make them equal.") from None
        if grid.ndim != len(names) or len(set(names)) != len(names):
            raise ShardingError(f"Mesh.of({ranks!r}, {names!r}): give {grid.ndim} distinct axis names.")
        flat = tuple(grid.flatten().tolist())
        if grid.dtype.kind not in "iu" or min(flat) < 0 or len(set(flat)) != len(flat):
            raise ShardingError(f"Mesh.of({ranks!r}): ranks must be distinct whole numbers from 0 up.")
        mesh = cls(**dict(zip(names, grid.shape, strict=True)))
        object.__setattr__(mesh, "ranks", flat)
        return mesh

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """The position of `rank` along each axis."""
        at = self._position(rank)
        return tuple(at // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape))

    def group(self, rank: int, axis: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `axis` only, in that axis's order."""
        stride = math.prod(self.shape[axis:][1:])
        first = self._position(rank) - self.coordinates(rank)[axis] * stride
        return self.ranks[first : first + stride * self.shape[axis] : stride]

    def _groups(self, axis: int) -> list[list[int]]:
        """Every `group` along `axis`, once."""
        grid = np.reshape(self.ranks, self.shape).swapaxes(axis, -1)
        return list(grid.reshape(-1, self.shape[axis]).tolist())

    def _position(self, rank: int) -> int:
        # The planner asks for every rank, so a search would take quadratic time.
        if 0 <= rank < len(self.ranks) and self.ranks[rank] == rank:
            return rank
        if rank not in self.ranks:
            raise ShardingError(f"Rank {rank} is not in {self!r}.")
        return self.ranks.index(rank)

    def share(self, axis: int, units: Size, index: int) -> tuple[Size, Size]:
        """The first unit and the number of units at `index`. The first ranks take the remainder."""
        parts = self.shape[axis]
        if weights := self._proportions and self._proportions[axis]:
            start, end = (
                apply(
                    "floordiv",
                    apply("add", product(units, sum(weights[:at])), sum(weights) - 1),
                    sum(weights),
                )
                for at in (index, index + 1)
            )
            return start, apply("add", end, product(-1, start))
        if (even := quotient(units, parts)) is not None:
            return product(even, index), even
        extra = apply("min", apply("mod", units, parts), index)
        start = apply("add", product(apply("floordiv", units, parts), index), extra)
        return start, apply("floordiv", apply("add", units, parts - 1 - index), parts)

    def _slice(self, positions: dict[int, int]) -> Mesh:
        """The sub-mesh at these positions along some axes."""
        grid = np.reshape(self.ranks, self.shape)[
            tuple(positions.get(a, slice(None)) for a in range(self.ndim))
        ]
        names = [name for axis, name in enumerate(self.names) if axis not in positions]
        return Mesh.of(np.atleast_1d(grid).tolist(), names or self.names[-1:])

    def _with_proportions(self, proportions: tuple[tuple[int, ...], ...]) -> Mesh:
        """The same mesh, dealing along each axis in these proportions, or evenly where there are none."""
        mesh = copy.copy(self)
        object.__setattr__(mesh, "_proportions", proportions)
        return mesh

    @property
    def _given(self) -> Mesh:
        """The mesh as the user wrote it."""
        return self._coarser or self._with_proportions(())

    @property
    def _parents(self) -> list[int]:
        """For each axis, the one of the given mesh that it is part of."""
        return [parent for _, _, parent in self._axes] or list(range(self.ndim))

    def _finer(self, axes: Axes) -> Mesh:
        """The same ranks in the same order, under axes that are factors of the given ones."""
        if not axes:
            return self._given
        mesh = Mesh(**{name: size for name, size, _ in axes})
        vars(mesh).update(ranks=self.ranks, _axes=axes, _coarser=self._given)
        return mesh

    def _renumbered(self) -> Mesh:
        """A job numbers its ranks from 0, and a plan may have been made for others."""
        mesh = copy.copy(self)
        vars(mesh).update(ranks=tuple(np.argsort(np.argsort(self.ranks)).tolist()))
        return mesh

    def __repr__(self) -> str:
        if self.ranks == tuple(range(self.size)):
            axes = (f"{name}={size}" for name, size in zip(self.names, self.shape, strict=True))
            return f"Mesh({', '.join(axes)})"
        return f"Mesh.of({np.reshape(self.ranks, self.shape).tolist()}, {self.names})"
