"""Quantized weights as torch_npu's products want them: a value is `(code + offset) * scale`.

The products take `[columns, rows]` with fewer than 65,536 of each, so a longer matrix lies in panels of equal
width. Their groups are equal too, so a longer group becomes several that repeat its scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.quantization.encoding import Quantized, integers, unpack_bits
from meshwright.quantization.packed import TILE, WORD, Packed

_LONGEST, _GROUP_UNIT = 65535, 32


@dataclass(frozen=True, eq=False)
class Panels(Packed):
    """`codes` are int8 `[experts, panels, columns, width]`, or int32 that each hold eight rows of 4 bits.

    `scales` and `offsets` are `[experts, panels, groups, width]`, in the dtype of the inputs. There are no
    `zeros`. The tables are those of the plain weight.
    """

    offsets: Tensor | None
    group: int
    """The columns that share a scale here."""

    @property
    def width(self) -> int:
        return self.scales.shape[3]

    def dequantize(self, expert: int, rows: slice, dtype: torch.dtype) -> Tensor:
        read = (self._read(expert, panel, own) for _, panel, own in self._pieces(rows))
        parts = [self._dense(expert, *each, dtype) for each in read]
        return (torch.cat(parts) if len(parts) > 1 else parts[0])[: rows.stop - rows.start]

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        panel, row = ids // self.width, ids % self.width
        if self.encoding.bits == 8:
            codes = self.codes[0][panel, :, row]
        else:
            codes = _signed(self.codes[0][panel, :, row // 8] >> (row[:, None] % 8 * 4).int() & 15)
        offsets = None if self.offsets is None else self.offsets[0][panel, :, row]
        return self._dense(0, codes, self.scales[0][panel, :, row], offsets, dtype)

    def plain(self) -> Packed:
        """A copy, with the bits that the weight had before."""
        shape = (self.experts, self.rows, self.columns)
        plain = Packed.empty(self.encoding, shape, self.groups, self.blocks, self.order)
        firsts = [0, *_boundaries(self)]
        picked = torch.tensor([first // self.group for first in firsts], device=self.device)
        for expert, first, panel, own in self._blocks():
            codes, scales, offsets = self._read(expert, panel, own)
            zeros = None if offsets is None or plain.zeros is None else (-offsets[:, picked]).to(torch.int8)
            codes = (codes + self.encoding.zero).contiguous().view(torch.uint8)
            plain.fill(expert, first, Quantized(codes, scales[:, picked].to(plain.scales.dtype), zeros))
        return plain

    def _blocks(self) -> Iterator[tuple[int, int, int, slice]]:
        for expert in range(self.experts):
            for rows in self.row_blocks():
                yield from ((expert, *each) for each in self._pieces(rows))

    def _pieces(self, rows: slice) -> Iterator[tuple[int, int, slice]]:
        """For the tiles of `rows` in each panel: the first row, the panel, and where they are in it."""
        stop = -(-rows.stop // TILE) * TILE
        for panel in range(rows.start // self.width, -(-stop // self.width)):
            start = panel * self.width
            first = max(rows.start, start)
            yield first, panel, slice(first - start, min(stop - start, self.width))

    def _stored(self, expert: int, panel: int, own: slice) -> Tensor:
        each = 1 if self.encoding.bits == 8 else 8
        return self.codes[expert, panel, :, own.start // each : own.stop // each]

    def _read(self, expert: int, panel: int, own: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        """Codes, scales and offsets, by row."""
        codes = self._stored(expert, panel, own)
        codes = codes if self.encoding.bits == 8 else _signed(unpack_bits(codes, 4).view(torch.int8))
        offsets = None if self.offsets is None else self.offsets[expert, panel, :, own].T
        return codes.T, self.scales[expert, panel, :, own].T, offsets

    def _dense(
        self, expert: int, codes: Tensor, scales: Tensor, offsets: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        values = codes.to(wide, memory_format=torch.contiguous_format)
        values = F.pad(values, (0, missing)) if (missing := -self.columns % self.group) else values
        values = torch.unflatten(values, 1, (-1, self.group))
        if offsets is not None:
            values += offsets[..., None]
        found: Tensor = values.mul_(scales[..., None]).flatten(1)[:, : self.columns].to(dtype)
        return found.contiguous() if self.order is None else found[:, self.order[expert].argsort()]


def group_for(packed: Packed, dtype: torch.dtype) -> int | None:
    """The columns to share a scale, or None if the products could not give exactly this weight's values."""
    own = packed.encoding
    if (
        dtype not in (torch.float16, torch.bfloat16)
        or own.bits not in (4, 8)
        or own != integers(own.bits, own.group, own.scale_dtype, has_zeros=own.has_zeros)
        or not packed.groups.shape[1] * WORD == packed.columns <= _LONGEST
        or not bool((packed.groups == packed.groups[0]).all())
        or not torch.equal(packed.scales.to(dtype).to(own.scale_dtype), packed.scales)
    ):
        return None
    boundaries = _boundaries(packed)
    if not boundaries:
        return packed.columns
    sizes = math.gcd(*boundaries, packed.columns), math.gcd(*boundaries)  # the last group may be shorter
    return next((size for size in sizes if size % _GROUP_UNIT == 0), None)


def laid_out(kind: type[Panels], packed: Packed, dtype: torch.dtype, group: int, has_offsets: bool) -> Packed:
    """A copy. It is made a block at a time, and each block's codes are read back."""
    experts, tiles = packed.codes.shape[:2]
    panels = -(-tiles // (_LONGEST // TILE))
    width, picked = -(-tiles // panels) * TILE, packed.groups[0, :: group // WORD].long()
    is_narrow = packed.encoding.bits == 4

    def made(*shape: int, dtype: torch.dtype) -> Tensor:
        return packed.groups.new_zeros((experts, panels, *shape), dtype=dtype)

    result = packed.as_kind(
        kind,
        codes=made(packed.columns, width // 8, dtype=torch.int32)
        if is_narrow
        else made(packed.columns, width, dtype=torch.int8),
        scales=made(len(picked), width, dtype=dtype),
        zeros=None,
        offsets=made(len(picked), width, dtype=dtype) if has_offsets or packed.zeros is not None else None,
        group=group,
    )
    assert isinstance(result, Panels)
    for expert, first, panel, own in result._blocks():
        old = (expert, slice(first // TILE, (first + own.stop - own.start) // TILE))
        if is_narrow:
            codes = _by_column(unpack_bits(packed.codes[old], 4).mT.flatten(1, 2)).view(torch.int8) - 8
            stored = torch.ops.npu.npu_convert_weight_to_int4pack(codes.int().contiguous())
        else:
            stored = codes = _by_column(packed.codes[old].flatten(1, 2)).view(torch.int8)
        result._stored(expert, panel, own).copy_(stored)
        result.scales[expert, panel, :, own] = _by_column(packed.scales[old][:, picked])
        if packed.zeros is not None and result.offsets is not None:
            result.offsets[expert, panel, :, own] = -_by_column(packed.zeros[old][:, picked]).to(dtype)
        if not torch.equal(result._read(expert, panel, own)[0].T, codes):
            raise ValueError("the codes are not packed as expected")
    return result


def _by_column(tiles: Tensor) -> Tensor:
    return tiles.transpose(0, 1).flatten(1)


def _signed(nibbles: Tensor) -> Tensor:
    return (nibbles ^ 8) - 8


def _boundaries(packed: Packed) -> list[int]:
    """The columns at which a group begins, after the first."""
    groups = packed.groups[0].tolist()
    return [word * WORD for word in range(1, len(groups)) if groups[word] != groups[word - 1]]
