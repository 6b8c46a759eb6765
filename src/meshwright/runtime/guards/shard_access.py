"""Keeps a model's own methods from computing with a shard as if it were the whole weight."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from meshwright.capture.object_kinds import INTERNAL, SHARD
from meshwright.capture.recorder import current_recorder
from meshwright.distributed.collective_lock import is_in_backward
from meshwright.errors import ShardingError
from meshwright.quantization.weight import QuantizedWeight, frozen
from meshwright.runtime.gathered_weights import GatheredWeights, current_gathered, using
from meshwright.torch_compat import tree_map_only
from meshwright.weights.shard import shard_in

_HARMLESS = {
    "device",
    "data_ptr",
    "dtype",
    "is_cuda",
    "is_cpu",
    "is_meta",
    "ndim",
    "requires_grad",
    "dim",
    "is_floating_point",
}
_WEIGHT = f"{INTERNAL}_weight"
_for_methods: ContextVar[GatheredWeights | None] = ContextVar("wholes for methods", default=None)


@contextlib.contextmanager
def gathering_for_methods(model: torch.nn.Module) -> Iterator[None]:
    """Around a method that every rank runs alike, such as `generate`. Gathers the weights that it uses."""
    token = _for_methods.set(wholes := GatheredWeights())
    try:
        with wholes.around(model), using(None):
            yield
    finally:
        _for_methods.reset(token)


class ShardTable(dict[str, Any]):
    """A module's weights. Users get the shards; a method of a module gets one that it cannot use.

    A module that runs as written gets its own weights whole, since it may hand them to any code.
    """

    def __getitem__(self, name: str) -> Any:
        weight = super().__getitem__(name)
        if (shard := shard_in(weight)) is None or current_recorder() is not None:
            return weight
        getter = sys._getframe(1)
        caller = getter.f_back
        if (
            getter.f_code.co_name != "__getattr__"
            or not caller
            or caller.f_code.co_filename == getter.f_code.co_filename
        ):
            return weight
        if wholes := current_gathered():
            return wholes.of(weight) if wholes.running[-1] is getter.f_locals["self"] else weight
        if not _is_method(caller):
            return weight
        if is_in_backward() and torch.is_grad_enabled():  # a checkpoint runs what was run as written again
            return shard.gather(weight)
        like = weight
        if isinstance(weight, QuantizedWeight):  # which has no memory for another class to share
            like = torch.empty((), dtype=weight.dtype, device=weight.device).expand(shard.local_shape)
        unusable = like.as_subclass(_Unusable)
        vars(unusable).update({SHARD: shard, _WEIGHT: weight})
        return unusable


def _is_method(frame: Any) -> bool:
    return "self" in frame.f_code.co_varnames + frame.f_code.co_freevars and isinstance(
        frame.f_locals.get("self"), torch.nn.Module
    )


class _Unusable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        is_reset = name in ("zero_", "fill_") and not any(isinstance(each, _Unusable) for each in args[1:])
        if is_reset and isinstance(vars(args[0]).get(_WEIGHT), QuantizedWeight):
            raise frozen()
        if name not in _HARMLESS and not (is_reset and not args[0].requires_grad):
            if wholes := _for_methods.get():
                args, kwargs = tree_map_only(cls, lambda each: vars(each)[_WEIGHT], (args, kwargs or {}))
                result = wholes.call(function, name, args, kwargs)
                wholes.write_back()
                return result
            raise ShardingError(
                "A method of the model uses a weight of which this rank holds only a shard. Only "
                "`forward`, of the model or of a part, runs split: move the work there, or use "
                "meshwright.whole or meshwright.local of the weight."
            )
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
