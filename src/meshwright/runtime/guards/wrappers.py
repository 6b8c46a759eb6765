"""Refuses other libraries' wrappers and trainers, which would take a rank's shards for a whole model."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from meshwright.errors import ShardingError

_KNOWS_SHARDS = "_meshwright_knows_shards"
"""An attribute of our own subclasses of those."""
_OWN_LOOP = "write the loop with meshwright.forward_backward, meshwright.clip_grad_norm_ and meshwright.save"
_ASKERS = {
    "transformers.trainer": (
        "transformers' Trainer",
        f"Use meshwright.Trainer, or meshwright.trainer_class(SFTTrainer) for a subclass, or {_OWN_LOOP}.",
    ),
    "accelerate.accelerator": ("Accelerate's Accelerator", f"Use meshwright.Accelerator, or {_OWN_LOOP}."),
    "torch.nn.parallel.distributed": (
        "DistributedDataParallel",
        f"To split the batch, use strategy='data', and {_OWN_LOOP}, or use meshwright.Accelerator.",
    ),
}


class RefusedToWrappers:
    """An attribute that is absent, and is an error when one of them asks for it."""

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        frame: types.FrameType = sys._getframe(1)
        while frame.f_code.co_name == "__getattr__" and frame.f_back:  # a wrapper passes the question on
            frame = frame.f_back
        home = frame.f_globals.get("__name__", "")
        if home not in _ASKERS or _is_harmless(frame.f_locals.get("self"), home):
            raise AttributeError
        title, remedy = _ASKERS[home]
        raise ShardingError(f"{title} would take this rank's shards for a whole model. {remedy}")


def _is_harmless(asker: Any, home: str) -> bool:
    """An `Accelerator` that sees no other process wraps nothing."""
    is_alone = home == "accelerate.accelerator" and asker.distributed_type == "NO"
    return is_alone or hasattr(type(asker), _KNOWS_SHARDS)


class NotForwarded:
    """A method that a wrapper's `__getattr__` does not find, since it would then act on the model alone."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Any:
        if sys._getframe(1).f_code.co_name == "__getattr__":
            raise AttributeError
        return self._method.__get__(instance, owner)
