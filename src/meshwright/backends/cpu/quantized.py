"""Quantized weights whose products and values come from the code in c/."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.cpu import abi
from meshwright.backends.cpu.library import library
from meshwright.backends.cpu.products import multiply_in_c
from meshwright.distributed.world import World
from meshwright.quantization.packed import Packed
from meshwright.quantization.weight import QuantizedWeight
from meshwright.torch_compat import is_observed

_BACKWARD_ELEMENTS = 1 << 18
_BACKWARD_ROWS = 256
"""Each block of the backward pass reads and writes the whole result, so it should have many terms."""


def adopt(weights: Sequence[QuantizedWeight], world: World) -> None:
    """On all ranks or on none, so that replicas round alike."""
    has_kernels = bool(_kernels() and _kernels().mw_has_float16())
    if all(vote for (vote,) in world.numbers(has_kernels)):
        for weight in weights:
            weight.packed = weight.packed.as_kind(NativePacked)


class NativePacked(Packed):
    @functools.cached_property
    def description(self) -> Tensor:
        """The bytes of a `Quantized`."""
        encoding, arrays = self.encoding, (getattr(self, name) for name in abi.QUANTIZED_ARRAYS)
        kind = {4: "four bits", 5: "five bits", 6: "six bits", 8: "eight bits"}[encoding.bits]
        kind = "e4m3" if encoding.is_float else "codebook" if encoding.levels else kind
        fields = [0 if each is None else each.data_ptr() for each in arrays]
        fields += [abi.QUANTIZED_KINDS.index(kind), abi.DTYPES[encoding.scale_dtype], encoding.zero]
        fields += [self.rows, self.columns, self.groups.shape[1], len(self.blocks), self.scales.shape[2]]
        return torch.tensor(fields, dtype=torch.int64, device="cpu")

    def dequantize(self, expert: int, rows: slice, dtype: torch.dtype) -> Tensor:
        if dtype not in abi.FLOATS or is_observed():
            return super().dequantize(expert, rows, dtype)
        result = torch.empty((rows.stop - rows.start, self.columns), dtype=dtype, device="cpu")
        self._write(result, expert, rows.start)
        return result

    def dense(self, dtype: torch.dtype) -> Tensor:
        if dtype not in abi.FLOATS or is_observed():
            return super().dense(dtype)
        result = torch.empty((self.experts, self.rows, self.columns), dtype=dtype, device="cpu")
        for expert, matrix in enumerate(result):
            self._write(matrix, expert, 0)
        return result

    def multiply(self, x: Tensor, bias: Tensor | None = None, expert: int = 0) -> Tensor:
        if not (_can_read(x, self.columns) and (bias is None or _can_read(bias, self.rows))):
            return super().multiply(x, bias, expert)
        result = x.new_empty((len(x), self.rows))
        start = None if bias is None else bias.expand(result.shape)
        fields = (*abi.matrix(x), 0, abi.DTYPES[x.dtype], 0, 0, *abi.matrix(start), *abi.matrix(result))
        product, own = (
            abi.PRODUCT.pack(*fields, len(x), self.rows, self.columns, 0, 0),
            self.description.data_ptr(),
        )
        if _kernels().mw_multiply_quantized(product, own, expert, torch.get_num_threads()):
            raise MemoryError("There is no memory for a matrix product.")
        return result

    def multiply_back(self, gradient: Tensor, expert: int = 0) -> Tensor:
        if not _can_read(gradient, self.rows):
            return super().multiply_back(gradient, expert)
        result = gradient.new_empty((len(gradient), self.columns), dtype=torch.float32)
        step = max(1, _BACKWARD_ELEMENTS // self.columns // _BACKWARD_ROWS) * _BACKWARD_ROWS
        for first in range(0, self.rows, step):
            rows = slice(first, min(first + step, self.rows))
            weight = self.dequantize(expert, rows, gradient.dtype)
            multiply_in_c(gradient[:, rows], weight.T, result if first else None, result)
        return result.to(gradient.dtype)

    def _write(self, matrix: Tensor, expert: int, first: int) -> None:
        where = (abi.MATRIX.pack(*abi.matrix(matrix)), expert, first, len(matrix))
        _kernels().mw_dequantize(self.description.data_ptr(), *where, torch.get_num_threads())


def _kernels() -> Any:
    return library(quantized=True)


def _can_read(tensor: Tensor, width: int) -> bool:
    """Otherwise torch has a message for the user, or something to add."""
    return (
        tensor.shape[-1] == width
        and tensor.dtype in abi.FLOATS
        and abi.has_memory(tensor)
        and not is_observed()
    )
