"""Moves a residual add behind the all-reduce that follows it, where it can join the next norm."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from meshwright.capture.cleanup import without_unused
from meshwright.lowering.rank_graph import RankGraph
from meshwright.lowering.reduce_in_place import reducing_in_place
from meshwright.sharding.op import Op, Value


def adding_after_sums(graph: RankGraph, written: Collection[str]) -> RankGraph:
    """`all_reduce(a + b)` becomes `total + all_reduce(b)`, where the `total` of `a` is known already.

    The ranks of a group must all do so or none. They do, as they hold terms of one shape, and so have the
    same adds and collectives.
    """
    totals: dict[tuple[str, int], Value] = {}
    adds: dict[str, Op] = {}
    ops = []
    for op in graph.ops:
        ops.append(op)
        if any(value.name in written for value in op.tensors):
            continue
        if op.target == "aten.add.Tensor" and len(op.args) == len(op.inputs) == 2 and not op.has_side_effects:
            if len({(each.shape, each.dtype) for each in op.tensors}) == 1:
                adds[op.results[0].name] = op
        elif op.target == "group.owe":
            totals[op.results[0].name, op.get("axis")] = op.inputs[0]
        elif op.target == "group.all_reduce":
            (term,), (total,), axis = op.inputs, op.results, op.get("axis")
            add = adds.get(term.name)
            known = [totals.get((each.name, axis)) for each in add.inputs] if add else []
            if add and known.count(None) == 1:
                summed = Value(f"{total.name}:sum", total.shape, total.dtype)
                reduce = op.replace(args={"axis": axis, "tensor": add.inputs[known.index(None)]})
                after = add.with_inputs(each or summed for each in known).replace(outputs=(total,))
                ops[-1:] = [reduce.replace(outputs=(summed,)), after]
            totals[term.name, axis] = total
    if len(ops) == len(graph.ops):
        return graph
    return reducing_in_place(replace(graph, ops=without_unused(ops, graph.outputs)))
