"""For passes that replace one operator at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from meshwright.lowering.rank_graph import RankGraph, nested
from meshwright.sharding.op import Items, Op


def each_replaced(graph: RankGraph, replacement: Callable[[Op], list[Op]], skips: str = "") -> RankGraph:
    """Also inside the blocks that are recomputed or seeded, but for those whose target it `skips`."""
    ops: list[Op] = []
    for op in graph.ops:
        if isinstance(body := op.get("body"), RankGraph) and op.target != skips:
            ops.append(op.replace(args={**op.args, "body": each_replaced(body, replacement, skips)}))
        else:
            ops += replacement(op)
    return RankGraph(graph.inputs, ops, graph.outputs)


def delegated(op: Op, to: Any) -> Op:
    """Its results come from `to(body, tensors, sizes)`, where `body(*tensors)` would run `op`."""
    return nested("local.delegated", [op], op.results, given=Items(()), to=to)
