"""Stored tensors in another order. Quantized ones stay quantized, and dense ones are read in parts."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Selection, Source


def with_rows(source: Source, rows: torch.Tensor) -> Source:
    """Picks along the outputs of a matrix, or of a stack of them, or along a vector."""
    if isinstance(source, QuantizedSource):
        return source.with_rows(rows)
    dim = max(len(source.shape) - 2, 0)
    return _Picked(
        (*source.shape[:dim], len(rows), *source.shape[dim + 1 :]), source.dtype, source, dim, rows
    )


def transposed(source: Source) -> Source:
    if isinstance(source, QuantizedSource):
        return source.mT
    return _Transposed((*source.shape[:-2], source.shape[-1], source.shape[-2]), source.dtype, source)


@dataclass(eq=False)
class _Picked(Source):
    shape: tuple[int, ...]
    dtype: torch.dtype
    whole: Source
    dim: int
    rows: torch.Tensor

    def read(self, selection: Selection) -> torch.Tensor:
        if 0 in (shape := self.shape_of(selection)):
            return torch.empty(shape, dtype=self.dtype, device="cpu")
        runs = selection.get(self.dim, [(0, len(self.rows))])
        stored, order = torch.cat([self.rows[a : a + n] for a, n in runs]).unique(return_inverse=True)
        lengths = (stored - torch.arange(len(stored), device="cpu")).unique_consecutive(return_counts=True)[1]
        starts = stored[lengths.cumsum(0) - lengths]
        own = list(zip(starts.tolist(), lengths.tolist(), strict=True))
        return self.whole.read({**selection, self.dim: own}).index_select(self.dim, order)


@dataclass(eq=False)
class _Transposed(Source):
    shape: tuple[int, ...]
    dtype: torch.dtype
    whole: Source

    def read(self, selection: Selection) -> torch.Tensor:
        last = len(self.shape) - 1
        swapped = {last: last - 1, last - 1: last}
        return self.whole.read(
            {swapped.get(dim, dim): runs for dim, runs in selection.items()}
        ).mT.contiguous()
