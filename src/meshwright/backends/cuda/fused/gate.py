"""`activation(gate) * up` in one launch, and both of its gradients in another."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshwright.backends.cuda.fused import rows
from meshwright.backends.cuda.fused.rows import rounded, starts
from meshwright.lowering.autograd_collectives import first_order_only

_WIDEST_BLOCK = 1024
WIDEST = 65535 * _WIDEST_BLOCK
"""A grid's second dim ends there."""


@triton.jit
def _opening(x, ACTIVATION: tl.constexpr):
    """The activation is `x` times the first result. The second is the derivative of the first."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        slope = share * (1 - share)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        share = 0.5 * (1 + tl.erf(0.7071067811865476 * x))
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return share, slope


# fmt: off
@triton.jit(do_not_specialize=["count", "middle", "inner"])
def _gated(
    gate, up, of_result, first, second, count, middle, inner,
    gate0, gate1, gate2, up0, up1, up2, result0, result1, result2, own0, own1, own2,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    # fmt: on
    """Writes the result to `first`; or, given its gradient, those of the inputs to `first` and `second`."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < count)[:, None] & (column < WIDTH)
    place = starts(row, middle, inner, own0, own1, own2) + column
    x = tl.load(gate + starts(row, middle, inner, gate0, gate1, gate2) + column, inside, 0.0).to(tl.float32)
    y = tl.load(up + starts(row, middle, inner, up0, up1, up2) + column, inside, 0.0).to(tl.float32)
    share, slope = _opening(x, ACTIVATION)
    activated = rounded(x * share, first.dtype.element_ty)
    if of_result is None:
        tl.store(first + place, (activated * y).to(first.dtype.element_ty), inside)
    else:
        start = starts(row, middle, inner, result0, result1, result2)
        gradient = tl.load(of_result + start + column, inside, 0.0).to(tl.float32)
        tl.store(first + place, (gradient * y * (share + x * slope)).to(first.dtype.element_ty), inside)
        tl.store(second + place, (gradient * activated).to(first.dtype.element_ty), inside)


def gated(gate: Tensor, up: Tensor, activation: str, of_result: Tensor | None = None) -> list[Tensor]:
    """Given `of_result`, the gradients of `gate` and `up`."""
    gate, up = rows.dense(gate), rows.dense(up)
    first, second = rows.empty_like(gate, gate.dtype), None
    if of_result is not None:
        of_result, second = rows.dense(of_result), torch.empty_like(first)
    (count, *dims), width = rows.counts(gate), gate.shape[-1]
    block = min(rows.block_for(width), _WIDEST_BLOCK)
    height = min(rows.TILE // block, 64)
    arguments = (gate, up, of_result, first, second, count, *dims)
    strides = (*rows.strides(gate), *rows.strides(up), *rows.strides(of_result), *rows.strides(first))
    grid, warps = (-(-count // height), -(-width // block)), rows.warps_for(block * height)
    rows.launch(_gated, grid, *arguments, *strides, activation, width, block, height, warps=warps)
    return [first] if second is None else [first, second]


def differentiable_gated(gate: Tensor, up: Tensor, activation: str) -> list[Tensor]:
    return [_Gated.apply(gate, up, activation)]


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, activation: str) -> Any:
        context.activation = activation
        context.set_materialize_grads(False)
        context.save_for_backward(gate, up)
        return gated(gate, up, activation)[0]

    @staticmethod
    @first_order_only
    def backward(context: Any, of_result: Tensor | None) -> Any:
        if of_result is None:
            return None, None, None
        gate, up = context.saved_tensors
        return *gated(gate, up, context.activation, of_result), None
