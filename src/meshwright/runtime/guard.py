"""Keeps a model's own methods from computing with a shard as if it were the whole weight."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch

from meshwright.capture.recorder import current_recorder
from meshwright.errors import ShardingError

_HARMLESS = {
    "device",
    "dtype",
    "is_cuda",
    "is_cpu",
    "is_meta",
    "ndim",
    "requires_grad",
    "dim",
    "is_floating_point",
}


class ShardTable(dict[str, Any]):
    """A module's weights. Users get the shards; a method of a module gets one that it cannot use."""

    def __init__(self, parameters: Mapping[str, Any] = {}, shards: Collection[str] = ()) -> None:
        super().__init__(parameters)
        self._shards = shards

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if name in self._shards and current_recorder() is None:
            getter = sys._getframe(1)
            caller = getter.f_back
            is_attribute = getter.f_code.co_name == "__getattr__" and caller is not None
            if (
                is_attribute
                and caller
                and caller.f_code.co_filename != getter.f_code.co_filename
                and _is_method(caller)
            ):
                return parameter.as_subclass(_Shard)
        return parameter


def _is_method(frame: Any) -> bool:
    return "self" in frame.f_code.co_varnames + frame.f_code.co_freevars and isinstance(
        frame.f_locals.get("self"), torch.nn.Module
    )


class _Shard(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        is_reset = name in ("zero_", "fill_") and not any(isinstance(each, _Shard) for each in args[1:])
        if name not in _HARMLESS and not (is_reset and not args[0].requires_grad):
            raise ShardingError(
                "A method of the model uses a weight of which this rank holds only a shard. Only "
                "`forward`, of the model or of a part, runs split: move the work there."
            )
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
