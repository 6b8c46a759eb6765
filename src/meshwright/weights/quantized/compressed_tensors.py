"""compressed-tensors, as LLM Compressor saves it. Only its settings for weights are used."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from meshwright.quantization.encoding import Encoding, Quantized, centered, integers, unpack_bits
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.format import SCALE_DTYPES, Format, Tensors, Unread, stored_groups
from meshwright.weights.quantized.fp8 import ByteMatrix, Positive, grid
from meshwright.weights.quantized.matrix import Indices, Matrix, StoredMatrix, divided, part_of, trimmed
from meshwright.weights.quantized.source import QuantizedSource

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | None = None
    actorder: str | bool | None = None
    sub_block_structure: Any = None

    def __post_init__(self) -> None:
        if (self.type, self.num_bits) not in (("int", 4), ("int", 8), ("float", 8)):
            raise Unread(f"compressed-tensors with weights of type {self.type} and {self.num_bits} bits")
        if self.strategy not in (None, "tensor", "channel", "group", "block") or self.sub_block_structure:
            raise Unread(f"compressed-tensors with the strategy {self.strategy}")
        if self.type == "float" and not self.symmetric:
            raise Unread("compressed-tensors with asymmetric FP8")

    def block(self, rows: int, columns: int) -> tuple[int, int]:
        """What one scale serves."""
        if self.strategy == "tensor" or (self.strategy is None and self.group_size is None):
            return rows, columns
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        return 1, self.group_size if self.group_size and self.group_size > 0 else columns


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    format: str | None = None


class CompressedTensors(Format):
    config_groups: dict[str, _Group] = msgspec.field(default_factory=dict)
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: Any = None

    def __post_init__(self) -> None:
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise Unread(f"compressed-tensors in the format {sparsity}")
        for name in ("moe_sparsity_config", "transform_config"):
            if getattr(self, name):
                raise Unread(f"compressed-tensors with a {name}")
        for group in self.config_groups.values():
            if group.weights and (group.format or self.format) not in _FORMATS:
                raise Unread(f"compressed-tensors in the format {group.format or self.format}")

    def weights(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedSource]]:
        for path in dict.fromkeys([*tensors.stems(".weight_scale"), *tensors.stems(".weight_packed")]):
            kinds = ("Embedding", "Linear") if "embed" in path.rpartition(".")[2] else ("Linear", "Embedding")
            group = self._group_of(path, *kinds)
            if group is None or group.weights is None:
                raise tensors.mismatch(f"{path} is quantized, though no group of the config has it")
            read = _PackedMatrix if (group.format or self.format) == _PACKED else _byte_matrix
            yield f"{path}.weight", QuantizedSource([read(tensors, path, group.weights)])

    def encoding_of(self, layer: Layer) -> Encoding | None:
        kind = "Embedding" if layer.kind == "embedding" else "Linear"
        group = (
            None
            if any(_matches(each, layer.path, kind) for each in self.ignore or ())
            else self._group_of(layer.path, kind)
        )
        if group is None or (own := group.weights) is None:
            return None
        bits = own.num_bits if (group.format or self.format) == _PACKED else 8
        return integers(bits, own.block(1, layer.columns)[1], torch.bfloat16, has_zeros=not own.symmetric)

    def _group_of(self, path: str, *kinds: str) -> _Group | None:
        """A name counts before a pattern, and that before a class."""
        groups = {target: group for group in self.config_groups.values() for target in group.targets}
        patterns = sorted(each for each in groups if each.startswith("re:") and _matches(each, path))
        return next((groups[each] for each in (path, *patterns, *kinds) if each in groups), None)


def _matches(target: str, path: str, kind: str = "") -> bool:
    return bool(re.match(target[3:], path)) if target.startswith("re:") else target in (path, kind)


def _byte_matrix(tensors: Tensors, path: str, scheme: _Weights) -> Matrix:
    dtype = torch.int8 if scheme.type == "int" else torch.float8_e4m3fn
    codes = tensors.take(f"{path}.weight", [dtype], (None, None))
    block = scheme.block(*codes.shape)
    scales = grid(tensors, f"{path}.weight_scale", list(SCALE_DTYPES), codes.shape, block)
    zeros = (
        None
        if scheme.symmetric
        else grid(tensors, f"{path}.weight_zero_point", [torch.int8], codes.shape, block)
    )
    _require_no_zeros(tensors, path)
    return ByteMatrix(f"{path} in {tensors.name}", codes, scales, zeros, block)


def _require_no_zeros(tensors: Tensors, path: str) -> None:
    """Older checkpoints of a symmetric scheme hold zero points that are all 0."""
    left = tensors.left.pop(f"{path}.weight_zero_point", None)
    if left and left.read({}).float().any():
        raise tensors.mismatch(f"{path} has zero points, though the config calls it symmetric")


class _PackedMatrix(StoredMatrix):
    def __init__(self, tensors: Tensors, path: str, scheme: _Weights) -> None:
        self.name, self.unit = f"{path} in {tensors.name}", 32 // scheme.num_bits
        rows, columns = (
            tensors.take(f"{path}.weight_shape", [torch.int64, torch.int32], (2,)).read({}).tolist()
        )
        if min(rows, columns) < 1:
            raise tensors.mismatch(f"{path}.weight_shape is {[rows, columns]}")
        self.shape, block = (rows, columns), scheme.block(rows, columns)
        self._codes = tensors.take(f"{path}.weight_packed", [torch.int32], (rows, -(-columns // self.unit)))
        self._scales = grid(tensors, f"{path}.weight_scale", list(SCALE_DTYPES), self.shape, block)
        self._block_rows, self._zeros, self._groups = block[0], None, None
        if not scheme.symmetric:
            if block[0] > 1:
                raise Unread(f"compressed-tensors with packed, asymmetric weights by {scheme.strategy}")
            shape = (-(-rows // self.unit), self._scales.shape[1])
            self._zeros = tensors.take(f"{path}.weight_zero_point", [torch.int32], shape)
        _require_no_zeros(tensors, path)
        if scheme.actorder in (True, "group") or f"{path}.weight_g_idx" in tensors.left:
            self._groups = tensors.take(f"{path}.weight_g_idx", [torch.int32, torch.int64], (columns,))
        self.encoding = integers(
            scheme.num_bits, block[1], self._scales.dtype, has_zeros=not scheme.symmetric
        )

    def groups(self) -> Indices | None:
        return stored_groups(self._groups, self.encoding.group, self.name)

    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized:
        bits, blocks, zeros = self.encoding.bits, divided(rows, self._block_rows), None
        codes = unpack_bits(part_of(self._codes, rows, divided(columns, self.unit)), bits)
        own = torch.arange(rows.start, rows.stop, device="cpu") // self._block_rows - blocks.start
        if self._zeros:
            words = part_of(self._zeros, divided(rows, self.unit), groups)
            zeros = unpack_bits(words.T, bits).T[trimmed(rows, self.unit)]
        return centered(codes, part_of(self._scales, blocks, groups)[own], zeros, bits)
