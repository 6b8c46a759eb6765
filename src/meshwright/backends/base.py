"""What a backend is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeAlias

import torch

from meshwright.backends.kernel_checks import KernelChecks
from meshwright.backends.transfers import BLOCKING, Transfers
from meshwright.capture.graph import Graph
from meshwright.distributed.world import World
from meshwright.lowering.codegen import Program, generate
from meshwright.lowering.group import Group
from meshwright.lowering.rank_graph import RankGraph
from meshwright.quantization.weight import QuantizedWeight

Generate: TypeAlias = Callable[
    [RankGraph, Sequence[int], Mapping[str, torch.Tensor], Sequence[Group], torch.device], Program
]


@dataclass(frozen=True)
class Context:
    """What a pass may know besides the rank's graph."""

    whole: Graph
    """The graph of which the rank has a part."""
    weights: Mapping[str, torch.Tensor]
    groups: Sequence[Group]
    device: torch.device
    checks: KernelChecks


@dataclass(frozen=True)
class Pass:
    rewrite: Callable[[RankGraph, Context], RankGraph]
    _: KW_ONLY
    suits: Callable[[Graph, torch.device], bool] | None = None
    """Asked on every rank. The pass runs on all or on none, so that replicas round alike."""
    is_opaque: bool = False
    """Its kernels bypass torch's dispatcher, so it is left out while a tracer or `vmap` watches."""
    is_checked: bool = False
    """It delegates through `Context.checks`, so the ranks exchange failures after a program's first run."""
    serves_inductor: bool = False
    """It replaces an operator that Inductor leaves alone, so it also runs under `compile=True`."""
    arrange_weights: Callable[[Graph, MutableMapping[str, torch.Tensor]], None] | None = None
    """For inference: lays a rank's newly loaded shards out in memory as this pass needs them."""


@dataclass(frozen=True)
class Backend:
    passes: tuple[Pass, ...]
    generate: Generate = generate
    transfers: Transfers = BLOCKING
    graph_class: str | None = None
    """The class in the device's torch module that captures launches, to replay them as one."""
    decodes_on_pages: Callable[[], bool] | None = None
    """For a device without such graphs: whether this rank has the kernels that make a paged cache pay."""
    adopt_quantized: Callable[[Sequence[QuantizedWeight], World], None] = lambda weights, world: None
    """Gives newly loaded weights a `Packed` that has the device's kernels. Every rank calls it."""
    before_training: Callable[[], None] = lambda: None
    """Called once a model that is to be trained has its weights."""

    def suited_to(self, graph: Graph, world: World) -> Backend:
        """With the passes that suit `graph` on every rank. Every rank must call this."""
        if not any(each.suits for each in self.passes):
            return self
        votes = world.numbers(
            *(each.suits is None or each.suits(graph, world.device) for each in self.passes)
        )
        return replace(
            self,
            passes=tuple(
                each for each, own in zip(self.passes, zip(*votes, strict=True), strict=True) if all(own)
            ),
        )

    def arrange_weights(self, graph: Graph, shards: MutableMapping[str, torch.Tensor]) -> None:
        for each in self.passes:
            if each.arrange_weights:
                each.arrange_weights(graph, shards)

    def transparent(self) -> Backend:
        """With the passes whose work goes through torch's dispatcher."""
        return replace(self, passes=tuple(each for each in self.passes if not each.is_opaque))
