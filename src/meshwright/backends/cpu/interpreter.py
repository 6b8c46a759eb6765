"""Runs a sequence of small operators as instructions of an interpreter in C."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from meshwright.backends.cpu import abi
from meshwright.backends.cpu.assembler import Array, Assembler, Operand, owner
from meshwright.backends.cpu.instructions import record
from meshwright.backends.cpu.library import library
from meshwright.backends.tensor_types import PLAIN_TYPES
from meshwright.lowering.kv_append import extended
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Value, from_name
from meshwright.sharding.sizes import Shape, Sizes, Symbol, evaluate

MOST_ROWS = 4
"""With more, a product is bound by arithmetic, which torch's library does better."""


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether C finds its values at its address."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and not tensor.is_neg() and tensor.data_ptr() != 0


class Interpreter:
    """Stands in for a run of operators, with bytecode for each batch size."""

    def __init__(
        self,
        run: RankGraph,
        symbols: Sequence[Symbol],
        batch: Symbol | None,
        segments: Sequence[abi.SharedSegment | None],
    ) -> None:
        self._run, self._segments, self.library = run, segments, library()
        self._symbols = [symbol.number for symbol in symbols]
        self._batch = None if batch is None else symbols.index(batch)
        self._bytecode: dict[int, _Bytecode] = {}
        self._lock = threading.Lock()

    def handles(self, given: Sequence[int]) -> bool:
        return self._batch is None or 0 < given[self._batch] <= MOST_ROWS

    def __call__(
        self, body: Callable[..., Any], tensors: Sequence[torch.Tensor], given: Sequence[int]
    ) -> Any:
        results = None
        if self.handles(given):
            sizes, rows = (
                dict(zip(self._symbols, given, strict=True)),
                1 if self._batch is None else given[self._batch],
            )
            with self._lock:
                if rows not in self._bytecode:
                    self._bytecode[rows] = _Bytecode(self._run, sizes, self._segments, self.library)
                results = self._bytecode[rows].run(tensors, sizes)
        return body(*tensors) if results is None else results


class _Bytecode:
    def __init__(self, run: RankGraph, sizes: Sizes, segments: Sequence[Any], library: Any) -> None:
        assembler = Assembler(sizes)
        for op in run.ops:
            record(assembler, op)
            for value in op.results:
                if value in run.outputs and value.name in assembler.arrays:
                    assembler.emit("copy", value, assembler.arrays[value.name])
        growths = {each.result: each for each in assembler.growths}
        copied = [v for v in run.outputs if isinstance(v, Value) and v not in growths]
        self._outside = [*run.inputs, *growths, *copied]
        """The values that are torch's tensors. They have the first rows of the table."""
        rows = {value.name: row for row, value in enumerate(self._outside)}
        self._growths = [(rows[each.old.name], each.places, each.dim) for each in growths.values()]
        self._copied = [(assembler.shape(value), from_name(value.dtype)) for value in copied]
        self._outputs = [rows[value.name] for value in run.outputs if isinstance(value, Value)]
        self._known: list[object] = [None] * len(run.inputs)
        self._is_fixed = [all(isinstance(size, int) for size in value.shape) for value in run.inputs]
        self._run_in_c = library.mw_run
        self._segments = [None if step.axis is None else segments[step.axis] for step in assembler.steps]
        self._assemble(assembler, rows, library)

    def _assemble(self, assembler: Assembler, rows: dict[str, int], library: Any) -> None:
        operands = (each for step in assembler.steps for each in step.operands)
        arrays = {id(each): each for each in operands if isinstance(each, np.ndarray)}
        table = ctypes.create_string_buffer((len(rows) + len(arrays)) * abi.TENSOR_BYTES)
        self._table, homes = memoryview(table).cast("B"), assembler.homes()
        self._memory = list({id(each): each for each in homes.values()}.values())
        places = {key: row for row, key in enumerate(arrays, len(rows))}
        for key, array in arrays.items():
            start = _address(homes[id(owner(array))]) + _address(array) - _address(owner(array))
            strides = [stride // array.itemsize for stride in array.strides]
            abi.describe(self._table, places[key], start, "float32", array.shape, strides)

        def pointer(operand: Operand | None) -> int | None:
            if operand is None:
                return None
            row = rows[operand.name] if isinstance(operand, Value) else places[id(operand)]
            return ctypes.addressof(table) + row * abi.TENSOR_BYTES

        self._instructions = (abi.Instruction * len(assembler.steps))()
        for instruction, step, segments in zip(
            self._instructions, assembler.steps, self._segments, strict=True
        ):
            instruction.run = ctypes.cast(getattr(library, f"mw_{step.name}"), ctypes.c_void_p)
            instruction.number, instruction.mailbox = (
                step.number,
                segments and ctypes.addressof(segments.mailbox),
            )
            instruction.tensors = tuple(map(pointer, step.operands))

    def run(self, inputs: Sequence[torch.Tensor], sizes: Sizes) -> list[torch.Tensor] | None:
        """None, before anything is done, if an input is not the plain tensor that the run was made for."""
        if not self._describe_inputs(inputs, sizes):
            return None
        made = [extended(inputs[row], count, dim) for row, count, dim in self._growths]
        made += [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in self._copied]
        for row, each in enumerate(made, len(inputs)):
            abi.describe(
                self._table, row, each.data_ptr(), self._outside[row].dtype, each.shape, each.stride()
            )
        position, end, threads = ctypes.c_int64(0), len(self._instructions), torch.get_num_threads()
        while status := self._run_in_c(self._instructions, ctypes.byref(position), end, threads):
            if status == abi.NO_MEMORY:
                raise MemoryError("There is no memory for the scores of an attention.")
            segments: Any = self._segments[position.value]
            segments.receive(segments.mailbox.heard)
            position.value += 1
        return [made[row - len(inputs)] for row in self._outputs]

    def _describe_inputs(self, inputs: Sequence[torch.Tensor], sizes: Sizes) -> bool:
        """Even a weight is looked at on each call: assigning to its `data` moves it without notice."""
        shapes: dict[Shape, tuple[int, ...]] = {}
        for row, (tensor, known) in enumerate(zip(inputs, self._known, strict=True)):
            if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided:
                return False
            facts = address, shape, strides, dtype = (
                tensor.data_ptr(),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
            )
            if facts != known:
                value = self._outside[row]
                if value.shape not in shapes:
                    shapes[value.shape] = tuple([evaluate(size, sizes) for size in value.shape])
                if (shape, dtype) != (shapes[value.shape], from_name(value.dtype)) or not has_memory(tensor):
                    return False
                abi.describe(self._table, row, address, value.dtype, shape, strides)
                self._known[row] = facts if self._is_fixed[row] else None
        return True


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
