"""Where the interpreter rounds a bfloat16 or float16 value, which it otherwise keeps in float32."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from meshwright.backends.cpu.instructions import NARROWED, OPERATORS
from meshwright.backends.cpu.interpretable import Segments, left_to_torch
from meshwright.capture.graph import Graph
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Constant, Op, Value

NARROW = ("bfloat16", "float16")


def wide(value: Value, suffix: str = "wide") -> Value:
    return Value(f"{value.name}:{suffix}", value.shape, "float32")


def cast(target: str, source: Value, result: Value, beside: Op) -> Op:
    return Op(
        target, {"self": source, "dtype": Constant(result.dtype)}, (result,), beside.module, beside.line
    )


def with_wide_sums(graph: RankGraph, segments: Segments) -> RankGraph:
    """The terms of a sum cross shared memory in float32, so that splitting adds no rounding."""
    ops = []
    for op in graph.ops:
        if op.target == "group.all_reduce" and segments[op.get("axis")] and op.results[0].dtype in NARROW:
            term, total = wide(op.results[0], "term"), wide(op.results[0], "sum")
            ops += [
                cast("aten.to.dtype", op.inputs[0], term, op),
                op.with_inputs([term]).replace(outputs=(total,)),
                cast(NARROWED, total, op.results[0], op),
            ]
        else:
            ops.append(op)
    return RankGraph(graph.inputs, ops, graph.outputs)


def read_by_torch(whole: Graph) -> set[str]:
    """The narrow values that torch reads, or reads a view or a copy of.

    The interpreter must see the same numbers in them, or `y - y.amin()` could be negative. The answer comes
    from the whole graph, so that it is the same on every rank.
    """
    if not any(value.dtype in NARROW for op in whole.ops for value in op.results):
        return set()
    left = left_to_torch(RankGraph(whole.inputs, list(whole.ops), whole.outputs), whole, ())
    names: set[str] = set()
    for op in reversed(whole.ops):
        is_passed_on = any(value.name in names for value in op.results)
        if id(op) in left or (is_passed_on and OPERATORS[op.target].effect == "moves"):
            names.update(value.name for value in op.inputs if value.dtype in NARROW)
    return names


def with_rounded(graph: RankGraph, names: Collection[str], head: Op | None) -> RankGraph:
    """`names` are of the whole graph. A term waits for its sum, and the `head` rounds for itself."""
    sums = {op.inputs[0].name for op in graph.ops if op.target == "group.all_reduce"}
    terms = {op.inputs[0].name for op in graph.ops if op.kind == "aten.to" and op.results[0].name in sums}

    def is_named(value: Value) -> bool:
        """A rank's copies of a value have suffixes."""
        prefixes = itertools.accumulate(value.name.split(":"), "{}:{}".format)
        return value.dtype in NARROW and value.name not in terms and any(each in names for each in prefixes)

    ops = []
    for op in graph.ops:
        if op.target in OPERATORS and keeps_all_bits(op) and op is not head and is_named(op.results[0]):
            (result,) = op.results
            unrounded = Value(f"{result.name}:unrounded", result.shape, result.dtype)
            ops += [op.replace(outputs=(unrounded,)), cast("aten.to.dtype", unrounded, result, op)]
        else:
            ops.append(op)
    return RankGraph(graph.inputs, ops, graph.outputs)


def keeps_all_bits(op: Op) -> bool:
    """Whether the interpreter gives it a result of 32 bits, whatever its inputs have."""
    return op.target == NARROWED or (OPERATORS[op.target].effect != "moves" and op.kind != "aten.to")
