"""Kernels see a tensor as rows: a dense last dim, under at most three dims with any strides.

Triton compiles a kernel again when a number becomes 1 or a multiple of 16. So counts of rows are exempt from
that, while strides, whose alignment allows wide loads, are not.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_DIMS = 4
TILE = 4096
"""The elements that one program works on at a time, unless a row has more."""
DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_MOST_ROWS = (1 << 31) - 2 * TILE
"""Rows are counted in 32 bits, where division is quick. Offsets have 64."""


@triton.jit
def starts(row, middle, inner, stride0, stride1, stride2):
    """The offset of each row, as a column."""
    outer = row // inner
    offset = (outer // middle).to(tl.int64) * stride0 + (outer % middle).to(tl.int64) * stride1
    return (offset + (row % inner).to(tl.int64) * stride2)[:, None]


@triton.jit
def rounded(value, DTYPE: tl.constexpr):
    return value.to(DTYPE).to(tl.float32)


def fits(x: Tensor) -> bool:
    return 0 < x.numel() < _MOST_ROWS * x.shape[-1]


def dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def empty_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With its dims in the same order in memory, as torch's elementwise operators leave them."""
    result = torch.empty_like(x, dtype=dtype)
    return result if result.stride(-1) == 1 else x.new_empty(x.shape, dtype=dtype)


def counts(x: Tensor) -> tuple[int, ...]:
    """Of the rows, and of the middle and the inner of the dims that they span."""
    shape = x.shape
    return (x.numel() // shape[-1], *(1, 1, *shape)[-3:-1])


def strides(x: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if x is None else (0, 0, 0, *x.stride())[-4:-1]


def block_for(width: int) -> int:
    return 1 << (width - 1).bit_length()


def warps_for(elements: int) -> int:
    return max(1, min(16, elements // 512))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton uses the current device, wherever the tensors are
        kernel[grid](*arguments, num_warps=warps)
