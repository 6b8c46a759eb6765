"""FP8 with a scale for each block, as DeepSeek-V3 has it. Other formats of a byte a weight are read alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated

import msgspec
import torch

from meshwright.errors import LoadError
from meshwright.quantization.encoding import Encoding, Quantized, powers_of_two
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.format import SCALE_DTYPES, Format, Tensors, Unread, is_listed
from meshwright.weights.quantized.matrix import StoredMatrix, divided, matrices_in, part_of
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Computed, Source

Positive = Annotated[int, msgspec.Meta(gt=0)]
_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)


class Fp8(Format):
    weight_block_size: tuple[Positive, Positive] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None

    def __post_init__(self) -> None:
        if self.fmt != "e4m3":
            raise Unread(f"FP8 of the kind {self.fmt}")
        if self.expert_dtype not in (None, "fp8"):
            raise Unread(f"FP8 with experts in {self.expert_dtype}")

    def weights(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedSource]]:
        for key in [key for key, each in tensors.left.items() if each.dtype == torch.float8_e4m3fn]:
            codes = tensors.take(key, [torch.float8_e4m3fn], (None, None), (None, None, None))
            suffix = "_scale" if f"{key}_scale" in tensors.left else "_scale_inv"  # which multiplies too
            block = self.weight_block_size or (codes.shape[-2], codes.shape[-1])
            scales = grid(tensors, key + suffix, [*SCALE_DTYPES, *_EXPONENTS], codes.shape, block)
            pairs = zip(matrices_in(codes), matrices_in(scales), strict=True)
            matrices = [ByteMatrix(f"{key} in {tensors.name}", *pair, None, block) for pair in pairs]
            yield key, QuantizedSource(matrices, len(codes.shape))
        for key in tensors.stems(".weight_scale_inv"):
            raise tensors.mismatch(f"{key} has scales, but no weight in FP8")

    def encoding_of(self, layer: Layer) -> Encoding | None:
        skipped = self.modules_to_not_convert or self.ignored_layers
        if layer.kind in ("head", "embedding") or is_listed(layer.path, skipped):
            return None
        group = self.weight_block_size[1] if self.weight_block_size else layer.columns
        return Encoding(8, group, torch.float32, is_float=True)


def grid(
    tensors: Tensors, key: str, dtypes: list[torch.dtype], shape: tuple[int, ...], block: tuple[int, int]
) -> Source:
    """A number for each block of a weight of this shape. A grid of one block may lack its dims."""
    wanted = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    shorter = [wanted[:ndim] for ndim in range(len(wanted)) if math.prod(wanted[ndim:]) == 1]
    found = tensors.take(key, dtypes, wanted, *shorter)
    return (
        found if found.shape == wanted else Computed(wanted, found.dtype, lambda: found.read({}).view(wanted))
    )


class ByteMatrix(StoredMatrix):
    """Of int8 or e4m3, with a `grid` of scales and perhaps one of zero points."""

    def __init__(
        self, name: str, codes: Source, scales: Source, zeros: Source | None, block: tuple[int, int]
    ) -> None:
        self.name, self.shape, self._block_rows = name, (codes.shape[0], codes.shape[1]), block[0]
        self._codes, self._scales, self._zeros = codes, scales, zeros
        dtype = torch.bfloat16 if scales.dtype in _EXPONENTS else scales.dtype
        self.encoding = Encoding(
            8, block[1], dtype, is_float=codes.dtype != torch.int8, has_zeros=zeros is not None
        )

    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized:
        codes, blocks = part_of(self._codes, rows, columns).view(torch.uint8), divided(rows, self._block_rows)
        if self.encoding.is_float and (codes & 127).max() == 127:
            raise LoadError(f"{self.name} holds NaN, so its file is damaged. Download it again.")
        scales = part_of(self._scales, blocks, groups)
        scales = powers_of_two(scales) if scales.dtype in _EXPONENTS else scales
        own = torch.arange(rows.start, rows.stop, device="cpu") // self._block_rows - blocks.start
        zeros = part_of(self._zeros, blocks, groups)[own] if self._zeros else None
        return Quantized(codes, scales[own], zeros)
