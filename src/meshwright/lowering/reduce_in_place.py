"""Lets an all-reduce write its sum over its operand, where nothing else can see that memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value, resolve

_ATEN = (
    "linear matmul mm bmm mv dot addmm baddbmm _grouped_mm conv1d conv2d conv3d add sub mul div neg sum mean "
    "cat stack clone _to_copy index_add scatter_add"
)
_ALLOCATING = {f"aten.{name}" for name in _ATEN.split()} | {
    "transformers.grouped_mm_fallback",
    "local.lookup",
    "local.mean_part",
    "local.nothing",
    "group.all_reduce",
    "group.reduce_scatter",
}
"""Their results have memory of their own, and their backward passes do not read those results."""


def reducing_in_place(graph: RankGraph) -> RankGraph:
    leaves = list(_leaves(graph))
    makers = {value.name: (op, region) for op, region in leaves for value in op.results}
    uses = Counter(value.name for op, _ in leaves for value in op.inputs)
    uses.update(output.name for output in graph.outputs if isinstance(output, Value))

    def owns_operand(op: Op, region: Op | None) -> bool:
        name = op.inputs[0].name
        if uses[name] > 1 or name not in makers:
            return False
        maker, home = makers[name]
        if region is not None and home is not region:  # a recomputed region reads its inputs twice
            return False
        if maker.is_torchs and maker.has_side_effects:
            return False
        if maker.is_torchs and resolve(maker.target).is_view:
            return len(maker.results) == 1 and owns_operand(maker, home)
        return maker.kind in _ALLOCATING or (maker.kind == "aten.einsum" and len(maker.inputs) > 1)

    chosen = {id(op) for op, region in leaves if op.target == "group.all_reduce" and owns_operand(op, region)}

    def rewritten(part: RankGraph) -> Any:
        return replace(part, ops=[rewrite(op) for op in part.ops])

    def rewrite(op: Op) -> Op:
        if isinstance(body := op.get("body"), RankGraph):
            return op.with_args(body=rewritten(body))
        return op.with_args(overwrite=True) if id(op) in chosen else op

    return rewritten(graph) if chosen else graph


def _leaves(graph: RankGraph, region: Op | None = None) -> Iterator[tuple[Op, Op | None]]:
    """Each operator that holds no others, with the recomputed region that it is in."""
    for op in graph.ops:
        if isinstance(body := op.get("body"), RankGraph):
            yield from _leaves(body, op if op.target == "local.recomputed" else region)
        else:
            yield op, region
