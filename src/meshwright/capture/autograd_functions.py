"""A `torch.autograd.Function` in training: an operator without a rule, which calls it on whole tensors.

That keeps its backward. The graph holds only the class's name, and looks among the classes already defined.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import json
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from meshwright import torch_compat
from meshwright.capture.autocast import autocast_dtype, switch_of
from meshwright.capture.mutations import tensors_in
from meshwright.capture.recorder import Recorder, current_recorder
from meshwright.errors import CaptureError
from meshwright.sharding.op import from_name, name_of

_LIBRARY = torch.library.Library("meshwright", "FRAGMENT")
_LIBRARY.define(
    "autograd_function(str name, str arguments, ScalarType? autocast, Tensor[] tensors) -> Tensor[]"
)


def _call(name: str, arguments: str, autocast: torch.dtype | None, tensors: list[torch.Tensor]) -> list[Any]:
    """In `arguments`, `[]` stands for the next tensor and `[name]` for a dtype."""
    remaining = iter(tensors)
    args = [
        each if not isinstance(each, list) else from_name(each[0]) if each else next(remaining)
        for each in json.loads(arguments)
    ]
    with torch.autocast(tensors[0].device.type, autocast, enabled=autocast is not None):
        result = _function_named(name).apply(*args)
    return [each for each in (result if isinstance(result, tuple) else (result,)) if each is not None]


_LIBRARY.impl("autograd_function", _call, "CompositeImplicitAutograd")


@contextlib.contextmanager
def keeping_backwards() -> Iterator[None]:
    """Takes over `Function.apply`, also where the model has stored it under another name.

    Written in Python, it goes on to its base class. In torch 2.14 it is native, and the first Python that it
    runs is the making of its context.

    What the model checkpoints is recorded like the rest, and the plan recomputes its blocks instead.
    """
    is_native, generator = torch_compat.IS_APPLY_NATIVE, torch_compat.CHECKPOINT_GENERATOR
    owner, method = (BackwardCFunction, "__init__") if is_native else (torch_compat.FUNCTION_BASE, "apply")
    checkpointing = getattr(checkpoint, generator)

    def inlined(*args: Any, **kwargs: Any) -> Iterator[None]:
        if (recorder := current_recorder()) is None:
            yield from checkpointing(*args, **kwargs)
        else:
            with _checkpointed(recorder):
                yield

    setattr(owner, method, _divert_forward if is_native else classmethod(_apply))
    setattr(checkpoint, generator, inlined)
    try:
        yield
    finally:
        delattr(owner, method)
        setattr(checkpoint, generator, checkpointing)


@contextlib.contextmanager
def _checkpointed(recorder: Recorder) -> Iterator[None]:
    recorder.checkpoints, start = True, len(recorder.calls)
    yield
    written = (each.root for call in recorder.calls[start:] for each in call.writes)
    if recorder.train and any(":" not in each.name and "buffer" in each.sources for each in written):
        recorder.graph_breaks.refuse(
            "writes to a buffer in a checkpoint, which one device does twice", may_go_on=True
        )


def _divert_forward(context: Any) -> None:
    """Sends the call of `forward` that comes next to `_apply`, in the caller's gradient mode."""
    recorder, function, has_grad = (
        current_recorder(),
        torch_compat.function_of(context),
        torch.is_grad_enabled(),
    )
    if recorder is None or not recorder.train:
        return
    own, original = vars(function).get("forward"), function.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if current_recorder() is not recorder:  # another thread's call
            return original(*args, **kwargs)
        if own is None:
            del function.forward
        else:
            function.forward = own
        with torch.set_grad_enabled(has_grad):
            return _apply(function, *(each for each in args if each is not context), **kwargs)

    function.forward = staticmethod(functools.wraps(original)(forward))


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    recorder, apply = current_recorder(), super(torch_compat.FUNCTION_BASE, function).apply
    if recorder is None or not recorder.train:
        return apply(*args, **kwargs)
    if function is checkpoint.CheckpointFunction:
        given = (recorder.tensor(each) for each in args if isinstance(each, torch.Tensor))
        if torch.is_grad_enabled() and not (
            recorder.makes_learners or any(each.needs_grad for each in given)
        ):
            recorder.graph_breaks.refuse(
                "has a reentrant checkpoint of inputs that need no gradient", may_go_on=True
            )
        with _checkpointed(recorder):
            return args[0](*args[2:])
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    start, before = len(recorder.calls), [recorder.tensor(each) for each in tensors]
    recorder.train = False
    try:
        result = apply(*args, **kwargs)
    finally:
        recorder.train = True
    results = result if isinstance(result, tuple) else (result,)
    if not torch.is_grad_enabled():
        recorder.cut_gradients(list(results))
        return result
    if fault := _fault(function, recorder, start, before, args, results) or (
        "it is given keywords" if kwargs else ""
    ):
        raise CaptureError(
            f"{recorder.line()}: a graph cannot keep the backward of {function.__name__}, since {fault}. "
            "Define the operator with torch.library.custom_op and register_autograd."
        )
    del recorder.calls[start:]
    plain = [
        [] if isinstance(e, torch.Tensor) else [name_of(e)] if isinstance(e, torch.dtype) else e for e in args
    ]
    autocast = autocast_dtype(switch_of(recorder.device_type))
    named = {"name": _name(function), "arguments": json.dumps(plain), "autocast": autocast, "tensors": before}
    made = iter(
        recorder.opaque(
            torch.ops.meshwright.autograd_function.default, named, [e for e in results if e is not None]
        )
    )
    fresh = tuple(None if each is None else next(made) for each in results)
    return fresh if isinstance(result, tuple) else fresh[0]


def _fault(function: Any, recorder: Recorder, start: int, given: list[Any], args: Any, results: Any) -> str:
    plain = torch.Tensor | torch.dtype | bool | int | float | str | None
    calls = recorder.calls[start:]
    made = {tensor for call in calls for tensor in tensors_in(call.outputs)}
    used = {tensor for call in calls for tensor in tensors_in(call.args.values())}
    if other := [each for each in args if not isinstance(each, plain)]:
        return f"it takes a {type(other[0]).__name__}"
    if not given or not all(isinstance(each, torch.Tensor | None) for each in results):
        return "it does not go from tensors to tensors"
    if used - made - {*given, *recorder.literals}:
        return "it uses a tensor that is not among its arguments"
    if any(
        call.is_random or call.binds or any(each.root not in made for each in call.writes) for call in calls
    ):
        return "it draws random numbers, writes to an argument, or has sizes that depend on values"
    if len(_functions()[_name(function)]) > 1:
        gc.collect()  # a function that defines the class may have run before
    return "another class has its name" if len(_functions()[_name(function)]) > 1 else ""


def _name(function: type) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _functions() -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    pending: list[type] = [torch.autograd.Function]
    while pending:
        for each in cast(list[type], pending.pop().__subclasses__()):
            found.setdefault(_name(each), []).append(each)
            pending.append(each)
    return found


def _function_named(name: str) -> Any:
    if len(found := _functions().get(name, [])) != 1:
        raise CaptureError(
            f"This rank has {len(found)} classes named {name}. Define it once, at the top of a module."
        )
    return found[0]
