"""Gives a module this rank's part of each weight, one at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from meshwright.backends.registry import backend_for
from meshwright.distributed.world import World
from meshwright.lowering.localize import localize
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.planning.tied_weights import kept_ties
from meshwright.runtime.shard_tensor import mark
from meshwright.sharding.mesh import Mesh
from meshwright.support.progress import Progress
from meshwright.torch_compat import is_wrapper
from meshwright.weights import staging
from meshwright.weights.names import named_weights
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
) -> None:
    """Every rank must call this. A weight without a source is kept whole."""
    world.groups(mesh)  # a 310P needs them before any of its memory is taken
    current = named_weights(module)
    parts = {name: selection(searched.sources.get(name, ()), mesh, world.rank) for name in sources}
    sizes = {
        name: torch.Size(sources[name].shape_of(parts[name])).numel() * current[name].itemsize
        for name in parts
    }
    shards: dict[str, torch.Tensor] = {}

    def load(names: Sequence[str], advance: Callable[[int], object]) -> None:
        for name in names:
            shards[name] = sources[name].load(parts[name], world.device, current[name].dtype)
            advance(sizes[name])

    def arrange() -> None:
        shards.update(
            {name: tensor.to(world.device) for name, tensor in current.items() if name not in sources}
        )
        if searched.execution.nz_weights and not trains:
            from meshwright.weights.ascend_nz import keep_as_nz

            keep_as_nz(localize(searched, mesh, world.rank), shards)
        elif not trains:
            backend_for(world.device).arrange_weights(searched.graph, shards)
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
        replace_weights(module, shards, trains)
    warned: set[tuple[str, int]] = set()
    for value in searched.split_weights():
        shape: Any = value.shape
        shard = Shard(value.name, shape, searched.sources[value.name], mesh, world, warned)
        mark(
            named_weights(module)[value.name] if is_wrapper(current[value.name]) else current[value.name],
            shard,
        )
