"""How quantized numbers stand for a weight's values, whichever format they were stored in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""The floats of 4 bits."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Encoding:
    """A value is `step * level - offset`. The columns of a row come in groups, and the groups in blocks.

    - The level is the code less `zero`, or its entry in `levels`. A code of 8 bits is an int8 or an e4m3.
    - The step is the block's scale, times the group's subscale if a block has several groups.
    - The offset is the group's zero point times the block's scale. Where there are minima, the block's
      minimum takes the place of its scale, and a missing zero point counts as 1.
    """

    bits: int
    """4, 5, 6 or 8."""
    group: int
    """The columns in a group."""
    scale_dtype: torch.dtype
    zero: int = 0
    levels: tuple[float, ...] | None = None
    is_float: bool = False
    has_zeros: bool = False
    has_minima: bool = False
    span: int = 1
    """The groups in a block."""

    @property
    def bits_per_weight(self) -> float:
        of_block = self.scale_dtype.itemsize * (1 + self.has_minima) / self.span
        return self.bits + 8 * (of_block + self.has_zeros + (self.span > 1)) / self.group


class Quantized(NamedTuple):
    """Some rows of a matrix. Each tensor has an entry for each of them."""

    codes: Tensor
    """uint8, by column."""
    scales: Tensor
    """By block."""
    zeros: Tensor | None = None
    """int8, by group."""
    subscales: Tensor | None = None
    """int8, by group."""
    minima: Tensor | None = None
    """By block."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Quantized:
        rest = (None if each is None else function(each) for each in self[2:])
        return Quantized(function(self.codes), function(self.scales), *rest)

    @staticmethod
    def cat(parts: Sequence[Quantized]) -> Quantized:
        if len(parts) == 1:
            return parts[0]
        return Quantized._make(None if own[0] is None else torch.cat(own) for own in zip(*parts, strict=True))


def integers(bits: int, group: int, scale_dtype: torch.dtype, *, has_zeros: bool) -> Encoding:
    """Whole numbers of 4 or 8 bits, whose levels and zero points are counted from the middle."""
    return Encoding(bits, group, scale_dtype, zero=8 if bits == 4 else 0, has_zeros=has_zeros)


def centered(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Quantized:
    """For `integers`, from codes and zero points that are counted from 0."""
    zeros = None if zeros is None else (zeros - (1 << bits - 1)).view(torch.int8)
    return Quantized(codes ^ 128 if bits == 8 else codes, scales, zeros)


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 as bfloat16, which has the same exponents. Its NaN becomes infinite."""
    bits = exponents.view(torch.uint8).to(torch.int16) << 7
    return bits.masked_fill_(bits == 0, 1 << 6).view(torch.bfloat16)


def unpack_bits(packed: Tensor, width: int) -> Tensor:
    """The numbers of `width` bits along the last dim, from the lowest bits of each element up, as uint8."""
    if packed.stride(-1) != 1 or not packed.is_contiguous():
        packed = packed.clone(memory_format=torch.contiguous_format)
    packed = packed.view(torch.uint8)
    if width == 8:
        return packed
    # Each byte is widened, and its numbers move apart in halves.
    count = 8 // width
    wide = packed.to(_INTEGERS[count])
    while count > 1:
        count //= 2
        wide = wide.bitwise_or_(wide << count * (8 - width))
        wide = wide.bitwise_and_(_repeated((1 << count * width) - 1, count, wide.itemsize))
    return wide.view(torch.uint8)


def pack_words(numbers: Tensor, width: int, lowest: int = 0) -> Tensor:
    """Of each eight uint8, the `width` bits from bit `lowest` on, in one integer of `width` bytes."""
    words = numbers.contiguous().view(-1).view(torch.int64).view(*numbers.shape[:-1], -1)
    words = (words >> lowest if lowest else words) & _repeated((1 << width) - 1, 1, 8)
    for count in (1, 2, 4):
        words = words.bitwise_or_(words >> count * (8 - width))
        words = words.bitwise_and_(_repeated((1 << 2 * count * width) - 1, 2 * count, 8))
    return words.to(_INTEGERS[width])


def _repeated(bits: int, period: int, size: int) -> int:
    """In every `period` bytes of an integer of `size` bytes."""
    return sum(bits << 8 * start for start in range(0, size, period))
