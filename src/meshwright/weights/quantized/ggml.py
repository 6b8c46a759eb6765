"""The block types of GGUF files. A block has its scales and its codes side by side."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.quantization.encoding import E2M1, Encoding, Quantized, powers_of_two, unpack_bits
from meshwright.weights.quantized.matrix import StoredMatrix, divided, part_of
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.safetensors_file import Stored
from meshwright.weights.sources import Computed, Source

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF = torch.float16


class _Type(NamedTuple):
    encoding: Encoding
    fields: tuple[int, ...]
    """The bytes of each field of a block."""
    decode: Callable[..., Quantized]
    """From the fields, each `[rows, blocks, bytes]`."""


def _half(field: Tensor) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format).view(_HALF)


def _planes(field: Tensor, width: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many numbers in its lowest bits, as many in its next bits, and so on."""
    words = field.clone(memory_format=torch.contiguous_format).view(torch.int64).unflatten(-1, (-1, run // 8))
    mask = ((1 << width) - 1) * 0x0101010101010101
    planes = torch.stack([words >> shift & mask for shift in range(0, 8, width)], -2)
    return planes.flatten(-3).view(torch.uint8)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _planes(low, 4, 16) | unpack_bits(high, 1) * 16


def _k_block(scale: Tensor, minimum: Tensor, sixes: Tensor, codes: Tensor) -> Quantized:
    """Twelve bytes hold eight subscales and eight zero points of six bits each."""
    first, second, rest = sixes.split(4, -1)
    subscales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], -1)
    zeros = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], -1)
    return Quantized(codes, _half(scale), zeros.view(torch.int8), subscales.view(torch.int8), _half(minimum))


def _q6_k(low: Tensor, high: Tensor, subscales: Tensor, scale: Tensor) -> Quantized:
    codes = _planes(low, 4, 64) | _planes(high, 2, 32) * 16
    return Quantized(codes, _half(scale), subscales=subscales.view(torch.int8))


def _nibbles(scale: Tensor, codes: Tensor) -> Quantized:
    return Quantized(_planes(codes, 4, 16), _half(scale))


TYPES = {
    "Q8_0": _Type(Encoding(8, 32, _HALF), (2, 32), lambda d, q: Quantized(q, _half(d))),
    "Q4_0": _Type(Encoding(4, 32, _HALF, zero=8), (2, 16), _nibbles),
    "Q4_1": _Type(
        Encoding(4, 32, _HALF, has_minima=True),
        (2, 2, 16),
        lambda d, m, q: Quantized(_planes(q, 4, 16), _half(d), minima=-_half(m)),
    ),
    "Q5_0": _Type(
        Encoding(5, 32, _HALF, zero=16), (2, 4, 16), lambda d, h, q: Quantized(_five_bits(h, q), _half(d))
    ),
    "Q5_1": _Type(
        Encoding(5, 32, _HALF, has_minima=True),
        (2, 2, 4, 16),
        lambda d, m, h, q: Quantized(_five_bits(h, q), _half(d), minima=-_half(m)),
    ),
    "Q4_K": _Type(
        Encoding(4, 32, _HALF, has_zeros=True, has_minima=True, span=8),
        (2, 2, 12, 128),
        lambda d, m, s, q: _k_block(d, m, s, _planes(q, 4, 32)),
    ),
    "Q5_K": _Type(
        Encoding(5, 32, _HALF, has_zeros=True, has_minima=True, span=8),
        (2, 2, 12, 32, 128),
        lambda d, m, s, h, q: _k_block(d, m, s, _planes(q, 4, 32) | _planes(h, 1, 32) * 16),
    ),
    "Q6_K": _Type(Encoding(6, 16, _HALF, zero=32, span=16), (128, 64, 16, 2), _q6_k),
    "IQ4_NL": _Type(Encoding(4, 32, _HALF, levels=_IQ4_LEVELS), (2, 16), _nibbles),
    "MXFP4": _Type(
        Encoding(4, 32, torch.bfloat16, levels=E2M1),
        (1, 16),
        lambda e, q: Quantized(_planes(q, 4, 16), powers_of_two(e)),
    ),
}


class _Blocks(StoredMatrix):
    def __init__(self, path: Path, offset: int, shape: tuple[int, int], kind: _Type) -> None:
        self.name, self.shape, self.encoding = f"The tensor at byte {offset} of {path}", shape, kind.encoding
        self.unit, self._kind = kind.encoding.group * kind.encoding.span, kind
        self.bytes = Stored((shape[0], shape[1] // self.unit, sum(kind.fields)), torch.uint8, path, offset)

    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized:
        blocks = part_of(self.bytes, rows, divided(columns, self.unit))
        return self._kind.decode(*blocks.split(list(self._kind.fields), -1)).map(lambda each: each.flatten(1))


def ggml_source(path: Path, offset: int, shape: tuple[int, ...], type_name: str) -> Source:
    """The last dim of `shape` is whole blocks. Only a matrix, or a stack of them, stays quantized."""
    kind = TYPES[type_name]
    if len(shape) not in (2, 3):
        rows = ggml_source(path, offset, (math.prod(shape[:-1]), shape[-1]), type_name)
        return Computed(shape, rows.dtype, lambda: rows.read({}).view(shape))
    size = math.prod(_Blocks(path, offset, (shape[-2], shape[-1]), kind).bytes.shape)
    starts = (offset + expert * size for expert in range(math.prod(shape[:-2])))
    return QuantizedSource(
        [_Blocks(path, start, (shape[-2], shape[-1]), kind) for start in starts], len(shape)
    )
