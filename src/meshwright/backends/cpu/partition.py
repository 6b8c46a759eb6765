"""Finds the runs of operators that the C interpreter takes.

Whether an operator is interpreted depends on it and on where its inputs come from, never on its neighbours,
which differ between ranks. A narrow float that the interpreter makes keeps all 32 bits for every interpreted
operator that reads it, even in a later run. So ranks that compute the same value get the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from meshwright.backends.cpu.instructions import NARROWED, OPERATORS
from meshwright.backends.cpu.interpretable import Segments, left_to_torch, written_in
from meshwright.backends.cpu.interpreter import Interpreter
from meshwright.backends.cpu.products import PRODUCTS
from meshwright.backends.cpu.rounding import (
    NARROW,
    cast,
    keeps_all_bits,
    read_by_torch,
    wide,
    with_rounded,
    with_wide_sums,
)
from meshwright.backends.cpu.topk_head import Head, head_of
from meshwright.backends.fusion.chains import is_view
from meshwright.backends.fusion.torch_operators import fused
from meshwright.capture.graph import Graph
from meshwright.lowering import quantized
from meshwright.lowering.rank_graph import RankGraph, nested
from meshwright.sharding.op import Items, Op, Value
from meshwright.sharding.sizes import Symbol, symbols

_MOST_ELEMENTS = 1 << 15
"""For one sample. On more, an operator outweighs its call, and its result is worth freeing early."""
_FEWEST_EXACT = 8
"""Fewer operators than this cost less than handing their tensors over."""
_LOOKUPS = ("aten.embedding.default", "local.lookup", quantized.LOOKUP)


def interpreted(graph: RankGraph, whole: Graph, segments: Segments) -> RankGraph:
    """`graph` is a rank's part of `whole`."""
    graph = with_wide_sums(graph, segments)
    graph = fused(graph, interpreted_except=written_in(graph, whole.written))
    returned = [each for index, each in enumerate(graph.outputs) if index not in whole.kept]
    head = None
    if len(returned) == 1 and isinstance(returned[0], Value) and _is_decoding(whole):
        head = head_of(graph, returned[0])
    graph = with_rounded(graph, read_by_torch(whole), head)
    partition = _Partition(graph, segments, left_to_torch(graph, whole, segments), head, whole.batch)
    for index, op in enumerate(graph.ops):
        partition.add(index, op)
    partition.end_run(len(graph.ops))
    return RankGraph(graph.inputs, partition.ops, graph.outputs)


class _Partition:
    def __init__(
        self,
        graph: RankGraph,
        segments: Segments,
        left: Collection[int],
        head: Op | None,
        batch: Symbol | None,
    ) -> None:
        self.ops: list[Op] = []
        self._segments, self._head, self._batch = segments, head, batch
        self._run: list[Op] = []
        self._views: list[Op] = []  # of the run's results: they wait for its end
        self._made: set[str] = set()
        self._viewed: set[str] = set()
        self._native: set[int] = set()
        self._wide: set[str] = set()
        self._classify(graph.ops, left)
        self._last_use: dict[str, int] = {}
        self._last_wide_use: dict[str, int] = {}
        for index, op in enumerate(graph.ops):
            for value in op.inputs:
                is_wide = index in self._native and value.name in self._wide
                (self._last_wide_use if is_wide else self._last_use)[value.name] = index
        self._last_use |= {each.name: len(graph.ops) for each in graph.outputs if isinstance(each, Value)}

    def _classify(self, ops: Sequence[Op], left: Collection[int]) -> None:
        """What torch does as well is interpreted only if it is small, or an input was made here."""
        inside: set[str] = set()
        for index, op in enumerate(ops):
            inputs = {value.name for value in op.inputs}
            if id(op) in left:
                continue
            effect = OPERATORS[op.target].effect
            is_small = effect == "exact" and _is_small(op.results[0], self._batch)
            if not (effect == "rounds" or is_small or op.target in _LOOKUPS or inputs & inside):
                continue
            self._native.add(index)
            if op is self._head or op.target == "local.append":  # their results are torch's tensors
                continue
            inside.update(value.name for value in op.results)
            if keeps_all_bits(op) or (effect == "moves" and not self._wide.isdisjoint(inputs)):
                self._wide.update(value.name for value in op.results if value.dtype in NARROW)

    def add(self, index: int, op: Op) -> None:
        inputs, results = ({value.name for value in each} for each in (op.inputs, op.results))
        can_move = not (op.has_side_effects or op.gives_size or op.target.startswith("group."))
        is_dependent = not (inputs.isdisjoint(self._made) and inputs.isdisjoint(self._viewed))
        if index in self._native:
            if inputs & self._viewed or op is self._head or (self._run and self._run[-1] is self._head):
                self.end_run(index)
            self._run.append(op)
            self._made |= results
        elif can_move and is_dependent and is_view(op):
            self._views.append(op)
            self._viewed |= results
        else:
            is_light = is_view(op) or all(_is_small(value, self._batch) for value in op.results)
            if is_dependent or not (can_move and is_light):
                self.end_run(index)
            self.ops.append(op)

    def end_run(self, index: int) -> None:
        run = self._run
        is_exact = all(
            OPERATORS[op.target].effect != "rounds" and all(each.dtype == "float32" for each in op.tensors)
            for op in run
        )
        self.ops += run if is_exact and len(run) < _FEWEST_EXACT else [self._delegated(index)]
        self.ops += self._views
        self._run, self._views, self._made, self._viewed = [], [], set(), set()

    def _delegated(self, end: int) -> Op:
        run, wanted = self._run, {value.name for op in self._views for value in op.inputs}
        inputs = dict.fromkeys(value for op in run for value in op.inputs)
        given = [value for value in inputs if value.name in self._wide and value.name not in self._made]
        made = [value for op in run for value in op.results]
        passed_on = [value for value in made if self._last_wide_use.get(value.name, -1) >= end]
        results = [v for v in made if self._last_use.get(v.name, -1) >= end or v.name in wanted]
        ops = [
            *(cast(NARROWED, wide(value), value, run[0]) for value in given),
            *run,
            *(cast("aten.to.dtype", value, wide(value), run[-1]) for value in passed_on),
        ]
        op = nested("local.delegated", ops, [*results, *map(wide, passed_on)])
        interpreter = Interpreter(op.get("body"), op.get("sizes"), self._segments)
        to: Any = Head(run[0], interpreter) if run[0] is self._head else interpreter
        return op.with_args(given=Items(op.get("sizes")), to=to)


def _elements_of_a_sample(shape: Sequence[Any], batch: Symbol | None) -> float:
    """Infinite if another size than the batch's matters."""
    if any(symbol != batch for size in shape for symbol in symbols(size)):
        return math.inf
    return math.prod(size for size in shape if isinstance(size, int))


def _is_small(value: Value, batch: Symbol | None) -> bool:
    return _elements_of_a_sample(value.shape, batch) <= _MOST_ELEMENTS


def _is_decoding(graph: Graph) -> bool:
    """Whether most of its products have one row for each sample."""
    rows = [op.get(PRODUCTS[op.target][0]).shape[:-1] for op in graph.ops if op.target in PRODUCTS]
    return 2 * sum(_elements_of_a_sample(each, graph.batch) == 1 for each in rows) > len(rows)
