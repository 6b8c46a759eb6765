"""A split model's weights, gathered."""

from __future__ import annotations

import torch

from meshwright import torch_compat
from meshwright.distributed.world import WAIT_SECONDS
from meshwright.errors import ShardingError
from meshwright.runtime.dispatch import holds_shards
from meshwright.runtime.guards import original_model
from meshwright.runtime.module import engine_of, giving_shards
from meshwright.sharding.layout import REPLICATED, Layout, is_absent
from meshwright.weights.shard import shard_in
from meshwright.weights.spill import host_copy


def full_state_dict(
    model: torch.nn.Module, rank: int | None = None, *, timeout: float = WAIT_SECONDS
) -> dict[str, torch.Tensor]:
    """Whole CPU tensors under their original names. All ranks call it; with `rank`, the others get `{}`."""
    engine = engine_of(model)
    if rank is not None and rank not in range(engine.world.size):
        raise ShardingError(f"rank={rank!r} is not one of this job's {engine.world.size} ranks.")
    with engine.world.lock:
        if holds_shards(model):
            engine.world.require_all_ranks("meshwright.full_state_dict", timeout)
            engine.follow_changes()
        return _gathered(model, rank)


def _gathered(model: torch.nn.Module, rank: int | None) -> dict[str, torch.Tensor]:
    keeps = rank is None or rank == engine_of(model).world.rank
    wholes: dict[int, torch.Tensor] = {}
    with giving_shards():
        shards = model.state_dict(keep_vars=True)
    for shard in shards.values():
        if id(shard) not in wholes:
            wholes[id(shard)] = on_host(shard, keeps) if isinstance(shard, torch.Tensor) else shard
    return {name: wholes[id(shard)] for name, shard in shards.items()} if keeps else {}


def on_host(weight: torch.Tensor, keeps: bool) -> torch.Tensor:
    """A whole copy, on the ranks that keep one. Every rank must call this."""
    with torch_compat.without_subclass_overrides():
        whole = shard.gather(weight.detach()) if (shard := shard_in(weight)) else weight.detach().to_dense()
        copy = host_copy(whole) if keeps else weight
    original_model.gathered.update({copy: True} if keeps else {})
    return copy


def is_first_holder(layout: Layout, at: tuple[int, ...]) -> bool:
    """True on exactly one of the ranks that hold the same part."""
    copies = [index for axis, index in enumerate(at) if not layout or layout[axis] == REPLICATED]
    return not is_absent(layout, at) and not any(copies)
