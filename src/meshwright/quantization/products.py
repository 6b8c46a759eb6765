"""The operators that use a quantized weight as it is stored. Only their other operands get gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from meshwright.quantization.packed import Packed, by_expert


def linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """`F.linear`."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        result: Tensor = _Linear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        return result
    return weight.multiply(_rows(x), bias).view(*x.shape[:-1], weight.rows)


def grouped(x: Tensor, weight: Packed, ends: Tensor) -> Tensor:
    """Rows that are sorted by expert, times each expert's matrix."""
    if torch.is_grad_enabled() and x.requires_grad:
        result: Tensor = _Grouped.apply(x, weight, ends)  # type: ignore[no-untyped-call]
        return result
    return weight.multiply_grouped(x, ends)


def lookup(ids: Tensor, weight: Packed, dtype: torch.dtype, start: int, rows: int) -> Tensor:
    """An embedding from the rows that begin at `start` among all `rows`, with zeros for other ranks'."""
    # An id that is out of range fails as in any embedding: at once on a CPU, and with no wait on a device.
    torch.embedding(ids.new_empty((rows, 1), dtype=torch.float32), ids)
    local = ids.flatten().long() - start
    own = local.clamp(0, weight.rows - 1)
    found = weight.lookup(own, dtype)
    if weight.rows < rows:
        found = found.masked_fill((own != local)[:, None], 0)
    return found.view(*ids.shape, weight.columns)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return linear(x, weight, bias).detach()  # no view, so that it may be written to

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        of_x, _, of_bias = context.needs_input_grad
        return (
            _Back.apply(gradient, context.weight, 0) if of_x else None,  # type: ignore[no-untyped-call]
            None,
            _rows(gradient).sum(0) if of_bias else None,
        )


class _Back(torch.autograd.Function):
    """The gradient of a product, which has a gradient of its own."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, weight: Packed, expert: int) -> Tensor:
        context.weight, context.expert = weight, expert
        return (
            weight.multiply_back(_rows(gradient), expert).view(*gradient.shape[:-1], weight.columns).detach()
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, x: Tensor) -> Any:
        weight = context.weight
        return weight.multiply(_rows(x), None, context.expert).view(*x.shape[:-1], weight.rows), None, None


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Packed, ends: Tensor) -> Tensor:
        context.weight = weight
        context.save_for_backward(ends)
        return weight.multiply_grouped(x, ends)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        result = gradient.new_zeros((len(gradient), context.weight.columns))
        for expert, own in by_expert(*context.saved_tensors):
            result[own] = _Back.apply(gradient[own], context.weight, expert)  # type: ignore[no-untyped-call]
        return result, None, None
