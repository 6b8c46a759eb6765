"""Finds the runs of operators that the C interpreter takes.

Whether an operator rounds as the interpreter does or as torch does depends on it alone, never on its
neighbours, which differ between ranks. So ranks that compute the same value get the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from meshwright.backends.cpu.abi import DIMS, SharedSegment
from meshwright.backends.cpu.instructions import OPERATORS, PRODUCTS
from meshwright.backends.cpu.interpreter import MOST_ROWS, Interpreter
from meshwright.backends.cpu.topk_head import Head, head_of
from meshwright.capture.graph import Graph
from meshwright.lowering.rank_graph import RankGraph, nested
from meshwright.sharding.op import Items, Op, Value, resolve
from meshwright.sharding.sizes import Symbol, evaluate, symbols

_MOST_ELEMENTS = 1 << 15
"""For one sample. On more, an operator's own work outweighs the call, and torch may have threads for it."""
_FEWEST_EXACT = 8
"""Fewer operators than this cost less than handing their tensors over."""


def suits(graph: Graph) -> bool:
    """Whether most of its matrix products have one row for each sample, as in a step of decoding."""
    products = [op for op in graph.ops if op.target in PRODUCTS and OPERATORS[op.target].accepts(op)]
    single = sum(_has_one_row(op, graph.batch) for op in products)
    return 2 * single > len(products) and not (graph.train or graph.written)


def interpreted(graph: RankGraph, whole: Graph, segments: Sequence[SharedSegment | None]) -> RankGraph:
    """`graph` is a rank's part of `whole`. `segments` has an entry for each axis whose ranks share memory."""
    returned = [each for index, each in enumerate(graph.outputs) if index not in whole.kept]
    head = head_of(graph, returned[0]) if len(returned) == 1 and isinstance(returned[0], Value) else None
    batch = whole.batch
    last_use = {value.name: index for index, op in enumerate(graph.ops) for value in op.inputs}
    last_use |= {output.name: len(graph.ops) for output in graph.outputs if isinstance(output, Value)}
    ops: list[Op] = []
    run: list[Op] = []
    views: list[Op] = []  # of the run's results: they wait for its end
    made: set[str] = set()
    viewed: set[str] = set()

    def end_run(index: int) -> None:
        if len(run) < _FEWEST_EXACT and all(OPERATORS[op.target].effect != "rounds" for op in run):
            ops.extend(run)
        else:
            wanted = {value.name for op in views for value in op.inputs}
            results = [
                v for op in run for v in op.results if last_use.get(v.name, 0) >= index or v.name in wanted
            ]
            ops.append(_delegated(list(run), results, batch, segments, run == [head]))
        ops.extend(views)
        for each in (run, views, made, viewed):
            each.clear()

    for index, op in enumerate(graph.ops):
        inputs, results = ({value.name for value in each} for each in (op.inputs, op.results))
        is_view = op.is_torchs and resolve(op.target).is_view and op.kind != "aten.to"
        can_move = not (op.has_side_effects or op.gives_size)
        if _is_native(op, batch, segments):
            if inputs & viewed or op is head or (run and run[-1] is head):
                end_run(index)
            run.append(op)
            made |= results
        elif can_move and is_view and inputs & (made | viewed):
            views.append(op)
            viewed |= results
        else:
            # What runs ahead of its turn keeps its results for longer, so they must be small.
            is_light = is_view or all(_is_small(value, batch) for value in op.results)
            if not (can_move and is_light) or inputs & (made | viewed):
                end_run(index)
            ops.append(op)
    end_run(len(graph.ops))
    return RankGraph(graph.inputs, ops, graph.outputs)


def _delegated(
    run: list[Op],
    results: list[Value],
    batch: Symbol | None,
    segments: Sequence[SharedSegment | None],
    is_head: bool,
) -> Op:
    op = nested("local.delegated", run, results)
    given = (*dict.fromkeys(filter(None, (batch, *op.get("sizes")))),)
    interpreter: Any = Interpreter(op.get("body"), given, batch, segments)
    return op.with_args(given=Items(given), to=Head(run[0], interpreter) if is_head else interpreter)  # type: ignore[arg-type]


def _is_native(op: Op, batch: Symbol | None, segments: Sequence[SharedSegment | None]) -> bool:
    native = OPERATORS.get(op.target)
    if native is None or op.needs or op.gives_size:
        return False
    if segments[op.get("axis")] is None if op.target == "group.all_reduce" else op.has_side_effects:
        return False
    copied = op.replace(args={name: arg for name, arg in op.args.items() if name not in native.large})
    return bool(
        all(value.ndim <= DIMS and 0 not in value.shape for value in op.tensors)
        and all(
            v.dtype in ("float32", "bfloat16") or (v.dtype, v) == ("bool", op.get("attn_mask"))
            for v in op.tensors
        )
        and all(_is_small(value, batch) for value in (copied.inputs if native.large else op.tensors))
        and all(symbol == batch for leaf in op.leaves() for symbol in symbols(leaf))
        and native.accepts(op)
        and (op.target not in PRODUCTS or _has_one_row(op, batch))
    )


def _counts(shape: Sequence[Any], batch: Symbol | None) -> list[int] | None:
    """The number of elements for a batch of 1, 2 and so on, if no other size matters."""
    if all(isinstance(size, int) for size in shape):
        return [math.prod(shape)]
    if batch is None or any(symbol != batch for size in shape for symbol in symbols(size)):
        return None
    batches = range(1, MOST_ROWS + 1)
    try:
        return [math.prod(evaluate(size, {batch.number: rows}) for size in shape) for rows in batches]
    except ZeroDivisionError:  # the graph serves no batch so small, as when rows are merged in fours
        return None


def _is_small(value: Value, batch: Symbol | None) -> bool:
    counts = _counts(value.shape, batch)
    return counts is not None and all(0 < n <= rows * _MOST_ELEMENTS for rows, n in enumerate(counts, 1))


def _has_one_row(product: Op, batch: Symbol | None) -> bool:
    counts = _counts(product.get(PRODUCTS[product.target][0]).shape[:-1], batch)
    return counts is not None and all(n <= rows for rows, n in enumerate(counts, 1))
