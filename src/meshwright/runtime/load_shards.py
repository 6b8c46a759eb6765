"""Gives a module this rank's part of each weight, one at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from meshwright.backends.registry import backend_for
from meshwright.distributed.world import World
from meshwright.lowering.localize import localize
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.planning.tied_weights import kept_ties
from meshwright.quantization.layers import QUANTIZATION
from meshwright.quantization.schemes import stored_bits, targets_of
from meshwright.quantization.weight import QuantizedWeight
from meshwright.runtime.shard_tensor import mark
from meshwright.sharding.mesh import Mesh
from meshwright.support.progress import Progress
from meshwright.weights import staging
from meshwright.weights.names import named_weights
from meshwright.weights.quantized.rounding import quantizing
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.shard import Shard, selection
from meshwright.weights.sources import FromRankZero, Source
from meshwright.weights.swap import replace_weights, share_memory


def load_shards(
    world: World,
    module: torch.nn.Module,
    searched: PlacedGraph,
    mesh: Mesh,
    sources: Mapping[str, Source],
    progress: Progress,
    *,
    trains: bool,
    quantize: str | None = None,
) -> None:
    """Every rank must call this. A weight without a source is kept whole."""
    world.groups(mesh)  # a 310P needs them before any of its memory is taken
    current = named_weights(module)
    parts = {name: selection(searched.sources.get(name, ()), mesh, world.rank) for name in sources}
    bits, targets = stored_bits(module, quantize, trains), targets_of(module, quantize, trains)
    sizes = {
        name: int(math.prod(source.shape_of(parts[name])) * bits.get(name, 8 * current[name].itemsize) / 8)
        for name, source in sources.items()
    }
    shards: dict[str, torch.Tensor] = {}
    quantized: dict[str, torch.Tensor] = {}
    backend = backend_for(world.device)

    def load(names: Sequence[str], advance: Callable[[int], object]) -> None:
        for name in names:
            source, how = sources[name], (parts[name], world.device, current[name].dtype)
            source = quantizing(name, source.held(), *targets[name]) if name in targets else source
            if name in bits and isinstance(source, QuantizedSource):
                quantized[name] = source.pack(*how)
                vars(current[name])[QUANTIZATION], current[name].requires_grad = source.encoding, False
            else:
                shards[name] = source.load(*how)
                vars(current[name]).pop(QUANTIZATION, None)
            advance(sizes[name])

    def arrange() -> None:
        shards.update(
            {name: tensor.to(world.device) for name, tensor in current.items() if name not in sources}
        )
        if searched.execution.nz_weights and not trains:
            from meshwright.weights.ascend_nz import keep_as_nz

            keep_as_nz(localize(searched, mesh, world.rank), shards)
        elif not trains:
            backend.arrange_weights(searched.graph, shards)
        for tie in kept_ties(current, trains):
            share_memory(shards, current, tie)

    stage = progress.stage("Loading this rank's weights", sum(sizes.values()))
    with torch.inference_mode(mode=False), stage as advance, staging.kept_open():
        # The ranks compare values between these steps, when none of them can have failed unknown to the rest.
        for is_compared, names in itertools.groupby(
            sources, lambda name: isinstance(sources[name], FromRankZero)
        ):
            for step in [[name] for name in names] if is_compared else [list(names)]:
                if isinstance(source := sources[step[0]], FromRankZero):
                    source.agree(world)
                world.run_on_all(functools.partial(load, step, advance))
        world.run_on_all(arrange)
        if bits:
            backend.adopt_quantized([e for e in quantized.values() if isinstance(e, QuantizedWeight)], world)
        replace_weights(module, shards | quantized, trains)
    warned, loaded = set[tuple[str, int]](), named_weights(module)
    for value in searched.split_weights():
        shape: Any = value.shape
        shard = Shard(value.name, shape, searched.sources[value.name], mesh, world, warned)
        mark(loaded[value.name], shard)
