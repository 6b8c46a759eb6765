"""Cross entropy that reads the logits once in each pass, and makes no copy of them in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshwright.backends.cuda.fused import rows
from meshwright.backends.fusion.losses import MEAN, NONE
from meshwright.lowering.autograd_collectives import first_order_only


@triton.jit(do_not_specialize=["count"])
def _statistics(
    logits, tops, log_sums, count, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
):
    """Each row's largest logit, and the logarithm of its sum of `exp(logit - largest)`."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    source = logits + row.to(tl.int64)[:, None] * stride
    # The lowest finite number, so that a block of masked classes gives 0 and not NaN.
    top, total = tl.full((ROWS,), -3.4028234e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        value = tl.load(source + column, (row < count)[:, None] & (column < WIDTH), 0.0).to(tl.float32)
        value = tl.where(column < WIDTH, value, -float("inf"))
        higher = tl.maximum(top, tl.max(value, 1))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(value - higher[:, None]), 1)
        top = higher
    tl.store(tops + row, top, row < count)
    tl.store(log_sums + row, tl.log(total), row < count)


# fmt: off
@triton.jit(do_not_specialize=["count"])
def _gradient(
    logits, tops, log_sums, targets, of_losses, of_logits, count, stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    # fmt: on
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < WIDTH)
    value = tl.load(logits + row * stride + column, inside, 0.0).to(tl.float32)
    value = value - tl.load(tops + row, row < count, 0.0) - tl.load(log_sums + row, row < count, 0.0)
    chance = tl.exp(tl.where(inside, value, 0.0))
    chance = tl.where(column == tl.load(targets + row, row < count, 0), chance - 1, chance)
    gradient = chance * tl.load(of_losses + row, row < count, 0.0)
    tl.store(of_logits + row * WIDTH + column, gradient.to(of_logits.dtype.element_ty), inside)


def cross_entropy(logits: Tensor, target: Tensor, ignored: int, reduction: int) -> list[Tensor]:
    skipped = target == ignored
    losses = _Losses.apply(logits, target.masked_fill(skipped, 0)).masked_fill(skipped, 0)
    if reduction == NONE:
        return [losses]
    return [losses.sum() / (~skipped).sum() if reduction == MEAN else losses.sum()]


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, target: Tensor) -> Any:
        logits, target = rows.dense(logits), target.contiguous()
        tops, log_sums = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        grid, sizes, warps = _tiling(logits)
        rows.launch(_statistics, grid[:1], logits, tops, log_sums, *sizes, warps=warps)
        context.set_materialize_grads(False)
        context.save_for_backward(logits, tops, log_sums, target)
        # `gather` refuses a class that is out of range, as torch's loss does.
        return tops - logits.gather(1, target[:, None]).squeeze(1) + log_sums

    @staticmethod
    @first_order_only
    def backward(context: Any, of_losses: Tensor | None) -> Any:
        if of_losses is None:
            return None, None
        logits, *saved = context.saved_tensors
        of_logits, (grid, sizes, warps) = logits.new_empty(logits.shape), _tiling(logits)
        rows.launch(_gradient, grid, logits, *saved, of_losses.contiguous(), of_logits, *sizes, warps=warps)
        return of_logits, None


def _tiling(logits: Tensor) -> tuple[tuple[int, int], tuple[int, ...], int]:
    count, width = logits.shape
    block = min(rows.block_for(width), rows.TILE)
    height = min(rows.TILE // block, 64)
    grid = (-(-count // height), -(-width // block))
    return grid, (count, logits.stride(0), width, block, height), rows.warps_for(block * height)
