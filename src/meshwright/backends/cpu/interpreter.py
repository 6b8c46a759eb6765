"""Runs a sequence of operators as instructions of an interpreter in C."""

from __future__ import annotations

import ctypes
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.backends.cpu import abi
from meshwright.backends.cpu.arena import Arena
from meshwright.backends.cpu.arrays import Array
from meshwright.backends.cpu.assembler import Assembler, Fixed, Operand
from meshwright.backends.cpu.instructions import record
from meshwright.backends.cpu.library import library
from meshwright.backends.cpu.products import multiply_in_torch
from meshwright.backends.device_graphs import replaying
from meshwright.backends.tensor_types import PLAIN_TYPES
from meshwright.lowering import quantized
from meshwright.lowering.kv_append import extended
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Value, from_name
from meshwright.sharding.sizes import Shape, Sizes, Symbol, evaluate


class Interpreter:
    """Stands in for a run of operators. One bytecode serves all sizes."""

    def __init__(
        self, run: RankGraph, symbols: Sequence[Symbol], segments: Sequence[abi.SharedSegment | None]
    ) -> None:
        self._run, self._segments = run, segments
        self.library = library(quantized=any(op.target == quantized.LINEAR for op in run.ops))
        self._symbols = [symbol.number for symbol in symbols]
        self._bytecode: _Bytecode | None = None
        self._lock = threading.Lock()

    def __call__(self, body: Callable[..., Any], tensors: Sequence[Tensor], given: Sequence[int]) -> Any:
        with self._lock:
            self._bytecode = self._bytecode or _Bytecode(self._run, self._segments, self.library)
            results = self._bytecode.run(tensors, dict(zip(self._symbols, given, strict=True)))
        return body(*tensors) if results is None else results


