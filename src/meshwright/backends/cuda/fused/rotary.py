"""The rotary embedding of queries and keys in one launch, and its transpose for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshwright.backends.cuda.fused import rows
from meshwright.backends.cuda.fused.rows import rounded, starts
from meshwright.lowering.autograd_collectives import first_order_only

WIDEST = 2048


# fmt: off
@triton.jit
def _rotate_rows(
    tile, x, result, count, middle, inner, x0, x1, x2, result0, result1, result2,
    cos, sin, cos0, cos1, cos2, sin0, sin1, sin2,
    TRANSPOSED: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
    REST_BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    # fmt: on
    row, column = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside = (row < count)[:, None] & (column < HALF)
    source = x + starts(row, middle, inner, x0, x1, x2)
    target = result + starts(row, middle, inner, result0, result1, result2)
    cosines = cos + starts(row, middle, inner, cos0, cos1, cos2) + column
    sines = sin + starts(row, middle, inner, sin0, sin1, sin2) + column
    first = tl.load(source + column, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF + column, inside, 0.0).to(tl.float32)
    low = first * tl.load(cosines, inside, 0.0).to(tl.float32)
    high = second * tl.load(cosines + HALF, inside, 0.0).to(tl.float32)
    low_sine = tl.load(sines, inside, 0.0).to(tl.float32)
    high_sine = tl.load(sines + HALF, inside, 0.0).to(tl.float32)
    if TRANSPOSED:
        low, high = low + second * high_sine, high - first * low_sine
    elif x.dtype.element_ty == cos.dtype.element_ty:  # torch then rounds each step to that dtype
        low = rounded(low, x.dtype.element_ty) - rounded(second * low_sine, x.dtype.element_ty)
        high = rounded(high, x.dtype.element_ty) + rounded(first * high_sine, x.dtype.element_ty)
        low, high = rounded(low, x.dtype.element_ty), rounded(high, x.dtype.element_ty)
    else:
        low, high = low - second * low_sine, high + first * high_sine
    tl.store(target + column, low.to(result.dtype.element_ty), inside)
    tl.store(target + HALF + column, high.to(result.dtype.element_ty), inside)
    if REST > 0:
        later = tl.arange(0, REST_BLOCK)[None, :]
        passes = (row < count)[:, None] & (later < REST)
        rest = tl.load(source + 2 * HALF + later, passes, 0.0).to(tl.float32)
        tl.store(target + 2 * HALF + later, rest.to(result.dtype.element_ty), passes)


# fmt: off
@triton.jit(do_not_specialize=["q_count", "q_middle", "q_inner", "k_count", "k_middle", "k_inner", "q_tiles"])
def _rotate(
    q, new_q, q_count, q_middle, q_inner, q0, q1, q2, new_q0, new_q1, new_q2,
    k, new_k, k_count, k_middle, k_inner, k0, k1, k2, new_k0, new_k1, new_k2,
    cos, sin, cos0, cos1, cos2, sin0, sin1, sin2, q_tiles,
    TRANSPOSED: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr,
    REST_BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    tile = tl.program_id(0)
    if tile < q_tiles:
        _rotate_rows(
            tile, q, new_q, q_count, q_middle, q_inner, q0, q1, q2, new_q0, new_q1, new_q2,
            cos, sin, cos0, cos1, cos2, sin0, sin1, sin2, TRANSPOSED, HALF, BLOCK, REST, REST_BLOCK, ROWS,
        )
    else:
        _rotate_rows(
            tile - q_tiles, k, new_k, k_count, k_middle, k_inner, k0, k1, k2, new_k0, new_k1, new_k2,
            cos, sin, cos0, cos1, cos2, sin0, sin1, sin2, TRANSPOSED, HALF, BLOCK, REST, REST_BLOCK, ROWS,
        )
# fmt: on


def rotate(
    cos: Tensor, sin: Tensor, dtypes: Sequence[torch.dtype], *inputs: Tensor, transposed: bool = False
) -> list[Tensor]:
    cos, sin = rows.dense(cos), rows.dense(sin)
    half, rest = cos.shape[-1] // 2, inputs[0].shape[-1] - cos.shape[-1]
    blocks = rows.block_for(half), rows.block_for(rest or 1)
    height = max(1, min(rows.TILE // 4 // max(blocks), 64))
    results, operands, tiles = [], [], []
    for x, dtype in zip(map(rows.dense, inputs), dtypes, strict=True):
        results.append(result := rows.empty_like(x, dtype))
        operands.append((x, result, *(counts := rows.counts(x)), *rows.strides(x), *rows.strides(result)))
        tiles.append(-(-counts[0] // height))
    angles = (cos, sin, *_broadcast_strides(cos), *_broadcast_strides(sin))
    how = (tiles[0], transposed, half, blocks[0], rest, blocks[1], height)
    rows.launch(_rotate, (sum(tiles),), *operands[0], *operands[-1], *angles, *how, warps=4)
    return results


def differentiable_rotate(
    cos: Tensor, sin: Tensor, dtypes: Sequence[torch.dtype], *inputs: Tensor
) -> Sequence[Tensor]:
    """The angles get no gradient."""
    results: Sequence[Tensor] = _Rotate.apply(cos, sin, dtypes, *inputs)
    return results


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cos: Tensor, sin: Tensor, dtypes: Any, *inputs: Tensor) -> Any:
        results = rotate(cos, sin, dtypes, *inputs)
        context.dtypes = [each.dtype for each in inputs]
        context.set_materialize_grads(False)
        context.save_for_backward(cos, sin)
        context.mark_non_differentiable(
            *(r for r, x in zip(results, inputs, strict=True) if not x.requires_grad)
        )
        return tuple(results)

    @staticmethod
    @first_order_only
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        given = {at: each for at, each in enumerate(gradients) if each is not None}
        dtypes, (cos, sin) = [context.dtypes[at] for at in given], context.saved_tensors
        found = (
            dict(zip(given, rotate(cos, sin, dtypes, *given.values(), transposed=True), strict=True))
            if given
            else {}
        )
        return None, None, None, *map(found.get, range(len(gradients)))


def _broadcast_strides(angles: Tensor) -> tuple[int, ...]:
    return (
        0,
        0,
        0,
        *(stride * (size > 1) for size, stride in zip(angles.shape, angles.stride(), strict=True)),
    )[-4:-1]
