"""Clips the gradients of a split model by the norm that they would have on one device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from meshwright import torch_compat
from meshwright.distributed.world import World
from meshwright.errors import ShardingError
from meshwright.runtime.module import engine_of
from meshwright.runtime.shard_tensor import unmarked
from meshwright.runtime.state_dict import is_first_holder
from meshwright.sharding.mesh import Mesh
from meshwright.weights.shard import shard_in


def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clips the gradients by the norm that they have on one device, and returns that norm."""
    engine = engine_of(model)
    return clip(engine.world, engine.mesh, list(model.parameters()), max_norm, norm_type, error_if_nonfinite)


@torch.no_grad()
def clip(
    world: World,
    mesh: Mesh,
    parameters: Sequence[torch.Tensor],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool = False,
) -> torch.Tensor:
    """Of any parameters, whole or shards. The ranks' norms are joined along the axes of `mesh`."""
    order = float(norm_type)
    if not order > 0:
        raise ShardingError(f"norm_type={norm_type!r} is not a norm. Use a number above 0, or inf.")
    # The norm stays on the device, so the host can go on to the optimizer's step.
    with torch_compat.without_subclass_overrides():
        total = _own_norm(world, mesh, parameters, order)
    with world.lock:
        world.sync_call("meshwright.clip_grad_norm_", may_wait=False)
        for group in world.groups(mesh):
            total = torch.linalg.vector_norm(group.gather(total[None], (0, 1, (1,), [1] * group.size)), order)
    if error_if_nonfinite and not math.isfinite(total):
        raise ShardingError(f"The gradients' norm is {float(total)}, so they cannot be clipped.")
    with unmarked(parameters):  # or torch would scale them one by one
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


def _own_norm(world: World, mesh: Mesh, parameters: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """Of the gradients that this rank is the first to hold."""
    is_double = any(each.dtype in (torch.float64, torch.complex128) for each in parameters)
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for each in parameters:
        layout, own = (shard.layout, shard.mesh) if (shard := shard_in(each)) else ((), mesh)
        if (
            (grad := each.grad) is not None
            and grad.numel()
            and is_first_holder(layout, own.coordinates(world.rank))
        ):
            by_dtype[grad.dtype].append(grad.to_dense())
    norms = [torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device=world.device)]
    for dtype, grads in by_dtype.items():
        norms += torch_compat.foreach_norm(grads, order, dtype=torch.promote_types(dtype, torch.float32))
    return torch.linalg.vector_norm(torch.stack(norms), order)  # type: ignore[no-any-return]
