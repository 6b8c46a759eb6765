"""Quantizes a dense weight as it is read.

Each group is read whole, also where a cut passes through it. Its codes come from operations on single
elements and from sums of whole numbers, so they are the same whatever else is read with it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from meshwright.quantization.encoding import Encoding, Quantized
from meshwright.weights.quantized.matrix import Indices, Matrix, matrices_in, part_of, runs_in
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Source

_STEPS = (14.8, 15.3, 15.8)
"""A group's range is tried as this many steps. With more than 15, its ends are clipped."""
_SMALLEST_SCALE = 2.0**-100


def quantizing(name: str, dense: Source, encoding: Encoding, is_transposed: bool) -> QuantizedSource:
    scratch = _Scratch()
    matrices = [_Rounded(name, each, encoding, is_transposed, scratch) for each in matrices_in(dense)]
    return QuantizedSource(matrices, len(dense.shape), is_transposed)


class _Scratch:
    """Three tensors of floats. New ones for each part would leave the heap full of holes."""

    _memory = torch.empty(3, 0, device="cpu")

    def take(self, shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
        if self._memory.shape[1] < (size := math.prod(shape)):
            self._memory = torch.empty(3, size, dtype=torch.float32, device=device)
        return [each[:size].view(shape) for each in self._memory]


class _Rounded(Matrix):
    def __init__(
        self, name: str, dense: Source, encoding: Encoding, is_transposed: bool, scratch: _Scratch
    ) -> None:
        self._scratch = scratch
        self.name, self.encoding, self.unit, self._dense = name, encoding, encoding.group, dense
        (first, second), self.is_stored_by_column = dense.shape, is_transposed
        self.shape = (second, first) if is_transposed else (first, second)

    def pick(self, rows: Indices, columns: slice, groups: slice, device: torch.device) -> Quantized:
        """Nothing reorders it, so the `rows` ascend."""
        parts = [
            part_of(self._dense, columns, run).T
            if self.is_stored_by_column
            else part_of(self._dense, run, columns)
            for run in runs_in(rows)
        ]
        values, *spare = self._scratch.take((len(rows), groups.stop - groups.start, self.unit), device)
        flat, width = values.flatten(1), columns.stop - columns.start
        flat[:, :width], flat[:, width:] = torch.cat(parts) if parts[1:] else parts[0], 0
        rounded = _to_int8(values, spare[0]) if self.encoding.bits == 8 else _to_int4(values, *spare)
        return rounded.map(lambda each: each.flatten(1))


def _scale(span: Tensor, steps: float) -> Tensor:
    """A group of zeros gets a scale that float16 holds too, as Ascend's kernels need."""
    return (span * (1 / steps)).clamp_min(_SMALLEST_SCALE).masked_fill_(span == 0, 1).bfloat16().float()


def _to_int8(groups: Tensor, codes: Tensor) -> Quantized:
    scales = _scale(torch.abs(groups, out=codes).amax(-1, keepdim=True), 127)
    torch.div(groups, scales, out=codes).round_().clamp_(-127, 127)
    return Quantized(codes.to(torch.int8).view(torch.uint8), scales.bfloat16())


def _to_int4(groups: Tensor, exact: Tensor, codes: Tensor) -> Quantized:
    """With the scale that leaves the least squared error."""
    low, high = groups.amin(-1, keepdim=True).clamp_max(0), groups.amax(-1, keepdim=True).clamp_min(0)
    scales = torch.cat([_scale(high - low, steps) for steps in _STEPS], -1)
    zeros = (7.5 - (high + low) * 0.5 / scales).round_()
    errors = []
    for scale, zero in zip(scales.split(1, -1), zeros.split(1, -1), strict=True):
        torch.div(groups, scale, out=exact).add_(zero)
        error = (
            exact.sub_(torch.round(exact, out=codes).clamp_(0, 15)).mul_(64).round_()
        )  # in 64ths of a step
        errors.append(error.square_().sum(-1, keepdim=True))
    best = (torch.cat(errors, -1) * (scales / scales[..., :1]).square_()).argmin(-1, keepdim=True)
    scale, zero = scales.gather(-1, best), zeros.gather(-1, best)
    torch.div(groups, scale, out=codes).add_(zero).round_().clamp_(0, 15)
    return Quantized(codes.to(torch.uint8), scale.bfloat16(), (zero - 8).to(torch.int8))
