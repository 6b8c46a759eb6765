"""Collects the instructions for a run of operators.

Every value in between is a float32 array, whatever its dtype in the graph.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from meshwright.backends.cpu.arrays import Array, Buffer
from meshwright.sharding.op import Value
from meshwright.sharding.sizes import Shape, Size, factorize


@dataclass(frozen=True, eq=False)
class Fixed:
    """A tensor that is the same in every call, and that only an instruction can make sense of."""

    tensor: Tensor


Operand: TypeAlias = Array | Value
"""A `Value` stands for a tensor of torch's, which each call gives anew."""


class Step(NamedTuple):
    name: str
    operands: tuple[Operand | Fixed | None, ...]
    """The result comes first."""
    numbers: tuple[float, ...]
    axis: int | None

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(each.buffer for each in self.operands if isinstance(each, Array)))


class Growth(NamedTuple):
    """A tensor that a call makes from `old` beforehand, with more `places` at the end of `dim` to fill."""

    result: Value
    old: Value
    places: Size
    dim: int


class Assembler:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.growths: list[Growth] = []
        self.places: dict[str, Operand] = {}
        """Where each value that the run has made is."""

    def emit(
        self,
        name: str,
        *operands: Operand | Fixed | None,
        numbers: Sequence[float] = (),
        axis: int | None = None,
    ) -> None:
        self.steps.append(Step(name, operands, tuple(numbers), axis))

    def compute(self, name: str, shape: Shape, *inputs: Any, **options: Any) -> Array:
        result = Array.empty(shape)
        self.emit(name, result, *(None if each is None else self.operand(each) for each in inputs), **options)
        return result

    def operand(self, arg: Any) -> Operand:
        """Of a value, a number or an array, wherever it is."""
        if isinstance(arg, Value):
            return self.places.get(arg.name, arg)
        return arg if isinstance(arg, Array) else Array.constant(arg)

    def array(self, arg: Any) -> Array:
        found = self.operand(arg)
        if isinstance(found, Value):
            found = self.places[arg.name] = self.compute("copy", found.shape, found)
        return found

    def dense(self, arg: Any) -> Array:
        array = self.array(arg)
        return array if array.is_dense else self.compute("copy", array.shape, array)

    def give_out(self, value: Value) -> None:
        self.emit("copy", value, self.places[value.name])

    def skip_last_copies(self) -> None:
        """A step whose result is only given out writes there at once."""
        uses = Counter(buffer for step in self.steps for buffer in step.buffers)
        makers = {id(step.operands[0]): at for at, step in enumerate(self.steps) if step.name != "all_reduce"}
        skipped = set()
        for at, step in enumerate(self.steps):
            if step.name == "copy" and isinstance(step.operands[0], Value):
                maker = makers.get(id(step.operands[1]))
                if maker is not None and uses[step.buffers[0]] == 2:
                    operands = (step.operands[0], *self.steps[maker].operands[1:])
                    self.steps[maker] = self.steps[maker]._replace(operands=operands)
                    skipped.add(at)
        self.steps = [step for at, step in enumerate(self.steps) if at not in skipped]

    def fetch_while_waiting(self) -> None:
        """Tells each all-reduce the matrices of the products that follow it."""
        following: tuple[Operand | Fixed | None, ...] = ()
        for at, step in reversed(list(enumerate(self.steps))):
            if step.name == "product" and isinstance(step.operands[2], Value):
                following = (step.operands[2], *following[:2])
            elif step.name == "quantized_product":
                following = (step.operands[4], *following[:2])
            elif step.name == "all_reduce":
                self.steps[at] = step._replace(operands=(*step.operands, *following))

    def homes(self) -> Mapping[Buffer, Buffer]:
        """For each buffer, the one whose memory it uses. Few are live at once.

        Buffers can share memory if their sizes are in the same proportion in every call.
        """
        used = [step.buffers for step in self.steps]
        last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
        firsts: dict[Buffer, Buffer] = {}
        largest: dict[Buffer, Buffer] = {}  # by the first buffer in a place
        free: dict[object, list[Buffer]] = defaultdict(list)
        constants: dict[str, Buffer] = {}

        def place_for(buffer: Buffer) -> Buffer:
            """The smallest free one that is large enough, or else the largest, which grows."""
            needed, family = _proportion(buffer.size)
            rooms = {each: _proportion(largest[each].size)[0] for each in reversed(free[family])}
            if not rooms:
                return largest.setdefault(buffer, buffer)
            found = min(rooms, key=lambda each: (rooms[each] < needed, abs(rooms[each] - needed)))
            free[family].remove(found)
            if rooms[found] < needed:
                largest[found] = buffer
            return found

        for index, buffers in enumerate(used):
            for buffer in buffers:
                if buffer.number is not None:
                    firsts[buffer] = constants.setdefault(repr(buffer.number), buffer)
                elif buffer not in firsts:
                    firsts[buffer] = place_for(buffer)
            for buffer in buffers:
                if last_use[buffer] == index and buffer.number is None:
                    free[_proportion(buffer.size)[1]].append(firsts[buffer])
        return {buffer: largest.get(first, first) for buffer, first in firsts.items()}


@functools.lru_cache(maxsize=1 << 10)
def _proportion(size: Size) -> tuple[int, object]:
    """Its constant factor, and the others."""
    coefficient, factors = factorize(size)
    return coefficient, frozenset(factors.items())
