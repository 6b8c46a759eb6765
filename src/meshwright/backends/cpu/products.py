"""Chooses who multiplies two matrices: our C code, or one of the libraries in torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.cpu import abi
from meshwright.backends.cpu.library import library, processor
from meshwright.torch_compat import onednn_is_faster, onednn_linear

PRODUCTS = {
    "aten.linear.default": ("input", "weight", "bias"),
    "aten.addmm.default": ("mat1", "mat2", "self"),
    "aten.mm.default": ("self", "mat2", ""),
    "aten.matmul.default": ("self", "other", ""),
}
"""The names of the rows, the matrix and the bias."""

Multiply: TypeAlias = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
"""From `x, weight, start, out` to `out`, which then holds `start + x @ weight.T`.

They are matrices of any floats, but `start` may also be one row, or `out` itself. `out` is dense."""

_AMX = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}
_ARITHMETIC = {torch.bfloat16: ("avx512_bf16", "bf16"), torch.float16: ("avx512_fp16",)}
"""As Linux names the extensions that multiply these dtypes."""
_FEW_ROWS = 4
_FEWEST_TERMS = 1 << 22
"""With fewer, oneDNN is no faster."""
_BLOCK_ELEMENTS = 1 << 20
"""So much of a weight is widened at a time."""


def has_arithmetic(dtype: torch.dtype) -> bool:
    return dtype not in _ARITHMETIC or not processor().isdisjoint(_ARITHMETIC[dtype])


def rows_for_library(dtype: torch.dtype, elements: float = math.inf) -> float:
    """From how many rows on a matrix is left to torch. From C the way there is long, so its size counts.

    Only oneDNN has code for AMX. For float32, torch has MKL, which is slow on AMD's processors, or OpenBLAS.
    """
    if _AMX.get(dtype) in processor() and torch.backends.mkldnn.is_available():
        return max(16, (1 << 23) / max(1, elements))
    if dtype == torch.float32 and "AuthenticAMD" not in processor():
        return max(256, (1 << 27) / max(1, elements))
    return math.inf


def multiply_in_c(x: Tensor, weight: Tensor, start: Tensor | None, out: Tensor) -> Tensor:
    """For tensors with memory of their own, where there is a `library`."""
    (rows, k), n, kernels = x.shape, len(weight), library()
    if kernels is None or rows >= rows_for_library(weight.dtype):
        return multiply_in_torch(x, weight, start, out)
    matrices = x, weight, None if start is None else start.expand(rows, n), out
    fields = (field for each in matrices for field in abi.matrix(each))
    if kernels.mw_multiply(abi.PRODUCT.pack(*fields, rows, n, k, 0, 0), torch.get_num_threads()):
        raise MemoryError("There is no memory for a matrix product.")
    return out


def multiply_in_torch(x: Tensor, weight: Tensor, start: Tensor | None, out: Tensor) -> Tensor:
    """Where the processor has no arithmetic for a narrow weight, torch is far faster with float32."""
    if len(x) <= _FEW_ROWS or has_arithmetic(weight.dtype):
        return _multiply_as_weight(x, weight, start, out)
    wide, step = x.float(), max(64, _BLOCK_ELEMENTS // max(1, weight.shape[1]))
    for first in range(0, len(weight), step):
        own = slice(first, first + step)
        _multiply_as_weight(
            wide, weight[own].float(), None if start is None else start[..., own], out[:, own]
        )
    return out


def _multiply_as_weight(x: Tensor, weight: Tensor, start: Tensor | None, out: Tensor) -> Tensor:
    x = x.to(weight.dtype)
    if _suits_onednn(x, weight):
        found = onednn_linear(_padded(x), weight)[: len(x)]
    elif out.dtype != weight.dtype or (start is not None and start.dtype != weight.dtype):
        found = F.linear(x, weight)
    else:
        return torch.mm(x, weight.T, out=out) if start is None else torch.addmm(start, x, weight.T, out=out)
    return out.copy_(found) if start is None else torch.add(start, found.to(out.dtype), out=out)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        weight.dtype == torch.float32
        and onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and len(x) > _FEW_ROWS
        and len(x) * weight.numel() >= _FEWEST_TERMS
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and abi.has_memory(x)
        and abi.has_memory(weight)
    )


def _padded(matrix: Tensor) -> Tensor:
    """With rows of zeros up to one of four counts in each octave.

    oneDNN spends a millisecond or more on each new shape, and keeps up to a megabyte for it.
    """
    missing = -len(matrix) % (1 << max(3, len(matrix).bit_length() - 3))
    return (F.pad(matrix, (0, 0, 0, missing)) if missing else matrix).contiguous()
