"""Habits from one device that would be silently wrong on shards. Each is refused, with the right call."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad

from meshwright.errors import ShardingError
from meshwright.weights.shard import shard_in


class RefusedTo:
    """An attribute that is absent, and is an error when a certain module asks for it."""

    def __init__(self, asker: str, title: str) -> None:
        self._asker, self._title = asker, title

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        if sys._getframe(1).f_globals.get("__name__") != self._asker:
            raise AttributeError
        raise ShardingError(
            f"{self._title} would take this rank's shards for a whole model. Write the loop with "
            "meshwright.forward_backward, meshwright.clip_grad_norm_ and meshwright.save; to split the "
            "batch, use strategy='data'."
        )


@functools.cache
def guard_clipping() -> None:
    # The script may have imported the function by now, so what it wraps is replaced, and not its name.
    wrapper: Any = clip_grad._get_total_norm
    total_norm = wrapper.__wrapped__

    @functools.wraps(total_norm)
    def checked(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        for shard in filter(None, map(shard_in, tensors)):
            raise ShardingError(
                f"torch's norm would count only this rank's shard of {shard.name}. Use "
                "meshwright.clip_grad_norm_(model, max_norm)."
            )
        return total_norm(tensors, *args, **kwargs)

    next(cell for cell in wrapper.__closure__ if cell.cell_contents is total_norm).cell_contents = checked