class _Bytecode:
    def __init__(self, run: RankGraph, segments: Sequence[Any], library: Any) -> None:
        assembler, outputs = Assembler(), [each for each in run.outputs if isinstance(each, Value)]
        wanted = set(outputs)
        for op in run.ops:
            record(assembler, op)
            for value in op.results:
                if value in wanted and value.name in assembler.places:
                    assembler.give_out(value)
        assembler.skip_last_copies()
        assembler.fetch_while_waiting()
        growths = {each.result: each for each in assembler.growths}
        copied = [value for value in outputs if value not in growths]
        rows = {value.name: row for row, value in enumerate((*run.inputs, *growths, *copied))}
        """Of the values that are torch's tensors. They come first in the table."""
        self._growths = [(rows[each.old.name], each.places, each.dim) for each in growths.values()]
        self._inputs, self._copied = (
            [(value.shape, from_name(value.dtype)) for value in values] for values in (run.inputs, copied)
        )
        self._outputs = [rows[value.name] - len(run.inputs) for value in outputs]
        self._known: list[object] = [None] * len(run.inputs)
        self._varying = [
            row for row, value in enumerate(run.inputs) if not all(isinstance(n, int) for n in value.shape)
        ]
        self._addresses = [0] * len(run.inputs)
        self._replay: object = None
        self._sizes: Sizes = {}
        self._shapes: dict[Shape, tuple[int, ...]] = {}
        self._run_in_c = library.mw_run
        self._segments = [None if step.axis is None else segments[step.axis] for step in assembler.steps]
        self._assemble(assembler, rows, library)

    def _assemble(self, assembler: Assembler, rows: dict[str, int], library: Any) -> None:
        operands = [each for step in assembler.steps for each in step.operands]
        arrays = dict.fromkeys(each for each in operands if isinstance(each, Array))
        self._fixed = dict.fromkeys(each for each in operands if isinstance(each, Fixed))
        table = np.zeros((len(rows) + len(self._fixed) + len(arrays), abi.TENSOR_WORDS), np.int64)
        self._table, start = table.data.cast("B"), table.ctypes.data
        self._arena = Arena(list(arrays), assembler.homes(), table[len(rows) + len(self._fixed) :])
        places = {each: row for row, each in enumerate((*self._fixed, *arrays), len(rows))}
        for fixed in self._fixed:
            abi.describe(self._table, places[fixed], fixed.tensor)

        def pointer(operand: Operand | Fixed | None) -> int | None:
            if operand is None:
                return None
            row = rows[operand.name] if isinstance(operand, Value) else places[operand]
            return int(start + row * abi.TENSOR_BYTES)

        names = {step.name for step in assembler.steps}
        functions = {name: ctypes.cast(getattr(library, f"mw_{name}"), ctypes.c_void_p) for name in names}
        self._instructions = (abi.Instruction * len(assembler.steps))()
        for instruction, step, segment in zip(
            self._instructions, assembler.steps, self._segments, strict=True
        ):
            instruction.run, instruction.numbers = functions[step.name], step.numbers
            instruction.mailbox = segment and ctypes.addressof(segment.mailbox)
            instruction.tensors = tuple(map(pointer, step.operands))

    def run(self, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor] | None:
        """None, before anything is done, if an input is not the plain tensor that the run was made for."""
        if sizes != self._sizes:
            self._sizes, self._shapes = sizes, {}
            for row in self._varying:
                self._known[row] = self._replay = None
        if not self._describe_inputs(inputs):
            return None
        made = [extended(inputs[row], evaluate(count, sizes), dim) for row, count, dim in self._growths]
        made += [torch.empty(self._shape(shape), dtype=dtype, device="cpu") for shape, dtype in self._copied]
        for row, each in enumerate(made, len(inputs)):
            abi.describe(self._table, row, each)
        _memory = self._arena.laid_out(sizes)
        machine = abi.Machine(0, torch.get_num_threads())
        while status := self._run_in_c(self._instructions, ctypes.byref(machine), len(self._instructions)):
            self._take_over(machine, status)
        return [made[row] for row in self._outputs]

    def _shape(self, shape: Shape) -> tuple[int, ...]:
        if shape not in self._shapes:
            self._shapes[shape] = tuple([evaluate(size, self._sizes) for size in shape])
        return self._shapes[shape]

    def _describe_inputs(self, inputs: Sequence[Tensor]) -> bool:
        """Even a weight is looked at on each call: assigning to its `data` moves it without notice."""
        rows: Iterable[int] = range(len(inputs))
        latest, self._replay, replay = self._replay, None, replaying.get()
        if replay and replay is latest:
            addresses = list(map(Tensor.data_ptr, inputs))
            rows = itertools.compress(rows, map(operator.ne, addresses, self._addresses))
        if not all(self._describe(row, inputs[row]) for row in rows):
            return False
        self._replay = replay
        return True

    def _describe(self, row: int, tensor: Tensor) -> bool:
        if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided:
            return False
        facts = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if facts != self._known[row]:
            shape, dtype = self._inputs[row]
            if (tensor.shape, tensor.dtype) != (self._shape(shape), dtype) or not abi.has_memory(tensor):
                return False
            abi.describe(self._table, row, tensor)
            self._known[row], self._addresses[row] = facts, facts[0]
        return True

    def _take_over(self, machine: abi.Machine, status: int) -> None:
        """From an instruction that C could not finish."""
        if status == abi.WAITING:
            segment: Any = self._segments[machine.position]
            segment.receive(segment.mailbox.heard)
            machine.is_resumed = True
        elif status == abi.FOR_LIBRARY:
            instruction = self._instructions[machine.position]
            result, rows, matrix, bias = (each and abi.described_at(each) for each in instruction.tensors[:4])
            matrix = matrix[0, 0] if instruction.numbers[0] == abi.DIMS - 1 else matrix[0, 0].T
            bias = None if bias is None else bias.flatten().expand(len(matrix))
            multiply_in_torch(rows.flatten(0, -2), matrix, bias, result.view(-1, len(matrix)))
            machine.position += 1
        elif status == abi.BAD_ID:
            raise IndexError("index out of range in self")  # as torch's embedding says it
        elif status == abi.BAD_PAGE:
            raise IndexError(
                "A slot, a request or an entry of the page table is outside the pages of the cache."
            )
        elif status == abi.NO_MEMORY:
            raise MemoryError("There is no memory for a matrix product or for the scores of an attention.")
