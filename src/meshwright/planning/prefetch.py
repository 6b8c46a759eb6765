"""How far ahead a rank gathers weights. Its program follows this, and the memory estimate counts it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from meshwright.planning.cost import Costs
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.planning.reshards import Reshard
from meshwright.sharding.op import Op

_MOST_WEIGHTS = 4
"""A transformer's block is under this many times its largest weight. A numbered stage may be far more."""


def is_cast(op: Op) -> bool:
    """Whether its result is its input in some dtype. An annotation's is."""
    return len(op.inputs) == 1 and (op.annotation is not None or op.kind in ("aten.to", "aten._to_copy"))


def gathered_ahead(
    placed: PlacedGraph, costs: Costs, moves: Sequence[Reshard], region_of: Mapping[int, range]
) -> Iterator[tuple[Reshard, int, int]]:
    """Each gather that starts early, with the positions at which it starts and is used.

    `region_of` has the recomputed region of each operator that is in one.
    """
    graph = placed.graph
    origins = {value.name: value.name for value in graph.parameters if value.name not in graph.written}
    for op in filter(is_cast, graph.ops):
        if op.inputs[0].name in origins:
            origins[op.results[0].name] = origins[op.inputs[0].name]
    gathers = [
        move
        for move in moves
        if move.step.kind == "all-gather"
        and move.value.name in origins
        and move.step.before == placed.layouts[move.value.name]
    ]
    for axis in {move.step.axis for move in gathers}:
        own = [move for move in gathers if move.step.axis == axis]
        sizes = {move: int(costs.largest_bytes(move.value, move.step.after)) for move in own}
        forward = [move for move in own if not move.is_backward]
        budget = block_bytes({origins[move.value.name]: sizes[move] for move in forward})
        # A recomputed region gathers all of its weights again when the backward pass comes to its end.
        backward = [
            (move, move.position) for move in own if move.is_repeat and move.position not in region_of
        ]
        backward += [(move, region_of[move.position][-1]) for move in forward if move.position in region_of]
        backward.sort(key=lambda use: -use[1])
        for uses in ([(move, move.position) for move in forward], backward):
            started = 0
            for (_, now), depth in zip(
                uses, prefetch_depths([sizes[move] for move, _ in uses], budget), strict=True
            ):
                yield from ((move, now, then) for move, then in uses[started + 1 : depth + 1] if then != now)
                started = depth


def block_bytes(weights: Mapping[str, int]) -> int:
    """Of the largest numbered module, such as `layers.3`, from the gathered size of each parameter."""
    totals, largest = Counter[str](), defaultdict[str, int](int)
    for name, size in weights.items():
        if block := re.match(r"(.*?\.)??\d+(?=\.)", name):
            totals[block[0]] += size
            largest[block[0]] = max(largest[block[0]], size)
    return max((min(total, _MOST_WEIGHTS * largest[block]) for block, total in totals.items()), default=0)


def prefetch_depths(sizes: Sequence[int], budget: int) -> list[int]:
    """For each gather in order of use, the last one that has been started when it is used.

    Those that are ahead take at most `budget` bytes together, or are a single one.
    """
    found, last, ahead = [], 0, 0
    for index in range(len(sizes)):
        ahead -= sizes[index] if index else 0
        while last + 1 < len(sizes) and (last == index or ahead + sizes[last + 1] <= budget):
            last += 1
            ahead += sizes[last]
        found.append(last)
    return found
