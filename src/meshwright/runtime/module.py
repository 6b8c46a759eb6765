"""Makes a module that holds shards behave like the whole one, or refuse where it cannot."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from meshwright import torch_compat
from meshwright.capture.own_forward import OWN_CLASS, OWN_FORWARD, own_forward
from meshwright.capture.recorder import current_recorder
from meshwright.errors import MeshwrightError, ShardingError
from meshwright.planning.plan import Plan
from meshwright.runtime.dispatch import Dispatcher, holds_shards, route, unpicklable
from meshwright.runtime.engine import Engine
from meshwright.runtime.guards.shard_access import ShardTable, gathering_for_methods
from meshwright.runtime.guards.wrappers import NotForwarded, RefusedToWrappers
from meshwright.runtime.local_inputs.batch import Call
from meshwright.weights.shard import shard_in

_is_gathering = contextvars.ContextVar("is_gathering", default=False)


class SplitModule(torch.nn.Module):
    """Mixed into the model's own class, so that its attributes, methods and parameter names stay."""

    _meshwright_dispatcher: Dispatcher
    _meshwright_gathers_state = False
    """Whether `state_dict` gives whole weights, as it does for trainers."""

    # The first things that trainers and wrappers ask of a model, before they would average its shards.
    hf_device_map = RefusedToWrappers()
    _ddp_params_and_buffers_to_ignore = RefusedToWrappers()

    @property
    def _meshwright(self) -> Engine:
        return self._meshwright_dispatcher.engine_of(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_split(self, (args, kwargs))

    def _for_a_step(self, call: Call) -> Call:
        return call

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_shards()
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardingError(
            "load_state_dict() cannot fill shards. Load the weights before you split the model, or use "
            "meshwright.load(folder, model) for a checkpoint."
        )

    @NotForwarded
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """An independent split model. It takes no collective, and its programs are built as it is called."""
        if own := getattr(super(), "__deepcopy__", None):
            twin = own(memo)
        else:
            twin = memo[id(self)] = object.__new__(type(self))
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        engine_of(twin)
        return twin

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise unpicklable()


def call_split(module: Any, call: Call) -> Any:
    engine_of(module)
    return module._meshwright_dispatcher.call(call)


@contextlib.contextmanager
def giving_shards() -> Iterator[None]:
    """`state_dict` works, for those who know what it holds."""
    token = _is_gathering.set(True)
    try:
        yield
    finally:
        _is_gathering.reset(token)


def gives_shards() -> bool:
    return _is_gathering.get()


def _refuse_shards(*_: Any) -> None:
    if not gives_shards():
        raise ShardingError(
            "state_dict() would hold only this rank's shards. Use meshwright.full_state_dict(model), or "
            "meshwright.save(folder, model) for a checkpoint."
        )


def engine_of(module: torch.nn.Module) -> Engine:
    if not isinstance(module, SplitModule):
        raise MeshwrightError(f"This {type(module).__name__} is not split. Pass what `parallelize` returned.")
    return module._meshwright


def mix_in(module: torch.nn.Module, mixin: type) -> None:
    """The class keeps its name, by which other libraries know the model."""
    if not isinstance(module, mixin):
        kind = type(module)
        names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        module.__class__ = type(kind.__name__, (mixin, kind), names)


def install(
    module: torch.nn.Module, make: Callable[[torch.nn.Module], Engine], mixin: type[SplitModule]
) -> None:
    """From here on, calling `module` runs this rank's programs."""
    dispatcher, original = Dispatcher(make), type(module)
    watch_parts(module, dispatcher)
    split_forward = torch.compiler.disable(mixin.forward)

    @functools.wraps(original.forward)  # callers such as transformers read its signature
    def forward(self: SplitModule, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or current_recorder() is None:
            return split_forward(self, *args, **kwargs)
        return own_forward(self)(*args, **kwargs)  # it calls itself, or is inside a model that is captured

    members: dict[str, Any] = {
        "forward": forward,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
    }
    if inspect.isfunction(generate := inspect.getattr_static(original, "generate", None)) and not hasattr(
        mixin, "generate"
    ):
        members["generate"] = _gathering(generate)
    vars(module).update(
        {OWN_FORWARD: vars(module).pop("forward", None), "_meshwright_dispatcher": dispatcher}
    )
    module.__class__ = type(original.__name__, (mixin, original), members | {OWN_CLASS: original})
    dispatcher.engine_of(module)


def _gathering(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that every rank runs alike, and that may use a weight outside any `forward`."""

    @functools.wraps(method)
    def gathering(self: SplitModule, *args: Any, **kwargs: Any) -> Any:
        with gathering_for_methods(self):
            return method(self, *args, **kwargs)

    return gathering


def watch_parts(module: torch.nn.Module, dispatcher: Dispatcher) -> None:
    """Those that hold shards, and are not watched yet."""
    for path, part in module.named_modules():
        for name in torch_compat.WEIGHT_TABLES:
            if not isinstance(table := getattr(part, name), ShardTable) and any(
                map(shard_in, table.values())
            ):
                setattr(part, name, ShardTable(table))
        if path and holds_shards(part) and OWN_FORWARD not in vars(part):
            route(part, path, dispatcher)
            part.register_state_dict_pre_hook(_refuse_shards)


def plan_of(model: torch.nn.Module) -> Plan:
    """The plan by which a model was split. Its notes also name what calls have run as written since."""
    engine = engine_of(model)
    options, placed = engine.planner.options, engine.searched
    placed = placed.replace(found_as_written=tuple(engine.as_written.items()))
    return Plan(placed, engine.planner.costs(placed.graph), options.memory, options.pins)


def program_of(model: torch.nn.Module) -> str:
    """The Python source that this rank ran for the latest call, or for the last piece of it."""
    latest = engine_of(model).latest
    if latest is None:
        raise MeshwrightError("This model has not been called yet, or only as written, so it has no program.")
    return latest.source
