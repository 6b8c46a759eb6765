"""A quantized weight that is not in memory yet. It stays so when it is stacked, joined or reordered."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.quantization.weight import QuantizedWeight
from meshwright.weights.quantized.matrix import Concatenated, Matrix, Reordered, are_alike
from meshwright.weights.quantized.packing import pack
from meshwright.weights.sources import Selection, Source


class QuantizedSource(Source):
    """`[rows, columns]`, or with `ndim` 3 one such matrix for each expert. `read` and `load` dequantize."""

    dtype = torch.float32

    def __init__(self, matrices: Sequence[Matrix], ndim: int = 2, is_transposed: bool = False) -> None:
        self.matrices, self.ndim, self.is_transposed = tuple(matrices), ndim, is_transposed
        self.encoding = matrices[0].encoding
        self.shape = (len(matrices), *matrices[0].shape[:: -1 if is_transposed else 1])[-ndim:]

    @property
    def bits_per_weight(self) -> float:
        return self.encoding.bits_per_weight

    def pack(self, selection: Selection, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A `QuantizedWeight`, unless the selection is empty."""
        if 0 in (shape := self.shape_of(selection)):
            return torch.empty(shape, dtype=dtype, device=device)
        indices = [
            np.concatenate([np.arange(start, start + n) for start, n in selection.get(dim, [(0, size)])])
            for dim, size in enumerate(self.shape)
        ]
        matrices = [self.matrices[each] for each in indices[0]] if self.ndim == 3 else self.matrices
        rows, columns = indices[-2:][:: -1 if self.is_transposed else 1]
        return QuantizedWeight(pack(matrices, rows, columns, device), self.ndim, dtype, self.is_transposed)

    def read(self, selection: Selection) -> Tensor:
        return self.load(selection, torch.device("cpu"), self.dtype)

    def load(self, selection: Selection, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.pack(selection, device, dtype).to_dense()

    def with_rows(self, rows: Tensor) -> QuantizedSource:
        """These rows of each matrix, in this order."""
        indices = rows.long().numpy()
        matrices = [Reordered(each, indices) for each in self.matrices]
        return QuantizedSource(matrices, self.ndim, self.is_transposed)

    @property
    def mT(self) -> QuantizedSource:
        return QuantizedSource(self.matrices, self.ndim, not self.is_transposed)

    def contiguous(self) -> QuantizedSource:
        return self

    def __deepcopy__(self, memo: object) -> QuantizedSource:
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Those that transformers converts checkpoints with."""
        given, settings = args[0], [*args[1:], *(kwargs or {}).values()]
        if function is torch.transpose and sorted(dim % given.ndim - given.ndim for dim in settings) == [
            -2,
            -1,
        ]:
            return given.mT
        if function is torch.chunk and given._is_of_rows(settings[1] if settings[1:] else 0):
            return tuple(map(given.with_rows, torch.arange(given.matrices[0].shape[0]).chunk(settings[0])))
        dense = super().__torch_function__(function, types, args, kwargs)
        if dense is NotImplemented:
            return dense
        if (joined := _joined(given, dense.dim, is_stacked=function is torch.stack)) is None:
            name = next(each for each in given if isinstance(each, cls)).matrices[0].name
            warnings.warn(
                f"{name} is quantized otherwise than what the model joins it with, so they are held "
                "dequantized, which takes more memory.",
                stacklevel=1,
            )
        return joined or dense

    def _is_of_rows(self, dim: int) -> bool:
        return dim % self.ndim == self.ndim - (1 if self.is_transposed else 2)


def _joined(parts: Sequence[Any], dim: int, is_stacked: bool) -> QuantizedSource | None:
    if not all(isinstance(each, QuantizedSource) for each in parts):
        return None
    first, matrices = parts[0], [matrix for part in parts for matrix in part.matrices]
    if not are_alike(matrices) or len({each.is_transposed for each in parts}) > 1:
        return None
    if dim == 0 and first.ndim + is_stacked == 3:
        return QuantizedSource(matrices, 3, first.is_transposed)
    if is_stacked or not first._is_of_rows(dim):
        return None
    by_expert = list(zip(*(each.matrices for each in parts), strict=True))
    for own, *others in ([each.groups() for each in members] for members in by_expert):
        if not all(np.array_equal(own, each) for each in others):
            return None
    return QuantizedSource([Concatenated(each) for each in by_expert], first.ndim, first.is_transposed)
