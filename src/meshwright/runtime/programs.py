"""Builds the programs of one split model on one rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from meshwright import products
from meshwright.capture.graph import Graph
from meshwright.kernels.native.runs import taped
from meshwright.lowering.codegen import Program, generate
from meshwright.lowering.fuse import fused
from meshwright.lowering.gradients import DifferentiableGroup
from meshwright.lowering.group import Group
from meshwright.lowering.growing import growing
from meshwright.lowering.onednn import with_onednn
from meshwright.lowering.randomness import SEED
from meshwright.lowering.rank_graph import RankGraph
from meshwright.runtime.shared_group import SharedGroup
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.sizes import Symbol

_FUSING = ("cpu", "cuda")
"""Elsewhere, the kernels that are built ahead are those of the plan's own operators."""


@dataclass(frozen=True)
class Workshop:
    mesh: Mesh
    rank: int
    device: torch.device
    groups: Sequence[Group]
    weights: Callable[[], Mapping[str, torch.Tensor]]
    seeds: bool = False
    """Random operators draw from a seed of each call, and so can be split."""
    compiles: bool = False
    tapes: bool = False
    """Runs of small operators are played in C."""

    def build(
        self,
        own: RankGraph,
        graph: Graph,
        weights: Mapping[str, torch.Tensor],
        extra: Sequence[Symbol] = (),
        literals: bool = True,
    ) -> Program:
        """`own` is this rank's part of `graph`. The program takes the graph's sizes and the `extra`."""
        groups = [DifferentiableGroup(group) for group in self.groups] if graph.train else self.groups
        constants = {each.value.name: each.tensor().to(self.device) for each in graph.literals if literals}
        symbols = [*graph.sizes, *(symbol.number for symbol in (*extra, *[SEED] * self.seeds))]
        make = generate
        if self.compiles:
            from meshwright.kernels.compiled import compile_program as make
        elif self.device.type in _FUSING:
            own = fused(own, self.device.type == "cpu" and not graph.train)
        if not (graph.train or graph.written or self.compiles):
            own = growing(own, graph.kept)
        if self.tapes:
            own = taped(
                own, graph, [each.segment if isinstance(each, SharedGroup) else None for each in groups]
            )
        if self.device.type == "cpu" and not self.compiles and products.onednn_is_faster():
            own = with_onednn(own)
        return make(own, symbols, {**weights, **constants}, groups, self.device)
