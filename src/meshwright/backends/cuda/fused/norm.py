"""A norm of each row, with the residual add before it, in one launch. RMS norms also have a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshwright.backends.cuda.fused import rows
from meshwright.backends.cuda.fused.rows import rounded, starts
from meshwright.backends.fusion.norms import NormForm
from meshwright.lowering.autograd_collectives import first_order_only

WIDEST = 16384
"""A row has to fit in one program's registers."""
_MOST_TERMS = 512
"""Of the weight's gradient. Each program sums its own rows, so the order of the sum never changes."""


# fmt: off
@triton.jit(do_not_specialize=["count", "middle", "inner"])
def _forward(
    x, residual, weight, bias, result, total, count, middle, inner,
    x0, x1, x2, residual0, residual1, residual2, result0, result1, result2, eps,
    CENTERS: tl.constexpr, OFFSET: tl.constexpr, NORMED: tl.constexpr, SCALED: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    # fmt: on
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside = (row < count)[:, None] & (column < WIDTH)
    place = starts(row, middle, inner, result0, result1, result2) + column
    value = tl.load(x + starts(row, middle, inner, x0, x1, x2) + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        start = starts(row, middle, inner, residual0, residual1, residual2)
        value += tl.load(residual + start + column, inside, 0.0).to(tl.float32)
        value = rounded(value, total.dtype.element_ty)
        tl.store(total + place, value.to(total.dtype.element_ty), inside)
    if CENTERS:
        value = tl.where(inside, value - (tl.sum(value, 1) / WIDTH)[:, None], 0.0)
    value = rounded(value * tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None], NORMED)
    if weight is not None:
        value *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    if bias is not None:
        value += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(result + place, rounded(value, SCALED).to(result.dtype.element_ty), inside)


# fmt: off
@triton.jit(do_not_specialize=["count", "middle", "inner"])
def _backward(
    x, weight, of_result, of_total, of_x, of_weight, count, middle, inner,
    x0, x1, x2, result0, result1, result2, total0, total1, total2, own0, own1, own2, eps,
    OFFSET: tl.constexpr, NORMED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    # fmt: on
    column = tl.arange(0, BLOCK)[None, :]
    terms = tl.zeros((ROWS, BLOCK), tl.float32)
    first = tl.program_id(0) * ROWS
    while first < count:
        row = first + tl.arange(0, ROWS)
        inside = (row < count)[:, None] & (column < WIDTH)
        value = tl.load(x + starts(row, middle, inner, x0, x1, x2) + column, inside, 0.0).to(tl.float32)
        start = starts(row, middle, inner, result0, result1, result2)
        gradient = tl.load(of_result + start + column, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
        normed = tl.where(inside, value * scale, 0.0)
        if of_weight is not None:
            terms += gradient * rounded(normed, NORMED)
        if weight is not None:
            gradient *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
        gradient = scale * (gradient - normed * (tl.sum(gradient * normed, 1) / WIDTH)[:, None])
        if of_total is not None:
            start = starts(row, middle, inner, total0, total1, total2)
            gradient += tl.load(of_total + start + column, inside, 0.0).to(tl.float32)
        start = starts(row, middle, inner, own0, own1, own2)
        tl.store(of_x + start + column, gradient.to(of_x.dtype.element_ty), inside)
        first += tl.num_programs(0) * ROWS
    if of_weight is not None:
        tl.store(of_weight + tl.program_id(0) * WIDTH + column, tl.sum(terms, 0)[None, :], column < WIDTH)


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, form: NormForm
) -> list[Tensor]:
    x, residual, weight, bias = (t if t is None else rows.dense(t) for t in (x, residual, weight, bias))  # type: ignore[assignment]
    result, total, (count, *dims) = rows.empty_like(x, form.result), None, rows.counts(x)
    if residual is not None:
        total = torch.empty_like(result, dtype=torch.promote_types(x.dtype, residual.dtype))
    width, block, height = _tile(x)
    arguments = (x, residual, weight, bias, result, total, count, *dims)
    strides = (*rows.strides(x), *rows.strides(residual), *rows.strides(result))
    how = (form.eps, form.centers, form.offset, rows.DTYPES[form.normed], rows.DTYPES[form.scaled])
    grid, warps = (-(-count // height),), rows.warps_for(block * height)
    rows.launch(_forward, grid, *arguments, *strides, *how, width, block, height, warps=warps)
    return [result] if total is None else [result, total]


def differentiable_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, _: None, form: NormForm
) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _RMSNorm.apply(x, residual, weight, form)
    return results


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, residual: Any, weight: Any, form: NormForm) -> Any:
        result, *total = norm(x, residual, weight, None, form)
        context.form = form
        context.set_materialize_grads(False)
        context.save_for_backward(total[0] if total else x, weight)
        if not any(context.needs_input_grad[:2]):
            context.mark_non_differentiable(*total)
        return result, *total

    @staticmethod
    @first_order_only
    def backward(context: Any, of_result: Tensor | None, of_total: Tensor | None = None) -> Any:
        for_x, for_residual, for_weight, _ = context.needs_input_grad
        of_x, of_weight = of_total, None
        if of_result is not None:
            x, weight = context.saved_tensors
            of_x, of_weight = _gradients(x, weight, of_result, of_total, for_weight, context.form)
        return of_x if for_x else None, of_x if for_residual else None, of_weight, None


def _gradients(
    x: Tensor, weight: Any, of_result: Any, of_total: Any, for_weight: bool, form: NormForm
) -> tuple[Tensor, Tensor | None]:
    x = rows.dense(x)
    weight, of_result, of_total = (t if t is None else rows.dense(t) for t in (weight, of_result, of_total))
    of_x, (count, *dims), (width, block, height) = rows.empty_like(x, x.dtype), rows.counts(x), _tile(x)
    programs = min(-(-count // height), _MOST_TERMS)
    terms = x.new_empty((programs, width), dtype=torch.float32) if for_weight else None
    arguments = (x, weight, of_result, of_total, of_x, terms, count, *dims)
    strides = (*rows.strides(x), *rows.strides(of_result), *rows.strides(of_total), *rows.strides(of_x))
    how = (form.eps, form.offset, rows.DTYPES[form.normed], width, block, height)
    rows.launch(_backward, (programs,), *arguments, *strides, *how, warps=rows.warps_for(block * height))
    return of_x, None if terms is None else terms.sum(0)


def _tile(x: Tensor) -> tuple[int, int, int]:
    block = rows.block_for(x.shape[-1])
    return x.shape[-1], block, max(1, min(rows.TILE // block, 64))
