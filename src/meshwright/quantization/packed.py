"""A rank's part of a quantized weight, as it lies in memory. Its methods work on any device.

Rows come in tiles of 16 and columns in words of 8. The rows of a tile lie side by side, so that a vector
holds one column of all of them. A word belongs to one group, but groups may differ in length: that is how a
cut can pass through a group, which then has its scale on both ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.quantization.encoding import Encoding, Quantized, pack_words, unpack_bits

TILE, WORD = 16, 8
_BLOCK_ELEMENTS, _DEVICE_BLOCK_ELEMENTS = 1 << 18, 1 << 24
"""So much is dequantized at a time: what a CPU's cache holds, or what outweighs an accelerator's launches."""
_FEW_ROWS = 256
"""Up to here, a product may belong to a decoding step, which must not wait for its device."""


@dataclass(frozen=True, eq=False)
class Packed:
    """A stack of matrices, one for each expert. A backend's subclass has faster methods."""

    encoding: Encoding
    rows: int
    columns: int
    codes: Tensor
    """uint8 `[experts, tiles, words, TILE, 4]`: the low 4 bits. Of 8 bits, `[..., words, WORD, TILE]`."""
    high: Tensor | None
    """uint8 `[experts, tiles, words, TILE, bits - 4]`: the other bits of codes that have 5 or 6."""
    scales: Tensor
    """`[experts, tiles, blocks, TILE]`, as the minima are."""
    zeros: Tensor | None
    """`[experts, tiles, groups, TILE]`, as the subscales are."""
    subscales: Tensor | None
    minima: Tensor | None
    levels: Tensor | None
    """float32: the level of each code, unless levels are whole numbers in a row."""
    groups: Tensor
    """int32 `[experts, words]`: the group of each word, in ascending order."""
    blocks: Tensor
    """int32 `[groups]`: the block of each group."""
    order: Tensor | None
    """int32 `[experts, words * WORD]`: the column in each place, or -1 for padding. None if in order."""

    @classmethod
    def empty(
        cls, encoding: Encoding, shape: Sequence[int], groups: Tensor, blocks: Tensor, order: Tensor | None
    ) -> Packed:
        """Of `[experts, rows, columns]`, on the device of `groups`. `fill` gives it values."""
        (experts, rows, columns), words, bits = shape, groups.shape[1], encoding.bits

        def made(*sizes: int, dtype: torch.dtype = torch.uint8) -> Tensor:
            return groups.new_zeros((experts, -(-rows // TILE), *sizes), dtype=dtype)

        block_count, levels = len(blocks.unique()), _levels(encoding)
        return cls(
            encoding,
            rows,
            columns,
            codes=made(words, WORD, TILE) if bits == 8 else made(words, TILE, 4),
            high=made(words, TILE, bits - 4) if 4 < bits < 8 else None,
            scales=made(block_count, TILE, dtype=encoding.scale_dtype),
            zeros=made(len(blocks), TILE, dtype=torch.int8) if encoding.has_zeros else None,
            subscales=made(len(blocks), TILE, dtype=torch.int8) if encoding.span > 1 else None,
            minima=made(block_count, TILE, dtype=encoding.scale_dtype) if encoding.has_minima else None,
            levels=None if levels is None else levels.to(groups.device),
            groups=groups,
            blocks=blocks,
            order=order,
        )

    def fill(self, expert: int, first: int, given: Quantized) -> None:
        """The rows from `first`, which begins a tile. Their codes are by place."""
        missing = -len(given.codes) % TILE
        given = given.map(lambda each: F.pad(each, (0, 0, 0, missing)) if missing else each)
        given = given.map(lambda each: each.unflatten(0, (-1, TILE)))
        own, codes = (expert, slice(first // TILE, first // TILE + len(given.codes))), given.codes

        def put(plane: Tensor, width: int, lowest: int) -> None:
            words = pack_words(codes, width, lowest)
            plane[own].view(words.dtype)[..., 0] = words.mT

        if self.encoding.bits == 8:
            self.codes[own] = codes.mT.unflatten(1, (-1, WORD))
        else:
            put(self.codes, 4, 0)
        if self.high is not None:
            put(self.high, self.encoding.bits - 4, 4)
        for name in Quantized._fields[1:]:
            if (each := getattr(given, name)) is not None:
                getattr(self, name)[own][:, : each.shape[2]] = each.mT

    @property
    def experts(self) -> int:
        return len(self.groups)

    @property
    def device(self) -> torch.device:
        return self.groups.device

    @property
    def tensors(self) -> dict[str, Tensor]:
        held = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: each for name, each in held.items() if isinstance(each, Tensor)}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    def as_kind(self, kind: type[Packed], **more: Any) -> Packed:
        """On the same memory, with the methods of a subclass."""
        return kind(**{each.name: getattr(self, each.name) for each in fields(Packed)} | more)

    def plain(self) -> Packed:
        """With this class's own methods."""
        return self.as_kind(Packed)

    def to(self, device: torch.device) -> Packed:
        if device == self.device:
            return self
        plain = self.plain()
        moved: dict[str, Any] = {name: each.to(device) for name, each in plain.tensors.items()}
        return replace(plain, **moved)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def row_blocks(self) -> Iterator[slice]:
        elements = _BLOCK_ELEMENTS if self.groups.is_cpu else _DEVICE_BLOCK_ELEMENTS
        step = max(4, elements // max(1, self.columns) // TILE) * TILE
        return (slice(first, min(first + step, self.rows)) for first in range(0, self.rows, step))

    def dequantize(self, expert: int, rows: slice, dtype: torch.dtype) -> Tensor:
        """`rows` is one of the `row_blocks`."""
        tiles = slice(rows.start // TILE, -(-rows.stop // TILE))
        values = self._values(expert, (tiles, slice(None), slice(None)), dtype)
        return values[: rows.stop - rows.start]

    def dense(self, dtype: torch.dtype) -> Tensor:
        result = self.groups.new_empty((self.experts, self.rows, self.columns), dtype=dtype)
        for expert, rows in itertools.product(range(self.experts), self.row_blocks()):
            result[expert, rows] = self.dequantize(expert, rows, dtype)
        return result

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows at flat `ids`, which are in range."""
        return self._values(0, (ids // TILE, slice(None), ids % TILE), dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None, expert: int = 0) -> Tensor:
        """`F.linear` of a matrix."""
        result = x.new_empty((len(x), self.rows))
        for rows in self.row_blocks():
            weight = self.dequantize(expert, rows, x.dtype)
            result[:, rows] = F.linear(x, weight, None if bias is None else bias[rows])
        return result

    def multiply_back(self, gradient: Tensor, expert: int = 0) -> Tensor:
        """`gradient @ weight`."""
        wide = torch.promote_types(gradient.dtype, torch.float32)
        result = gradient.new_zeros((len(gradient), self.columns), dtype=wide)
        for rows in self.row_blocks():
            result += gradient[:, rows] @ self.dequantize(expert, rows, gradient.dtype)
        return result.to(gradient.dtype)

    def multiply_grouped(self, x: Tensor, ends: Tensor) -> Tensor:
        """The rows of `x` are sorted by expert, and those past the last of the `ends` give zeros."""
        if not x.is_cpu and 0 < len(x) <= _FEW_ROWS:
            return self._grouped_without_waiting(x, ends)
        result = x.new_zeros((len(x), self.rows))
        for expert, own in by_expert(ends):
            result[own] = self.multiply(x[own], None, expert)
        return result

    def _grouped_without_waiting(self, x: Tensor, ends: Tensor) -> Tensor:
        """Each row by a copy of its expert, or all rows by each expert, whichever takes fewer products."""
        experts = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1, keepdim=True)
        if len(x) < self.experts:
            chosen = experts.clamp(max=self.experts - 1)
            parts = [self._only(chosen[row]).multiply(x[row : row + 1]) for row in range(len(x))]
            return torch.cat(parts).masked_fill_(experts == self.experts, 0)
        result = x.new_zeros((len(x), self.rows))
        for expert in range(self.experts):
            result = torch.where(experts == expert, self.multiply(x, None, expert), result)
        return result

    def _only(self, experts: Tensor) -> Self:
        stacked = (name for name in self.tensors if name not in ("levels", "blocks"))
        return replace(self, **{name: getattr(self, name).index_select(0, experts) for name in stacked})

    def _values(self, expert: int, index: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
        """`index` picks from `[tiles, anything, TILE]`: either a range of tiles, or single rows."""

        def by_row(tensor: Tensor) -> Tensor:
            picked = tensor[expert][index]
            return picked.transpose(1, 2).flatten(0, 1) if isinstance(index[0], slice) else picked

        bits, wide = self.encoding.bits, torch.promote_types(dtype, torch.float32)
        codes = by_row(self.codes.mT) if bits == 8 else unpack_bits(by_row(self.codes), 4)
        if self.high is not None:
            codes = codes | unpack_bits(by_row(self.high), bits - 4) << 4
        if self.levels is None:
            values = (codes.view(torch.int8) - self.encoding.zero).to(wide)
        else:
            values = self.levels.to(wide)[codes.int()]
        groups, scales = self.groups[expert], by_row(self.scales).to(wide)[:, self.blocks]
        steps = scales if self.subscales is None else scales * by_row(self.subscales)
        values *= steps[:, groups, None]
        if self.zeros is not None or self.minima is not None:
            offsets = scales if self.minima is None else by_row(self.minima).to(wide)[:, self.blocks]
            values -= (offsets if self.zeros is None else offsets * by_row(self.zeros))[:, groups, None]
        values = values.flatten(1).to(dtype)
        if self.order is None:
            return values
        return values[:, self.order[expert].argsort()[values.shape[1] - self.columns :]]


def by_expert(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """The rows of each expert that has some."""
    bounds = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, end)) for expert, (start, end) in bounds if start < end)


def _levels(encoding: Encoding) -> Tensor | None:
    """Not every device can convert e4m3. Its two NaNs, which no weight holds, become zeros."""
    if encoding.is_float:
        every = torch.arange(256, dtype=torch.uint8, device="cpu")
        return every.view(torch.float8_e4m3fn).float().nan_to_num()
    return (
        None if encoding.levels is None else torch.tensor(encoding.levels, dtype=torch.float32, device="cpu")
    )
