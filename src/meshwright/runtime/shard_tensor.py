"""The class of a rank's shards. They compute as plain tensors do, and warn where that misleads.

Inside a module that runs as written they stand for the whole tensors.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from meshwright import torch_compat
from meshwright.backends.tensor_types import PLAIN_TYPES
from meshwright.capture.frames import is_users
from meshwright.capture.object_kinds import SHARD, is_foundation
from meshwright.capture.recorder import current_recorder
from meshwright.distributed.collective_lock import is_in_backward
from meshwright.errors import ShardingError
from meshwright.quantization.weight import QuantizedWeight
from meshwright.runtime.gathered_weights import GatheredWeights, current_gathered
from meshwright.runtime.shard_ops import CrossesShards, shard_of_result
from meshwright.torch_compat import tree_leaves, tree_map_only
from meshwright.weights.shard import Shard, shard_in, shard_of_state

T = TypeVar("T", torch.Tensor, None)
F = TypeVar("F", bound=Callable[..., Any])

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", "<meshwright")
_SAFETENSORS = f"{os.sep}safetensors{os.sep}"
_FACTS = """dtype device ndim dim layout requires_grad is_leaf is_cuda is_cpu is_meta is_sparse is_nested
    is_complex is_floating_point is_inference element_size itemsize _version get_device __hash__"""
_SAME_FOR_WHOLE = frozenset(_FACTS.split())
_plain = torch_compat.without_subclass_overrides
_reduces_wholes = ContextVar("reduces_wholes", default=False)


class ShardTensor(torch.Tensor):
    _unmarked: type = torch.Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        if not (name in _SAME_FOR_WHOLE or torch.compiler.is_compiling()):
            if wholes := current_gathered():
                return wholes.call(function, name, args, kwargs)
            if (caller := _caller()) and current_recorder() is None:
                if _is_recomputing(args, kwargs):
                    return GatheredWeights().call(function, name, args, kwargs)
                return _checked(function, name, args, kwargs, caller)
        with _plain():
            return function(*args, **kwargs)

    @property
    def grad(self) -> torch.Tensor | None:
        with _plain():
            gradient: torch.Tensor | None = torch_compat.GRAD_DESCRIPTOR.__get__(self)
        if type(gradient) is torch.Tensor and not torch.compiler.is_compiling():
            mark(gradient, vars(self)[SHARD])
        return gradient

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        with _plain():
            torch_compat.GRAD_DESCRIPTOR.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def ds_shape(self) -> torch.Size:
        """DeepSpeed's name for the whole shape, by which PEFT sizes an adapter."""
        return torch.Size(vars(self)[SHARD].shape)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"This rank's shard of {vars(self)[SHARD].name}:\n{_unmarked(self)!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            values = _unmarked(self).detach().clone(memory_format=torch.preserve_format)
            twin = torch_compat.make_subclass(_class_without_mark(self), values, self.requires_grad)
        else:
            twin = copy.deepcopy(_unmarked(self).detach(), memo).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return mark(twin, vars(self)[SHARD])

    def __reduce_ex__(self, protocol: Any) -> Any:
        _saved(self, _caller())
        return _unmarked(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


PLAIN_TYPES.add(ShardTensor)


class QuantizedShard(QuantizedWeight, ShardTensor):  # type: ignore[misc]
    _unmarked = QuantizedWeight
    __torch_function__ = vars(ShardTensor)["__torch_function__"]
    __reduce_ex__ = ShardTensor.__reduce_ex__


def _uncompiled(function: F) -> F:
    return cast(F, torch.compiler.disable(function))


@_uncompiled
def whole(tensor: T) -> T:
    """The whole of a parameter, a buffer or a gradient, on every rank. Every rank calls this.

    It is differentiable, and also takes what was computed from one of those element by element. A tensor that
    is not a shard comes back as it is.
    """
    if tensor is None or (shard := shard_in(tensor) or shard_of_state(tensor)) is None:
        return tensor
    if wholes := current_gathered():
        return wholes.of(tensor)
    if shard.derived_cuts is not None:
        raise ShardingError(
            f"This tensor was computed from a shard of {shard.name}, and no longer has its shape. Call "
            "meshwright.whole on the parameter or its gradient first."
        )
    with shard.world.lock:
        shard.world.sync_call(f"meshwright.whole of {shard.name}")
        return shard.gather(tensor)


@_uncompiled
def local(tensor: T) -> T:
    """This rank's shard as a plain tensor, which shares its memory and its gradient."""
    if tensor is None or shard_in(tensor) is None:
        return tensor
    return wholes.of(tensor) if (wholes := current_gathered()) else _unmarked(tensor)


def mark(tensor: torch.Tensor, shard: Shard) -> torch.Tensor:
    """Makes this very object a shard. One of a class that runs its operators itself keeps that."""
    kind = type(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        vars(tensor)[torch_compat.IS_PARAMETER] = True
    vars(tensor)[SHARD] = shard
    if kind in (torch.Tensor, torch.nn.Parameter):
        tensor.__class__ = ShardTensor
    elif kind is QuantizedWeight:
        tensor.__class__ = QuantizedShard
    elif issubclass(kind, torch.nn.Parameter) and not issubclass(kind, ShardTensor):
        tensor.__class__ = _class_with_mark(kind)
    return tensor


def unmark(tensor: torch.Tensor) -> None:
    """Makes this very object an ordinary tensor again."""
    tensor.__class__ = _class_without_mark(tensor)
    del vars(tensor)[SHARD]


@contextlib.contextmanager
def unmarked(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Meanwhile they and their gradients are of the ordinary classes, which torch's fast ways insist on."""
    tensors = (each for parameter in parameters for each in (parameter, parameter.grad))
    marked = [(each, type(each)) for each in tensors if isinstance(each, ShardTensor)]
    for tensor, _ in marked:
        tensor.__class__ = _class_without_mark(tensor)
    try:
        yield
    finally:
        for tensor, kind in marked:
            tensor.__class__ = kind


@functools.cache
def _class_with_mark(kind: type) -> type:
    marked = type(kind.__name__, (ShardTensor, kind), {"_unmarked": kind, "__module__": kind.__module__})
    PLAIN_TYPES.update([marked] * (kind in PLAIN_TYPES))
    return marked


def _class_without_mark(tensor: torch.Tensor) -> Any:
    kind = getattr(type(tensor), "_unmarked", type(tensor))
    return torch.nn.Parameter if kind is torch.Tensor and torch_compat.IS_PARAMETER in vars(tensor) else kind


def _unmarked(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, QuantizedWeight):
        return tensor.like()
    with _plain():
        return tensor.detach() if tensor.is_sparse else tensor.as_subclass(torch.Tensor)


def _caller() -> types.FrameType | None:
    """The line that has called, through torch. None if that is our own code."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame and not frame.f_code.co_filename.startswith(_OURS):
        if is_users(frame.f_code.co_filename) and not is_foundation(frame.f_globals.get("__name__", "")):
            return frame
        frame = frame.f_back
    return None


def _is_recomputing(args: Any, kwargs: Any) -> bool:
    """Whether a checkpoint is running again what ran as written. A hook would run without gradients."""
    if not (is_in_backward() and torch.is_grad_enabled()):
        return False
    return any(shard.world.has_pieces for shard in filter(None, map(shard_in, tree_leaves((args, kwargs)))))


def _checked(function: Any, name: str, args: Any, kwargs: dict[str, Any], caller: types.FrameType) -> Any:
    if name == "register_hook":
        args = (args[0], _given_shards(args[1] if args[1:] else kwargs.pop("hook"), vars(args[0])[SHARD]))
    given = [
        each
        for arg in (*args, *kwargs.values())
        for each in (arg if isinstance(arg, list | tuple) else (arg,))
    ]
    sources = [each for each in given if isinstance(each, ShardTensor)]
    if sources and _SAFETENSORS in caller.f_code.co_filename:
        _saved(sources[0], caller)
    with _plain():
        result = function(*args, **kwargs)
        results = list(result) if isinstance(result, list | tuple) and name != "tolist" else [result]
        if _reduces_wholes.get() and _is_total(name, kwargs, sources, result):
            args, kwargs = tree_map_only(ShardTensor, whole, (args, kwargs))
            return function(*args, **kwargs)
        if function is torch.autograd.grad:
            pairs = [(each, shard_in(source)) for each, source in zip(results, args[1], strict=False)]
        else:
            pairs = list(_shards_of(name, args, kwargs, sources, results, caller))
    for each, shard in pairs:
        # That includes a plain tensor to which a shard is added in place.
        if shard and type(each) in (torch.Tensor, QuantizedWeight):
            mark(each, shard)
    return result


@contextlib.contextmanager
def reducing_wholes() -> Iterator[None]:
    """For code that every rank runs alike: a norm, sum or other total of a shard is that of the whole."""
    token = _reduces_wholes.set(True)
    try:
        yield
    finally:
        _reduces_wholes.reset(token)


def _is_total(name: str, kwargs: Any, sources: list[ShardTensor], result: Any) -> bool:
    if (
        not (sources and isinstance(result, torch.Tensor) and result.ndim == 0)
        or name.endswith("_")
        or name.startswith("new_")
    ):
        return False
    return "out" not in kwargs and all(vars(each)[SHARD].derived_cuts is None for each in sources)


def _shards_of(
    name: str, args: Any, kwargs: Any, sources: list[ShardTensor], results: list[Any], caller: types.FrameType
) -> Iterator[tuple[Any, Shard | None]]:
    is_foreach = name.startswith("_foreach_") and isinstance(args[0], list | tuple)
    for source, result in zip(args[0] if is_foreach else sources[:1] * len(results), results, strict=False):
        if shard := shard_in(source):
            try:
                yield result, shard_of_result(name, args, kwargs, source, shard, result)
            except CrossesShards:
                _warn(shard, caller, f"`{name.strip('_')}` sees only this rank's shard of {shard.name}")


def _given_shards(hook: Callable[[torch.Tensor], Any], shard: Shard) -> Callable[[torch.Tensor], Any]:
    def call(gradient: torch.Tensor) -> Any:
        return local(hook(gradient if gradient is None else mark(_unmarked(gradient), shard)))

    return call


def _saved(tensor: torch.Tensor, caller: types.FrameType | None) -> None:
    shard = vars(tensor)[SHARD]
    if isinstance(tensor, torch.nn.Parameter):
        raise ShardingError(
            f"Only this rank's shard of {shard.name} would be saved. Save meshwright.full_state_dict(model), "
            "or meshwright.local(tensor) if the shard is meant."
        )
    while caller and _SAFETENSORS in caller.f_code.co_filename:
        caller = caller.f_back
    if caller:
        _warn(shard, caller, f"only this rank's shard of {shard.name} is saved")


def _warn(shard: Shard, caller: types.FrameType, what: str) -> None:
    filename, number = place = caller.f_code.co_filename, caller.f_lineno
    if place not in shard.warned:
        shard.warned.add(place)
        message = (
            f"{os.path.basename(filename)}:{number}: {what}, so the result may not be that of one device. "
            "Use meshwright.whole(tensor) on every rank, or meshwright.local(tensor) if the shard is meant."
        )
        warnings.warn_explicit(message, UserWarning, filename, number, caller.f_globals.get("__name__"))
