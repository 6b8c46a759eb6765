"""Which inputs the model pairs row by row."""

from __future__ import annotations

import itertools

from meshwright.capture.graph import Graph
from meshwright.sharding.rules import has_rule, rule_for
from meshwright.sharding.sizes import symbols

_PICKS_ROWS = ("aten.index", "aten.gather", "aten.index_select")
_Dim = tuple[str, int]


def inputs_by_rows(graph: Graph) -> list[set[int]]:
    """The inputs that are used, in groups whose first dims meet in some operator. In doubt, dims meet."""
    parents: dict[_Dim, _Dim] = {}

    def root(dim: _Dim) -> _Dim:
        while dim in parents:
            parents[dim], dim = parents.get(parents[dim], parents[dim]), parents[dim]
        return dim

    def join(dims: list[_Dim]) -> None:
        for first, second in itertools.pairwise(dims):
            if root(first) != root(second):
                parents[root(second)] = root(first)

    for op in graph.ops:
        rows = [
            (value.name, dim)
            for value in op.tensors
            for dim, size in enumerate(value.shape)
            if any(symbol == graph.batch for symbol in symbols(size))
        ]
        factors = [[(op.tensors[m.slot].name, m.dim) for m in each.members] for each in rule_for(op).factors]
        for members in factors:
            join([dim for dim in members if dim in rows])
        is_pairwise = len(dict(rows)) < len(set(rows))
        is_opaque = (op.kind in _PICKS_ROWS or not has_rule(op) or not factors) and not is_pairwise
        join([dim for dim in rows if is_opaque or not any(dim in members for members in factors)])
    used = {value.name for op in graph.ops for value in op.inputs}
    groups: dict[_Dim, set[int]] = {}
    for index, value in enumerate(graph.inputs):
        if value.name in used and value.shape[:1] == (graph.batch,):
            groups.setdefault(root((value.name, 0)), set()).add(index)
    return list(groups.values())
