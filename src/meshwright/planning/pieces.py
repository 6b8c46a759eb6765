"""Planning for a model that runs in pieces, from a sketch of its work."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from meshwright.capture.graph import Graph
from meshwright.planning.cost import Costs
from meshwright.planning.options import Options
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.sharding.cut import Cut
from meshwright.sharding.layout import REPLICATED, Layout, Split, is_whole

_SMALL_BYTES = 1 << 20
_CONTAINERS = ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict")


def unseen_layouts(graph: Graph, costs: Costs, options: Options) -> dict[str, Layout]:
    """For the matrices that a sketch did not get to. Their rows are dealt out, which serves any use."""
    layouts: dict[str, Layout] = {}
    for value in graph.unused_parameters if graph.as_written and options.search else ():
        if value.ndim > 1 and value.shape[0] != 1:
            stay_whole = ("data", "auto") if costs.whole_bytes(value) < _SMALL_BYTES else ("data",)
            layouts[value.name] = tuple(
                REPLICATED if parts == 1 or name in stay_whole else Split(0, Cut.plain(value.shape[0]))
                for name, parts in zip(options.strategies_on(costs.mesh), costs.mesh.shape, strict=True)
            )
    return layouts


def with_kept_weights(placed: PlacedGraph) -> PlacedGraph:
    kept = {name: (REPLICATED,) * len(placed.sources[name]) for name in placed.graph.kept_whole}
    return placed.replace(sources={**placed.sources, **kept}) if kept else placed


def with_pieces(placed: PlacedGraph) -> PlacedGraph:
    """With notes that name the modules that run as written, each with its reason, and the pieces in them."""
    reasons = dict(placed.found_as_written) | dict(placed.graph.as_written)
    inherited = {(parent, reason) for path, reason in reasons.items() for parent in _ancestors(path)}
    reasons = {path: reason for path, reason in reasons.items() if (path, reason) not in inherited}
    if not reasons:
        return placed
    for path in list(reasons):
        for parent in _ancestors(path):
            if not placed.graph.modules.get(parent, "").endswith(_CONTAINERS):
                reasons.setdefault(parent, f"it calls {_pattern(path)}.")
    alike = defaultdict(list)
    for path, reason in sorted(reasons.items()):
        alike[_pattern(path), re.sub(r"(?<=\.)\d+(?=\.)", "*", reason)].append(path)
    notes = [
        f"{_listed(paths) or 'The model'} {'run' if paths[1:] else 'runs'} as written, on whole values: "
        f"{reasons[paths[0]]}"
        for paths in alike.values()
    ]
    if pieces := [path for path in _pieces(placed, reasons) if path not in reasons]:
        notes.append(f"These pieces are captured and split, each on its own: {_listed(pieces)}.")
    if unseen := [each.name for each in placed.graph.unused_parameters if placed.graph.as_written]:
        notes.append(f"The estimates leave out the work on {len(unseen)} parameters, such as {unseen[0]}.")
    return placed.replace(notes=(*placed.notes, *notes))


def split_modules(placed: PlacedGraph) -> set[str]:
    """The paths of the modules in which a weight or some work is split."""
    paths = {value.name.rpartition(".")[0] for value in placed.split_weights()}
    paths |= {op.module for op, choice in placed.steps() if not all(map(is_whole, choice))}
    return {each for path in paths for each in (path, *_ancestors(path))}


def _pieces(placed: PlacedGraph, reasons: Mapping[str, str]) -> list[str]:
    """The outermost modules that can be called and that hold split weights or work."""
    kinds, split = placed.graph.modules, split_modules(placed)
    holders = {value.name.rpartition(".")[0] for value in placed.graph.parameters}
    split &= {each for path in holders for each in (path, *_ancestors(path))}
    passed = {*reasons, *(path for path, kind in kinds.items() if kind.endswith(_CONTAINERS))}
    return [path for path in kinds if path in split - passed and passed.issuperset(_ancestors(path))]


def _ancestors(path: str) -> list[str]:
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names))]


def _pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def _listed(paths: Iterable[str]) -> str:
    """Many repeated blocks are named once."""
    alike = defaultdict(list)
    for path in paths:
        alike[_pattern(path)].append(path)
    return ", ".join(f"{key} ({len(own)})" if len(own) > 3 else ", ".join(own) for key, own in alike.items())
