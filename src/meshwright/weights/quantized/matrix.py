"""A quantized matrix in a file, of which any rows and columns can be read without the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from meshwright.quantization.encoding import Encoding, Quantized
from meshwright.weights.sources import Selection, Source

Indices: TypeAlias = NDArray[np.int64]
_WIDEST_GAP = 16
"""Rows that are closer than this are read together, with those between them."""


class Matrix(ABC):
    """Its rows are a layer's outputs, and its columns the inputs."""

    name: str
    """For messages."""
    shape: tuple[int, int]
    encoding: Encoding
    unit = 1
    """Columns are read in multiples of this."""
    is_stored_by_column = False
    """A few rows then lie all over its bytes."""

    def groups(self) -> Indices | None:
        """The group of each column, unless each group is a run of columns."""
        return None

    @abstractmethod
    def pick(self, rows: Indices, columns: slice, groups: slice, device: torch.device) -> Quantized:
        """`groups` are those of the `columns`. The result may be on the host, or on `device`."""


class StoredMatrix(Matrix):
    """What a format's reader derives from."""

    @abstractmethod
    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized: ...

    def pick(self, rows: Indices, columns: slice, groups: slice, device: torch.device) -> Quantized:
        ranges = runs_in(np.sort(rows), _WIDEST_GAP)
        found = Quantized.cat([self.read(each, columns, groups) for each in ranges])
        held = np.concatenate([np.arange(each.start, each.stop) for each in ranges])
        return _rows_at(found, np.searchsorted(held, rows))


class _Derived(Matrix):
    def __init__(self, first: Matrix, rows: int) -> None:
        self.name, self.shape, self.encoding = first.name, (rows, first.shape[1]), first.encoding
        self.unit, self.is_stored_by_column, self._first = first.unit, first.is_stored_by_column, first

    def groups(self) -> Indices | None:
        return self._first.groups()


class Reordered(_Derived):
    def __init__(self, matrix: Matrix, rows: Indices) -> None:
        super().__init__(matrix, len(rows))
        self._rows = rows

    def pick(self, rows: Indices, columns: slice, groups: slice, device: torch.device) -> Quantized:
        return self._first.pick(self._rows[rows], columns, groups, device)


class Concatenated(_Derived):
    """Of matrices that `are_alike`, and whose columns are in the same groups."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        self._parts, self._ends = parts, np.cumsum([part.shape[0] for part in parts])
        super().__init__(parts[0], int(self._ends[-1]))

    def pick(self, rows: Indices, columns: slice, groups: slice, device: torch.device) -> Quantized:
        owners, found = np.searchsorted(self._ends, rows, side="right"), []
        for owner in np.unique(owners):
            part = self._parts[owner]
            own = rows[owners == owner] - self._ends[owner] + part.shape[0]
            found.append(part.pick(own, columns, groups, device))
        return _rows_at(Quantized.cat(found), owners.argsort(kind="stable").argsort())


def are_alike(matrices: Sequence[Matrix]) -> bool:
    return len({(each.encoding, each.shape[1], each.unit) for each in matrices}) == 1


def runs_in(ascending: Indices, widest_gap: int = 1) -> list[slice]:
    runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > widest_gap) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def part_of(source: Source, *by_dim: slice) -> torch.Tensor:
    """A dim that is wanted whole is not selected, so that its rows are read in one piece."""
    runs = {dim: [(each.start, each.stop - each.start)] for dim, each in enumerate(by_dim)}
    return source.read({dim: own for dim, own in runs.items() if own != [(0, source.shape[dim])]})


def matrices_in(source: Source) -> list[Source]:
    """Of a matrix, or a stack of them."""
    if len(source.shape) == 2:
        return [source]
    return [_Entry(source.shape[1:], source.dtype, source, index) for index in range(source.shape[0])]


@dataclass
class _Entry(Source):
    shape: tuple[int, ...]
    dtype: torch.dtype
    stack: Source
    index: int

    def read(self, selection: Selection) -> torch.Tensor:
        return self.stack.read({0: [(self.index, 1)]} | {dim + 1: runs for dim, runs in selection.items()})[0]


def divided(run: slice, size: int) -> slice:
    """The units of `size` elements that hold a run."""
    return slice(run.start // size, -(-run.stop // size))


def trimmed(run: slice, size: int) -> slice:
    """Where the run lies among the elements of `divided(run, size)`."""
    return slice(run.start % size, run.start % size + run.stop - run.start)


def _rows_at(found: Quantized, places: Indices) -> Quantized:
    if np.array_equal(places, np.arange(len(found.codes))):
        return found
    return found.map(lambda each: each[torch.from_numpy(places).to(each.device)])
