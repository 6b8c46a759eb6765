"""Large float32 matrix products on the processors where torch's default library runs at half speed.

MKL uses AVX-512 on Intel's processors only. oneDNN, which torch also ships, uses it on any.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.tensor_types import PLAIN_TYPES
from meshwright.torch_compat import onednn_linear

NARROWEST = 64
"""For a matrix with a shorter side, oneDNN is no faster."""
_FEWEST_ROWS = 5
_FEWEST_TERMS = 1 << 22


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor:
    """`F.linear`, of `weight.T` if `transposed`. oneDNN does it where the tensors are plain and large."""
    weight = weight.T if transposed else weight
    if not _suits(x, weight, bias):
        return F.linear(x, weight, bias)
    result: Tensor = _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return result


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    outputs, inputs = weight.shape
    return (
        x.numel() >= _FEWEST_ROWS * inputs
        and x.numel() * outputs >= _FEWEST_TERMS
        and x.shape[-1] == inputs
        and all(_is_plain(each) for each in (x, weight, bias) if each is not None)
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape, bias.stride()) == ((outputs,), (1,)))
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = context.needs_input_grad
        context.save_for_backward(x if for_weight else None, weight if for_x else None)
        context.is_transposed = not weight.is_contiguous()
        return onednn_linear(_rows(x), weight, bias).resize_(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        x, weight = context.saved_tensors
        of_bias = gradient.sum_to_size(gradient.shape[-1]) if context.needs_input_grad[2] else None
        if torch.is_grad_enabled():  # for gradients of gradients
            of_weight = None if x is None else gradient.flatten(0, -2).T @ x.flatten(0, -2)
            return None if weight is None else gradient @ weight, of_weight, of_bias
        rows, of_x, of_weight = _rows(gradient), None, None
        if weight is not None:
            of_x = onednn_linear(rows, weight.T).resize_(*gradient.shape[:-1], weight.shape[1])
        if x is not None:  # laid out as the weight is, or autograd would copy it
            columns = _rows(x).T
            of_weight = (
                onednn_linear(columns, rows.T).T if context.is_transposed else onednn_linear(rows.T, columns)
            )
        return of_x, of_weight, of_bias


def _rows(tensor: Tensor) -> Tensor:
    """A dense matrix, with rows of zeros up to one of four counts in each octave.

    oneDNN spends a millisecond or more on each new shape, and keeps up to a megabyte for it.
    """
    matrix = tensor.flatten(0, -2)
    missing = -len(matrix) % (1 << max(3, len(matrix).bit_length() - 3))
    return (F.pad(matrix, (0, 0, 0, missing)) if missing else matrix).contiguous()
