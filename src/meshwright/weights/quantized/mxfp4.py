"""MXFP4, in which gpt-oss has its experts."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from meshwright.quantization.encoding import E2M1, Encoding, Quantized, powers_of_two, unpack_bits
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.format import Format, Tensors, is_listed
from meshwright.weights.quantized.matrix import StoredMatrix, matrices_in, part_of
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Source

_ENCODING = Encoding(4, 32, torch.bfloat16, levels=E2M1)


class Mxfp4(Format):
    modules_to_not_convert: list[str] | None = None

    def weights(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedSource]]:
        for key in tensors.stems("_blocks"):
            codes = tensors.take(f"{key}_blocks", [torch.uint8], (None, None, None, 16))
            scales = tensors.take(f"{key}_scales", [torch.uint8, torch.float8_e8m0fnu], codes.shape[:3])
            pairs = zip(matrices_in(codes), matrices_in(scales), strict=True)
            matrices = [_Matrix(f"{key} in {tensors.name}", *pair) for pair in pairs]
            yield key, QuantizedSource(matrices, ndim=3, is_transposed=True)

    def encoding_of(self, layer: Layer) -> Encoding | None:
        return (
            _ENCODING
            if layer.kind == "experts" and not is_listed(layer.path, self.modules_to_not_convert)
            else None
        )


class _Matrix(StoredMatrix):
    encoding, unit = _ENCODING, _ENCODING.group

    def __init__(self, name: str, codes: Source, scales: Source) -> None:
        self.name, self._codes, self._scales = name, codes, scales
        self.shape = (codes.shape[0], codes.shape[1] * self.unit)

    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized:
        codes = unpack_bits(part_of(self._codes, rows, groups).flatten(1), 4)
        return Quantized(codes, powers_of_two(part_of(self._scales, rows, groups)))
