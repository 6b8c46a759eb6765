"""GPTQ, as GPTQModel and AutoGPTQ save it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from meshwright.quantization.encoding import Encoding, Quantized, centered, integers, unpack_bits
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.format import SCALE_DTYPES, Format, Tensors, Unread, stored_groups
from meshwright.weights.quantized.matrix import Indices, StoredMatrix, divided, part_of, trimmed
from meshwright.weights.quantized.source import QuantizedSource

_ONES = {4: 0x11111111, 8: 0x01010101}
"""The first format subtracts this from each word of zero points, so a zero point of 0 borrows."""


class _Settings(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None


class Gptq(Format):
    bits: int
    group_size: int = -1
    format: str | None = None
    checkpoint_format: str | None = None
    dynamic: dict[str, _Settings | bool | None] | None = None
    desc_act: bool = False
    lm_head: bool = False
    pack_dtype: str = "int32"
    rotation: Any = None
    adapter: Any = None
    activation: Any = None
    is_marlin_format: bool = False

    def __post_init__(self) -> None:
        self.format = (self.format or self.checkpoint_format or "gptq").lower()
        if self.format not in ("gptq", "gptq_v2"):
            raise Unread(f"GPTQ in the format {self.format}")
        if self.pack_dtype != "int32":
            raise Unread(f"GPTQ packed as {self.pack_dtype}")
        for name in ("rotation", "adapter", "activation", "is_marlin_format"):
            if getattr(self, name):
                raise Unread(f"GPTQ with {name}")
        for each in (self, *(self.dynamic or {}).values()):
            if isinstance(each, Gptq | _Settings) and each.bits not in (None, *_ONES):
                raise Unread(f"GPTQ of {each.bits} bits")

    def weights(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedSource]]:
        for path in tensors.stems(".qweight"):
            if (settings := self._settings(path)) is None:
                raise tensors.mismatch(f"{path} is quantized, though `dynamic` leaves it out")
            matrix = _Matrix(
                tensors, path, *settings, is_offset=self.format == "gptq", is_reordered=self.desc_act
            )
            yield f"{path}.weight", QuantizedSource([matrix])

    def encoding_of(self, layer: Layer) -> Encoding | None:
        settings = self._settings(layer.path)
        if settings is None or not (layer.is_in_blocks or (layer.kind == "head" and self.lm_head)):
            return None
        bits, group = settings
        return integers(bits, group if group > 0 else layer.columns, torch.float16, has_zeros=True)

    def _settings(self, path: str) -> tuple[int, int] | None:
        """The bits and the size of a group. The rules that exclude come first."""
        for rule in sorted(self.dynamic or {}, key=lambda each: not each.startswith("-:")):
            if re.match(rule.removeprefix("-:").removeprefix("+:"), path):
                own = (self.dynamic or {})[rule]
                if rule.startswith("-:") or own is False:
                    return None
                own = own if isinstance(own, _Settings) else _Settings()
                return own.bits or self.bits, own.group_size or self.group_size
        return self.bits, self.group_size


class _Matrix(StoredMatrix):
    is_stored_by_column = True

    def __init__(
        self, tensors: Tensors, path: str, bits: int, group: int, *, is_offset: bool, is_reordered: bool
    ) -> None:
        self.name, self.unit, self._ones = f"{path} in {tensors.name}", 32 // bits, _ONES[bits] * is_offset
        self._codes = tensors.take(f"{path}.qweight", [torch.int32], (None, None))
        self.shape = rows, columns = self._codes.shape[1], self._codes.shape[0] * self.unit
        group = group if group > 0 else columns
        count = -(-columns // group)
        self._scales = tensors.take(f"{path}.scales", SCALE_DTYPES, (count, rows))
        self._zeros = tensors.take(f"{path}.qzeros", [torch.int32], (count, -(-rows // self.unit)))
        self._groups = None
        if is_reordered or f"{path}.g_idx" in tensors.left:
            self._groups = tensors.take(f"{path}.g_idx", [torch.int32, torch.int64], (columns,))
        self.encoding = integers(bits, group, self._scales.dtype, has_zeros=True)

    def groups(self) -> Indices | None:
        return stored_groups(self._groups, self.encoding.group, self.name)

    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized:
        bits = self.encoding.bits
        codes = unpack_bits(part_of(self._codes, divided(columns, self.unit), rows).T, bits)
        zeros = unpack_bits(part_of(self._zeros, groups, divided(rows, self.unit)) + self._ones, bits)
        return centered(codes, part_of(self._scales, groups, rows).T, zeros.T[trimmed(rows, self.unit)], bits)
