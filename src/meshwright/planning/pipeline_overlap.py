"""How the micro-batches of a training step overlap, for estimates of its time and memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from meshwright.planning.cost import Costs
from meshwright.planning.microbatches import dealt_rows, divide
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.planning.stages import pipeline_axis, stages_of


@dataclass(frozen=True)
class Overlap:
    rows: Sequence[int] = ()
    """Of each micro-batch, if the step has any."""
    in_flight: float | NDArray[np.float64] = 1.0
    """By rank: the most micro-batches whose forward pass is done and whose backward pass is not."""
    axis: int | None = None
    chunks: int = 1
    obstacle: str = ""

    @classmethod
    def of(cls, placed: PlacedGraph, costs: Costs) -> Overlap:
        graph, mesh, axis = placed.graph, costs.mesh, pipeline_axis(placed)
        if graph.loss is None or (axis is None and not placed.execution.microbatches):
            return cls()
        division = divide(placed.only_loss(), mesh)
        if division is None or division.obstacle:
            return cls(obstacle=division.obstacle if division else "")
        rows = dealt_rows(division, placed, mesh, costs.size(graph.batch or 1))
        if axis is None:
            return cls(rows)
        parts = mesh.shape[axis]
        chunks = max(stages_of(placed, axis, parts)) // parts + 1
        after = np.array([parts - 1 - mesh.coordinates(rank)[axis] for rank in mesh.ranks])
        # The warm-up of 1F1B, and of its interleaved form (Narayanan et al., 2021).
        started = after + 1.0 if chunks == 1 else (2 * after + (chunks - 1) * parts + 1) / chunks
        return cls(rows, np.minimum(started, len(rows)), axis, chunks)

    @property
    def microbatches(self) -> int:
        return len(self.rows) or 1

    def share_of_time(self, placed: PlacedGraph, costs: Costs, seconds: list[float]) -> float:
        """What the step takes, as a part of the time that its operators would take one after the other."""
        if self.axis is None or not sum(seconds):
            return 1.0
        parts = costs.mesh.shape[self.axis]
        positions = np.array(stages_of(placed, self.axis, parts)) % parts
        busiest = np.bincount(positions, seconds).max() / sum(seconds)
        return float(busiest + (1 - busiest) / (self.microbatches * self.chunks))
