"""AWQ, in the layout that AutoAWQ calls GEMM."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from meshwright.quantization.encoding import Encoding, Quantized, centered, integers, unpack_bits
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.format import SCALE_DTYPES, Format, Tensors, Unread, is_listed
from meshwright.weights.quantized.matrix import StoredMatrix, divided, part_of, trimmed
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Source


class Awq(Format):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    def __post_init__(self) -> None:
        for layout in filter(None, (self.version, self.format)):
            if layout.lower() != "gemm":
                raise Unread(f"AWQ in the layout {layout}")
        if self.backend == "llm-awq":
            raise Unread("AWQ in the layout of llm-awq")
        if self.bits != 4 or not self.zero_point:
            raise Unread(f"AWQ of {self.bits} bits" if self.zero_point else "AWQ without zero points")

    def weights(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedSource]]:
        for path in tensors.stems(".qweight"):
            yield f"{path}.weight", QuantizedSource([_Matrix(tensors, path, self.group_size)])
        for path in tensors.stems(".scales"):
            if f"{path}.qzeros" in tensors.left:
                raise tensors.mismatch(f"it has no {path}.qweight")
            raise Unread(f"AWQ with scaled activations, as in {path}")

    def encoding_of(self, layer: Layer) -> Encoding | None:
        if not layer.is_in_blocks or is_listed(layer.path, self.modules_to_not_convert):
            return None
        group = self.group_size if self.group_size > 0 else layer.columns
        return integers(4, group, torch.float16, has_zeros=True)


class _Matrix(StoredMatrix):
    is_stored_by_column = True

    def __init__(self, tensors: Tensors, path: str, group: int) -> None:
        self.name = f"{path} in {tensors.name}"
        self._codes = tensors.take(f"{path}.qweight", [torch.int32], (None, None))
        columns, words = self._codes.shape
        self.shape, group = (8 * words, columns), group if group > 0 else columns
        count = -(-columns // group)
        self._scales = tensors.take(f"{path}.scales", SCALE_DTYPES, (count, 8 * words))
        self._zeros = tensors.take(f"{path}.qzeros", [torch.int32], (count, words))
        self.encoding = integers(4, group, self._scales.dtype, has_zeros=True)

    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized:
        codes, zeros = _unpacked(self._codes, rows, columns), _unpacked(self._zeros, rows, groups)
        return centered(codes, part_of(self._scales, groups, rows).T, zeros, 4)


def _unpacked(source: Source, rows: slice, columns: slice) -> Tensor:
    """A word holds eight rows: the even ones, and then the odd ones."""
    numbers = unpack_bits(part_of(source, columns, divided(rows, 8)), 4)
    return numbers.view(len(numbers), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)[trimmed(rows, 8)]
