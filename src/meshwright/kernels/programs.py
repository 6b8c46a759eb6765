"""The programs of a plan's ranks, without weights, devices or a process group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from meshwright.kernels.stretches import without_marks
from meshwright.lowering.localize import RankGraph, localize
from meshwright.planning.plan import Plan
from meshwright.sharding.sizes import Sizes


@dataclass(frozen=True)
class RankProgram:
    rank: int
    graph: RankGraph
    sizes: Sizes
    """The planned value of each symbol, but for those that depend on a tensor's values."""
    parameters: frozenset[str] = frozenset()
    learners: frozenset[str] = frozenset()
    """The parameters and inputs that get a gradient."""


def profile_names(plan: Plan) -> list[str]:
    """For each rank, in the mesh's order."""
    names = [profile.name for profile in plan._costs.hardware]
    return names * plan.mesh.size if len(names) == 1 else names


def programs_of(plan: Plan, positions: Iterable[int]) -> Iterator[RankProgram]:
    """Of the ranks at these positions in the mesh's order."""
    placed, mesh = plan._placed, plan._costs.mesh
    graph = placed.graph
    parameters = frozenset(value.name for value in graph.parameters)
    for rank in (mesh.ranks[position] for position in positions):
        learners = graph.trainable if graph.train else frozenset()
        yield RankProgram(
            rank, without_marks(localize(placed, mesh, rank)), graph.sizes, parameters, learners
        )
