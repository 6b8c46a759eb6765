"""Reads any rows and columns of quantized matrices into a `Packed`, a few rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from meshwright.backends.cpu.allocator import return_freed_memory
from meshwright.errors import LoadError
from meshwright.quantization.encoding import Quantized
from meshwright.quantization.packed import TILE, WORD, Packed
from meshwright.weights.quantized.matrix import Indices, Matrix

_FEWEST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 17, 1 << 24
"""That are read at a time."""
_PARTS_OF_A_SQUARE = 8
"""A wider model has larger layers, beside which larger parts still take little memory."""
_PASSES = 8
"""Over a matrix that is stored by column, each of which takes a short read for every column."""


class _Columns(NamedTuple):
    """Where a rank's columns of one matrix go, and what has to be read for them."""

    order: Indices
    """As in `Packed`, and so are the next two."""
    groups: Indices
    blocks: Indices
    read: slice
    read_groups: slice
    picked: Indices
    """For each place, its column among those read. Likewise for each group and each block."""
    picked_groups: Indices
    picked_blocks: Indices


def pack(matrices: Sequence[Matrix], rows: Indices, columns: Indices, device: torch.device) -> Packed:
    """The matrices are alike, and there is at least one of them, one row and one column."""
    usual = _place(matrices[0], columns, None)
    placed = [usual if (stored := m.groups()) is None else _place(m, columns, stored) for m in matrices]
    words = max(len(each.groups) for each in placed)
    groups = np.stack([np.pad(each.groups, (0, words - len(each.groups)), "edge") for each in placed])
    order = np.stack([_padded(each.order, words * WORD, -1) for each in placed])
    is_in_order = words * WORD == len(columns) and (order == np.arange(len(columns))).all()

    def table(indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(device, torch.int32)

    packed = Packed.empty(
        matrices[0].encoding,
        (len(matrices), len(rows), len(columns)),
        table(groups),
        table(max((each.blocks for each in placed), key=len)),
        None if is_in_order else table(order),
    )
    for expert, (matrix, own) in enumerate(zip(matrices, placed, strict=True)):
        width = own.read.stop - own.read.start
        picks = (
            _padded(own.picked, words * WORD, 0),
            own.picked_blocks,
            *[own.picked_groups] * 2,
            own.picked_blocks,
        )
        indices = list(map(_as_index, picks))
        elements = _FEWEST_ELEMENTS if device.type == "cpu" else _DEVICE_ELEMENTS
        elements = max(elements, min(matrix.shape) ** 2 // _PARTS_OF_A_SQUARE)
        step = max(elements // width, len(rows) // _PASSES if matrix.is_stored_by_column else 0, TILE)
        step -= step % TILE
        for first in range(0, len(rows), step):
            found = matrix.pick(rows[first : first + step], own.read, own.read_groups, device)
            picked = zip(found, indices, strict=True)
            packed.fill(expert, first, Quantized._make(None if t is None else t[:, at] for t, at in picked))
        _require_finite(packed, expert, matrix.name)
    return_freed_memory()
    return packed


def _place(matrix: Matrix, columns: Indices, stored_groups: Indices | None) -> _Columns:
    """Sorts the columns by group, and pads each group to whole words."""
    size, span, unit = matrix.encoding.group, matrix.encoding.span, matrix.unit
    every = np.arange(matrix.shape[1]) // size if stored_groups is None else stored_groups
    read = slice(int(columns[0]) // unit * unit, min((int(columns[-1]) // unit + 1) * unit, matrix.shape[1]))
    read_groups = slice(int(every[read].min()), int(every[read].max()) + 1)
    used, counts = np.unique(every[columns], return_counts=True)
    words = -(-counts // WORD)
    padding = np.cumsum(words * WORD - counts) - (words * WORD - counts)
    order = np.full(words.sum() * WORD, -1)
    order[np.arange(len(columns)) + padding.repeat(counts)] = every[columns].argsort(kind="stable")
    used_blocks, blocks = np.unique(used // span, return_inverse=True)
    return _Columns(
        order,
        np.arange(len(used)).repeat(words),
        blocks,
        read,
        read_groups,
        columns[order] - read.start,
        used - read_groups.start,
        used_blocks - read_groups.start // span,
    )


def _padded(indices: Indices, size: int, value: int) -> Indices:
    return np.pad(indices, (0, size - len(indices)), constant_values=value)


def _as_index(indices: Indices) -> slice | Tensor:
    is_run = (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_run else torch.from_numpy(indices)


def _require_finite(packed: Packed, expert: int, name: str) -> None:
    extremes = [
        end for each in (packed.scales, packed.minima) if each is not None for end in each[expert].aminmax()
    ]
    if not torch.stack(extremes).isfinite().all():
        raise LoadError(
            f"{name} has values or scales that are not finite, so its file is damaged or its quantization "
            "failed. Download it again, or use another checkpoint."
        )
