"""Gives the arrays of a run of operators their places in memory, for the sizes of a call."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from meshwright.backends.cpu import abi
from meshwright.backends.cpu.arrays import Array, Buffer
from meshwright.sharding.sizes import Size, Sizes, evaluate, symbols

_LINE = 16
"""The elements of a cache line."""
_MOST_KEPT = 8 << 20
"""A thread keeps up to this many elements between calls, since new pages are slow to touch."""
_kept = threading.local()


class Arena:
    def __init__(
        self, arrays: Sequence[Array], homes: Mapping[Buffer, Buffer], table: NDArray[np.int64]
    ) -> None:
        """`table` has a row for each of the `arrays`, in which this describes it."""
        self._table = table
        owners = {buffer: index for index, buffer in enumerate(dict.fromkeys(homes.values()))}
        known: dict[Size, int] = {}

        def place(size: Size) -> int:
            return known.setdefault(size, len(known))

        def fields(array: Array) -> list[Size]:
            ones = [1] * (abi.DIMS - array.ndim)
            return [array.offset, abi.DTYPES[torch.float32], *ones, *array.shape, *ones, *array.strides]

        self._fields = np.array([list(map(place, fields(each))) for each in arrays], np.intp).reshape(
            table.shape
        )
        self._owners = np.array([owners[homes[each.buffer]] for each in arrays], np.intp)
        self._extents = np.array([place(each.size) for each in owners], np.intp)
        self._constants = [(at, each.number) for each, at in owners.items() if each.number is not None]
        self._sizes = list(known)
        scalars = (*known, *(number for _, number in self._constants))
        self._symbols = sorted({symbol.number for each in scalars for symbol in symbols(each)})
        self._given: list[int] | None = None
        self._address = 0

    def laid_out(self, sizes: Sizes) -> object:
        """Fills the table. The memory is there for as long as the result is kept."""
        if (given := [sizes[number] for number in self._symbols]) != self._given:
            self._resize(sizes)
            self._given, self._address = given, 0
        memory = _memory(self._elements)
        if (address := memory.data_ptr()) != self._address:
            self._table[:, 0] = (
                np.where(self._is_constant, self._numbers.ctypes.data, address) + self._offsets
            )
            self._address = address
        return memory

    def _resize(self, sizes: Sizes) -> None:
        values = np.array([evaluate(each, sizes) for each in self._sizes], np.int64)
        # The extra line keeps arrays of equal size from competing for the same places in a cache.
        extents = (values[self._extents] + 2 * _LINE - 1) // _LINE * _LINE
        starts, self._elements = np.cumsum(extents) - extents, int(extents.sum())
        constants = [at for at, _ in self._constants]
        starts[constants] = range(len(constants))
        with np.errstate(over="ignore"):
            self._numbers = np.array([evaluate(each, sizes) for _, each in self._constants], np.float32)
        self._is_constant = np.isin(self._owners, constants)
        self._table[:] = values[self._fields]
        self._offsets = 4 * (starts[self._owners] + self._table[:, 0])


def _memory(elements: int) -> torch.Tensor:
    memory: torch.Tensor | None = getattr(_kept, "memory", None)
    if memory is None or memory.numel() < elements:
        memory = _kept.memory = None  # so that the two are never held together
        memory = torch.empty(elements, dtype=torch.float32, device="cpu")
        if elements <= _MOST_KEPT:
            _kept.memory = memory
    return memory
