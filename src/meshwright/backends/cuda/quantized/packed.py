"""A quantized weight whose methods launch Triton's kernels."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.cuda.fused import rows as launching
from meshwright.backends.cuda.quantized import kernels
from meshwright.backends.quantized_checks import FLOATS, can_bypass_torch
from meshwright.quantization.packed import TILE, Packed

_SLOTS, _SLOT_WARPS = 128, 8
"""Each thread gets eight rows of one slot, and a program has 8 KiB of codes under way."""
_ROWS, _WORDS = 64, 8
"""The block of a weight that is dequantized at once."""
_LOW, _HIGH = 16, 64
"""The rows of an input in such a block's product."""
_MOST_ROWS = 128
"""With more, writing the values out for cuBLAS costs less than dequantizing them again and again."""
_LONE_ROWS = 8
"""So many rows of a mixture's input are about one token's, and so each has an expert of its own."""
_SPARSE_ROWS = 512
"""Beyond this, experts get high blocks however many they are."""
_WARPS_AT_ONCE = 2048
"""What keeps a large GPU's memory busy. It is not the device's own number, so that replicas round alike."""
_FEWEST_STEPS = 4
"""Of a term. A shorter one would not pay for the launch that adds the terms."""
_ADDED = 512


@dataclass(frozen=True, eq=False)
class TritonPacked(Packed):
    """Only the products that were tried are fused. For the others it dequantizes blocks for cuBLAS."""

    dtype: torch.dtype
    """Of the inputs."""
    is_stack: bool
    """Its products are grouped."""

    def dequantize(self, expert: int, rows: slice, dtype: torch.dtype) -> Tensor:
        if dtype not in FLOATS or not can_bypass_torch():
            return super().dequantize(expert, rows, dtype)
        return self._dequantized(None, expert, rows.start // TILE, rows.stop - rows.start, dtype)

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        if not (dtype == self.dtype and len(ids) and ids.device == self.device and can_bypass_torch()):
            return super().lookup(ids, dtype)
        return self._dequantized(ids.long().contiguous(), 0, 0, len(ids), dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None, expert: int = 0) -> Tensor:
        fits = self._can_read(x, self.columns) and (bias is None or self._can_read(bias, self.rows))
        if self.is_stack or not fits or len(x) > (2 * _LOW if x.dtype == torch.float32 else _MOST_ROWS):
            return super().multiply(x, bias, expert)
        return self._product(x, bias, None)

    def multiply_grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        if not (self.is_stack and self._can_read(x, self.columns) and len(ends) == self.experts):
            return super().multiply_grouped(x, ends)
        return self._product(x, None, ends.int().contiguous())

    def _can_read(self, tensor: Tensor, width: int) -> bool:
        """Otherwise torch has a message for the user, or something to add."""
        is_usual = (tensor.shape[-1], tensor.dtype, tensor.device) == (width, self.dtype, self.device)
        return is_usual and len(tensor) > 0 and can_bypass_torch()

    @functools.cached_property
    def _arguments(self) -> tuple[Any, ...]:
        arrays = (self.codes, self.high, self.scales, self.zeros, self.subscales, self.minima, self.levels)
        sizes = (*self.codes.shape[:3], len(self.blocks), self.scales.shape[2])
        form = (self.encoding.bits, self.encoding.zero, self.encoding.is_float)
        return arrays, (self.groups, self.blocks, self.order), self.rows, self.columns, *sizes, form

    def _dequantized(
        self, ids: Tensor | None, expert: int, tile: int, count: int, dtype: torch.dtype
    ) -> Tensor:
        result = self.groups.new_empty((count, self.columns), dtype=dtype)
        grid = (-(-count // _ROWS) * -(-self.groups.shape[1] // _WORDS),)
        arguments = (result, ids, expert, tile, count, *self._arguments, _ROWS, _WORDS)
        launching.launch(kernels.dequantize, grid, *arguments, warps=4)
        return result

    def _product(self, x: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
        x, count = x.contiguous(), len(x)
        x = x.clone() if x.data_ptr() % 16 else x
        lone, low = _limits(self.experts, self.is_stack)
        if count <= lone:
            kernel, shape, warps = kernels.row_by_row, [_SLOTS], _SLOT_WARPS
            across, depth, step = self.codes.shape[1], count, _SLOTS // (1 + (self.encoding.bits == 8))
        else:
            height, step = (_LOW if count <= low else _HIGH), _WORDS
            if x.dtype == torch.float32:  # without tensor cores, a larger block overflows the registers
                height, step = _LOW, 2
            kernel, shape, warps = kernels.in_blocks, [height, _ROWS, step], 4
            down = -(-count // height) + (0 if ends is None else min(self.experts, count))
            across, depth = down * -(-self.rows // _ROWS), 1
        steps = -(-self.groups.shape[1] // step)
        splits = max(1, min(_WARPS_AT_ONCE // (across * depth * warps), steps // _FEWEST_STEPS))
        stretch = -(-steps // splits) * step
        splits = -(-self.groups.shape[1] // stretch)
        result = x.new_empty((count, self.rows))
        terms = x.new_empty((splits, count, self.rows) if splits > 1 else (1,), dtype=torch.float32)
        written = (result, terms, *((x, 0) if bias is None else (bias.contiguous(), 1)))
        arguments = (
            x,
            *written,
            ends,
            count,
            stretch,
            *self._arguments,
            launching.block_for(self.experts + 1),
        )
        launching.launch(kernel, (across, splits, depth), *arguments, *shape, warps=warps)
        if splits > 1:
            size, grid = result.numel(), (-(-result.numel() // _ADDED),)
            launching.launch(kernels.add_terms, grid, *written, self.rows, size, splits, _ADDED, warps=4)
        return result


def counts_for_each_kernel(experts: int, is_stack: bool) -> tuple[int, ...]:
    lone, low = _limits(experts, is_stack)
    return lone, lone + 1, low + 1


def _limits(experts: int, is_stack: bool) -> tuple[int, int]:
    """The most rows of an input that go one by one, and that go in low blocks."""
    return (min(experts, _LONE_ROWS), min(_LOW * experts, _SPARSE_ROWS)) if is_stack else (1, _LOW)
