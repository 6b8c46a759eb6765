"""bitsandbytes' NF4 and FP4. Its blocks run on from one row into the next."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor

from meshwright.quantization.encoding import Encoding, Quantized, unpack_bits
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.format import Format, Tensors, Unread, is_listed
from meshwright.weights.quantized.fp8 import Positive
from meshwright.weights.quantized.matrix import StoredMatrix, divided, part_of, trimmed
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.safetensors_file import Stored

_STATE = ".quant_state.bitsandbytes__"
_STORAGE = (torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32)
_USUAL_BLOCK = 64


class Bitsandbytes(Format):
    load_in_4bit: bool = False
    llm_int8_skip_modules: list[str] | None = None

    def __post_init__(self) -> None:
        if not self.load_in_4bit:
            raise Unread("bitsandbytes of 8 bits (LLM.int8)")

    def weights(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedSource]]:
        for state in [key for key in tensors.left if _STATE in key]:
            key = state.partition(_STATE)[0]
            try:
                text = tensors.take(state, [torch.uint8], (None,)).read({}).numpy().tobytes()
                settings = msgspec.json.decode(text, type=_State)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise tensors.mismatch(f"{state} is damaged ({error})") from None
            yield key, QuantizedSource([_Matrix(tensors, key, settings)])

    def encoding_of(self, layer: Layer) -> Encoding | None:
        skipped = self.llm_int8_skip_modules
        is_skipped = layer.kind == "head" if skipped is None else is_listed(layer.path, skipped)
        if is_skipped or layer.kind == "embedding":
            return None
        return Encoding(4, math.gcd(layer.columns, _USUAL_BLOCK), torch.float32)


class _State(msgspec.Struct):
    shape: tuple[Positive, Positive]
    blocksize: Positive
    nested_blocksize: Positive | None = None
    nested_offset: float = 0.0


class _Matrix(StoredMatrix):
    def __init__(self, tensors: Tensors, key: str, state: _State) -> None:
        self.name, self.shape, self._state = f"{key} in {tensors.name}", state.shape, state
        (rows, columns), floats = state.shape, [torch.float32]
        size, blocks = -(-rows * columns // 2), -(-rows * columns // state.blocksize)
        codes = tensors.take(key, _STORAGE)
        if not isinstance(codes, Stored) or math.prod(codes.shape) * codes.dtype.itemsize != size:
            raise tensors.mismatch(f"{key} is not the {size} bytes that its shape {list(state.shape)} needs")
        self._codes = dataclasses.replace(
            codes, shape=(size,) if columns % 2 else (rows, columns // 2), dtype=torch.uint8
        )
        self._nested = None
        if state.nested_blocksize:
            self._nested = (
                tensors.take(f"{key}.nested_quant_map", floats, (256,)),
                tensors.take(f"{key}.nested_absmax", floats, (-(-blocks // state.nested_blocksize),)),
            )
        self._scales = tensors.take(f"{key}.absmax", [torch.uint8] if self._nested else floats, (blocks,))
        levels = tuple(tensors.take(f"{key}.quant_map", floats, (16,)).read({}).tolist())
        if not all(map(math.isfinite, levels)):
            raise tensors.mismatch(f"{key}.quant_map is not finite")
        self.encoding = Encoding(4, math.gcd(columns, state.blocksize), torch.float32, levels=levels)

    def read(self, rows: slice, columns: slice, groups: slice) -> Quantized:
        width = self.shape[1]
        flat = slice(rows.start * width, rows.stop * width)
        if width % 2:
            codes = _nibbles(part_of(self._codes, divided(flat, 2)))[trimmed(flat, 2)].view(-1, width)[
                :, columns
            ]
        else:
            codes = _nibbles(part_of(self._codes, rows, divided(columns, 2)))[:, trimmed(columns, 2)]
        blocks = divided(flat, self._state.blocksize)
        starts = torch.arange(flat.start, flat.stop, self.encoding.group, device="cpu").view(len(codes), -1)
        return Quantized(
            codes, self._read_scales(blocks)[starts[:, groups] // self._state.blocksize - blocks.start]
        )

    def _read_scales(self, blocks: slice) -> Tensor:
        scales, size = part_of(self._scales, blocks), self._state.nested_blocksize
        if not (self._nested and size):
            return scales
        outer = torch.arange(blocks.start, blocks.stop, device="cpu") // size - blocks.start // size
        levels, factors = self._nested[0].read({}), part_of(self._nested[1], divided(blocks, size))
        return levels[scales.int()] * factors[outer] + self._state.nested_offset


def _nibbles(packed: Tensor) -> Tensor:
    """The high one of each byte comes first."""
    return unpack_bits(packed << 4 | packed >> 4, 4)
