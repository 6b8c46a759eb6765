"""Refuses torch's gradient norm on shards: each rank would clip by the norm of its own part."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from meshwright import torch_compat
from meshwright.errors import ShardingError
from meshwright.weights.shard import shard_in


@functools.cache
def guard_clipping() -> None:
    torch_compat.wrap_total_norm(_refusing_shards)


def _refusing_shards(total_norm: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(total_norm)
    def checked(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        for shard in filter(None, map(shard_in, tensors)):
            raise ShardingError(
                f"torch's norm would count only this rank's shard of {shard.name}. Use "
                "meshwright.clip_grad_norm_(model, max_norm)."
            )
        return total_norm(tensors, *args, **kwargs)

    return checked
