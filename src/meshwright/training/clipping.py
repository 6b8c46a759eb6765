"""Clips the gradients of a split model by the norm that they would have on one device."""

from __future__ import annotations

import math
from collections import defaultdict

import torch

from meshwright import torch_compat
from meshwright.errors import ShardingError
from meshwright.runtime.module import engine_of
from meshwright.runtime.shard_tensor import unmarked
from meshwright.runtime.state_dict import is_first_holder
from meshwright.weights.shard import shard_in


def clip_grad_norm_(
    model: torch.nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """Clips the gradients by the norm that they have on one device, and returns that norm."""
    with torch.no_grad(), torch_compat.without_subclass_overrides():
        return _clip(model, max_norm, norm_type, error_if_nonfinite)


def _clip(
    model: torch.nn.Module, max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> torch.Tensor:
    engine, order = engine_of(model), float(norm_type)
    if not order > 0:
        raise ShardingError(f"norm_type={norm_type!r} is not a norm. Use a number above 0, or inf.")
    at, parameters = engine.mesh.coordinates(engine.world.rank), dict(model.named_parameters())
    is_double = any(each.dtype in (torch.float64, torch.complex128) for each in parameters.values())
    wide = torch.float64 if is_double else torch.float32
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for each in parameters.values():
        layout = shard.layout if (shard := shard_in(each)) else ()
        if (grad := each.grad) is not None and grad.numel() and is_first_holder(layout, at):
            by_dtype[grad.dtype].append(grad.to_dense())
    norms = [torch.zeros((), dtype=wide, device=engine.world.device)]
    for dtype, grads in by_dtype.items():
        norms += torch_compat.foreach_norm(grads, order, dtype=torch.promote_types(dtype, torch.float32))
    # The norm stays on the device, so the host can go on to the optimizer's step.
    total = torch.linalg.vector_norm(torch.stack(norms), order)
    with engine.world.lock:
        engine.world.sync_call("meshwright.clip_grad_norm_", may_wait=False)
        for group in engine.groups:
            total = torch.linalg.vector_norm(group.gather(total[None], (0, 1, (1,), [1] * group.size)), order)
    if error_if_nonfinite and not math.isfinite(total):
        raise ShardingError(f"The gradients' norm is {float(total)}, so they cannot be clipped.")
    with unmarked(parameters.values()):  # or torch would scale them one by one
        torch.nn.utils.clip_grads_with_norm_(parameters.values(), max_norm, total)
    return total  # type: ignore[no-any-return]
