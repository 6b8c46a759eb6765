"""Between whole tensors and a rank's parts of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshwright.distributed.world import WAIT_SECONDS
from meshwright.errors import ShardingError
from meshwright.lowering.localize import deal_of
from meshwright.runtime.engine import Engine
from meshwright.runtime.module import engine_of, giving_shards
from meshwright.runtime.sources import Selection
from meshwright.runtime.watch import named_weights
from meshwright.sharding.layout import REPLICATED, Layout, held_units, is_absent, is_whole, local_shape
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.route import route


def selection(layout: Layout, mesh: Mesh, rank: int) -> Selection:
    at = mesh.coordinates(rank)
    if is_absent(layout, at):
        return {0: [(0, 0)]}
    return {split.dim: split.cut.runs(*units) for split, units in held_units(layout, mesh, at).items()}


def whole(engine: Engine, name: str, shard: torch.Tensor) -> torch.Tensor:
    """Gathers a tensor that is laid out as the weight `name` is. Every rank must call this."""
    mesh, layout = engine.mesh, engine.layout_of(name)
    at = mesh.coordinates(engine.world.rank)
    for step in route(layout, (REPLICATED,) * len(layout)):
        group, placement = engine.groups[step.axis], step.before[step.axis]
        if isinstance(placement, int) and not is_absent(step.after, at):
            shape: Any = next(each.shape for each in engine.searched.graph.parameters if each.name == name)
            shape = local_shape(shape, step.after, mesh, at)
            shard = group.broadcast(shard, placement, shape)
        elif not is_absent(step.after, at):
            shard = group.gather(shard, deal_of(step.before, step.axis, mesh, at))
    return shard


def full_state_dict(
    model: torch.nn.Module, rank: int | None = None, *, timeout: float = WAIT_SECONDS
) -> dict[str, torch.Tensor]:
    """Whole CPU tensors under their original names. All ranks call it; with `rank`, the others get `{}`."""
    engine = engine_of(model)
    if rank is not None and rank not in range(engine.world.size):
        raise ShardingError(f"rank={rank!r} is not one of this job's {engine.world.size} ranks.")
    if not all(map(is_whole, engine.searched.sources.values())):
        engine.world.attend("meshwright.full_state_dict", timeout)
    return gathered(model, rank, lambda name: True)


def gathered(
    model: torch.nn.Module, rank: int | None, is_wanted: Callable[[str], bool]
) -> dict[str, torch.Tensor]:
    engine = engine_of(model)
    keeps = rank is None or rank == engine.world.rank
    first_names = {id(each): name for name, each in named_weights(model).items()}
    wholes: dict[int, torch.Tensor] = {}
    tensors = {}
    with giving_shards():
        shards = model.state_dict(keep_vars=True)
    for name, shard in shards.items():
        if is_wanted(name) and id(shard) not in wholes:
            tensor = whole(engine, first_names.get(id(shard), name), shard.detach())
            wholes[id(shard)] = tensor.to("cpu", copy=True) if keeps else shard
        if is_wanted(name):
            tensors[name] = wholes[id(shard)]
    return tensors if keeps else {}


def is_first_holder(layout: Layout, at: tuple[int, ...]) -> bool:
    """True on exactly one of the ranks that hold the same part."""
    copies = [index for axis, index in enumerate(at) if not layout or layout[axis] == REPLICATED]
    return not is_absent(layout, at) and not any(copies)
