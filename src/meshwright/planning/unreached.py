"""Layouts for the weights that the example call does not reach, such as a vision tower's for plain text."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from meshwright.capture.graph import Graph
from meshwright.planning.cost import Costs
from meshwright.planning.options import Options
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.sharding.cut import Cut
from meshwright.sharding.layout import REPLICATED, Layout, Split
from meshwright.sharding.op import Value


def unreached_layouts(
    graph: Graph, costs: Costs, options: Options, plan_part: Callable[[str], PlacedGraph | None]
) -> dict[str, Layout]:
    """From the plan of a submodule alone, where `plan_part` has one for its path. Of the other matrices the
    rows are dealt out, which serves any use."""
    left = {
        value.name: value
        for value in graph.unused_parameters
        if options.search and value.name not in graph.pins and value.name not in graph.written
    }
    layouts: dict[str, Layout] = {}
    has_stages = options.execution(costs.mesh).pipeline_axis is not None
    for path in graph.modules if left and not (has_stages or graph.axes) else ():
        own = [value for value in graph.parameters if value.name.startswith(f"{path}.")]
        is_unreached = 2 * sum(_size(value) for value in own if value.name in left) > sum(map(_size, own))
        if is_unreached and (placed := plan_part(path)):
            reached = left.keys() - {value.name for value in placed.graph.unused_parameters}
            layouts |= {name: placed.sources[name] for name in reached}
            left = {name: value for name, value in left.items() if name not in reached}
    strategies = options.strategies_on(costs.mesh)
    for name, value in left.items():
        sizes: Any = value.shape
        dims = [dim for dim, size in enumerate(sizes) if size > 1]
        rows = Split(dims[0], Cut.plain(sizes[dims[0]])) if len(dims) > 1 else REPLICATED
        layouts[name] = tuple(
            REPLICATED if parts == 1 or strategy == "data" else rows
            for strategy, parts in zip(strategies, costs.mesh.shape, strict=True)
        )
    return layouts


def _size(value: Value) -> int:
    sizes: Any = value.shape
    return int(math.prod(sizes))
