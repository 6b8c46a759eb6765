"""Collects the instructions for a run of operators.

Every value in between is a float32 array, even a bfloat16 one, which then holds rounded numbers. The arrays
get no values here: NumPy only works out the strides of their views.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meshwright.sharding.op import Value
from meshwright.sharding.sizes import Sizes, evaluate

Array: TypeAlias = NDArray[np.float32]
Operand: TypeAlias = Array | Value
"""A `Value` stands for a tensor of torch's, which each call gives anew."""


class Step(NamedTuple):
    name: str
    operands: tuple[Operand | None, ...]
    """The result comes first."""
    number: float
    axis: int | None


class Growth(NamedTuple):
    """A tensor that a call makes from `old` beforehand, with more `places` at the end of `dim` to fill."""

    result: Value
    old: Value
    places: int
    dim: int


class Assembler:
    def __init__(self, sizes: Sizes) -> None:
        self.steps: list[Step] = []
        self.growths: list[Growth] = []
        self.arrays: dict[str, Array] = {}
        self._sizes = sizes
        self._constants: list[Array] = []

    def number(self, size: Any) -> Any:
        return evaluate(size, self._sizes)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.number, value.shape))

    def emit(self, name: str, *operands: Operand | None, number: float = 0, axis: int | None = None) -> None:
        self.steps.append(Step(name, operands, number, axis))

    def compute(
        self, name: str, shape: Sequence[int], *inputs: Operand | None, number: float = 0, axis: Any = None
    ) -> Array:
        result = np.empty(shape, np.float32)
        self.emit(name, result, *inputs, number=number, axis=axis)
        return result

    def in_place(self, value: Value) -> Operand:
        """For an instruction that takes any tensor."""
        return self.arrays.get(value.name, value)

    def array(self, arg: Any) -> Array:
        """Of a value or a number."""
        if not isinstance(arg, Value):
            with np.errstate(over="ignore"):
                self._constants.append(np.array(self.number(arg), np.float32))
            return self._constants[-1]
        if arg.name not in self.arrays:
            self.arrays[arg.name] = self.compute("copy", self.shape(arg), arg)
        return self.arrays[arg.name]

    def dense(self, arg: Any, shape: Sequence[int] | None = None) -> Array:
        """Of a value, a number or an array, broadcast to `shape`."""
        array = arg if isinstance(arg, np.ndarray) else self.array(arg)
        if shape is not None and array.shape != tuple(shape):
            array = np.broadcast_to(array, shape)
        return array if array.flags.c_contiguous else self.compute("copy", array.shape, array)

    def homes(self) -> dict[int, Array]:
        """For each array that owns memory, by its id, the one whose memory it uses. Few are live at once."""
        used = [
            {id(owner(each)): owner(each) for each in step.operands if isinstance(each, np.ndarray)}
            for step in self.steps
        ]
        last_use = {key: index for index, owners in enumerate(used) for key in owners}
        homes = {id(each): each for each in self._constants}
        last_use |= dict.fromkeys(homes, -1)
        free: dict[int, list[Array]] = defaultdict(list)
        for index, owners in enumerate(used):
            for key, array in owners.items():
                if key not in homes:
                    homes[key] = free[array.size].pop() if free[array.size] else array
            for key, array in owners.items():
                if last_use[key] == index:
                    free[array.size].append(homes[key])
        return homes


def owner(array: Array) -> Array:
    base: Any = array.base
    return array if base is None else owner(base)
