"""Weights that share memory without being one object, as after `load_state_dict(assign=True)`."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from meshwright.capture.tied_weights import is_same_view, ties
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.sharding.layout import REPLICATED, owners


def kept_ties(weights: Mapping[str, torch.Tensor], trains: bool) -> list[list[str]]:
    """Weights that overlap in part have to stay whole, which is worth it only if they are updated."""
    groups = ties(weights)
    return [g for g in groups if trains or all(is_same_view(weights[g[0]], weights[name]) for name in g)]


def with_ties(placed: PlacedGraph, weights: Mapping[str, torch.Tensor], trains: bool) -> PlacedGraph:
    """With layouts in which their shards can share memory too: the same one, or else whole."""
    sources, buffers = dict(placed.sources), {value.name for value in placed.graph.buffers}
    used = {value.name for op in placed.graph.ops for value in op.inputs}
    for names in kept_ties(weights, trains):
        if all(name in sources for name in names):
            layout = sources[min(names, key=lambda name: name not in used)]
            is_alike = all(is_same_view(weights[names[0]], weights[name]) for name in names)
            is_ownable = not (owners(layout) and buffers.intersection(names))
            is_free = is_alike and is_ownable and placed.graph.written.isdisjoint(names)
            sources |= dict.fromkeys(names, layout if is_free else (REPLICATED,) * len(layout))
    return placed if sources == placed.sources else placed.replace(sources=sources)
