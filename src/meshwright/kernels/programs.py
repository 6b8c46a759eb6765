"""The programs of a plan's ranks, without weights, devices or a process group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from meshwright.backends.inductor.dataflow import without_annotations
from meshwright.lowering.localize import localize
from meshwright.lowering.rank_graph import RankGraph
from meshwright.lowering.stages import lower_stages
from meshwright.planning.microbatches import WHOLE_BATCH, Division, dealt_rows, divide
from meshwright.planning.placed_graph import PlacedGraph, with_whole_draws
from meshwright.planning.plan import Plan
from meshwright.planning.stages import pipeline_axis
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.sizes import Sizes


@dataclass(frozen=True)
class RankProgram:
    rank: int
    graph: RankGraph
    sizes: Sizes
    """The planned value of each symbol, but for those that depend on a tensor's values."""
    convertible: frozenset[str] = frozenset()
    """The parameters that a job may keep in another format. One that trains keeps all of them plain."""
    grad_inputs: frozenset[str] = frozenset()
    """The parameters and inputs that get a gradient."""


def profile_names(plan: Plan) -> list[str]:
    """For each rank, in the mesh's order."""
    names = [profile.name for profile in plan._costs.hardware]
    return names * plan.mesh.size if len(names) == 1 else names


def programs_of(plan: Plan, positions: Iterable[int], every_kind: bool = False) -> Iterator[RankProgram]:
    """What the ranks at these positions in the mesh's order run in one step.

    A model is trained by calling it or through `forward_backward`, which computes only the loss.
    `every_kind` gives the programs of both.
    """
    mesh, graph = plan._costs.mesh, plan._placed.graph
    is_seeded = graph.train and mesh.size > 1
    placed = plan._placed if is_seeded else with_whole_draws(plan._placed)
    step = placed.only_loss() if graph.train and graph.loss is not None else None
    division = step and divide(step, mesh)
    convertible = frozenset(value.name for value in graph.parameters if not graph.train)
    grad_inputs = graph.trainable if graph.train else frozenset()
    for rank in (mesh.ranks[position] for position in positions):
        parts: list[tuple[RankGraph, Sizes, frozenset[str]]]
        if step and division and division.body:
            parts = _in_microbatches(step, division, mesh, rank, is_seeded)
        else:
            kinds = [placed, step] if step and every_kind else [placed]
            parts = [
                (localize(each, mesh, rank, None, is_seeded), graph.sizes, grad_inputs) for each in kinds
            ]
        for own, sizes, names in parts:
            yield RankProgram(rank, without_annotations(own), sizes, convertible, names)


def _in_microbatches(
    step: PlacedGraph, division: Division, mesh: Mesh, rank: int, is_seeded: bool
) -> list[tuple[RankGraph, Sizes, frozenset[str]]]:
    graph, batch = step.graph, step.graph.batch
    stages = lower_stages(step, division, pipeline_axis(step), mesh, rank, is_seeded)
    rows = graph.sizes[batch.number] if batch else 1
    grad_inputs = graph.trainable & graph.weightlike | {
        link.value.name for link in stages.links if link.has_gradient
    }
    parts: list[tuple[RankGraph, Sizes, frozenset[str]]] = [(stages.prelude, graph.sizes, frozenset())]
    for own in dealt_rows(division, step, mesh, rows):
        sizes = {**graph.sizes, WHOLE_BATCH.number: rows} | ({batch.number: own} if batch else {})
        parts += [(stage, sizes, grad_inputs) for stage in stages.own.values()]
    return parts
