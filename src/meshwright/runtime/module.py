"""Makes a module that holds shards behave like the whole one, or refuse where it cannot."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch

from meshwright.capture.recorder import current_recorder
from meshwright.capture.trace import refresh_recurrent_layers
from meshwright.errors import MeshwrightError, ShardingError
from meshwright.planning.placed import Placed
from meshwright.planning.plan import Plan
from meshwright.runtime.engine import Engine
from meshwright.runtime.guard import ShardTable
from meshwright.runtime.local_batch import Call, shard_of
from meshwright.runtime.local_calls import LocalCalls
from meshwright.runtime.pitfalls import RefusedTo
from meshwright.runtime.watch import named_weights

_is_gathering = contextvars.ContextVar("is_gathering", default=False)


class SplitModule(torch.nn.Module):
    """Mixed into the model's own class, so that its attributes, methods and parameter names stay."""

    _meshwright: Engine
    _meshwright_local: LocalCalls | None

    # The first things that these two ask of a model, before they would overwrite or average its shards.
    hf_device_map = RefusedTo("transformers.trainer", "transformers' Trainer")
    _ddp_params_and_buffers_to_ignore = RefusedTo("torch.nn.parallel.distributed", "DistributedDataParallel")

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


def call_split(module: Any, call: Call, part: str = "") -> Any:
    engine, local = engine_of(module), module._meshwright_local
    return local.run(call, part) if local and not engine.is_trusted else engine(*call, part)


@contextlib.contextmanager
def giving_shards() -> Iterator[None]:
    """`state_dict` works, for those who know that it holds shards."""
    token = _is_gathering.set(True)
    try:
        yield
    finally:
        _is_gathering.reset(token)


def _refuse_shards(*_: Any) -> None:
    if not _is_gathering.get():
        raise ShardingError(
            "state_dict() would hold only this rank's shards. Use meshwright.full_state_dict(model), or "
            "meshwright.save(folder, model) for a checkpoint."
        )


def engine_of(module: torch.nn.Module) -> Engine:
    if not isinstance(module, SplitModule):
        raise MeshwrightError(f"This {type(module).__name__} is not split. Pass what `parallelize` returned.")
    if module._meshwright.planner.module is not module:
        raise ShardingError("A split model cannot be copied. Split the original again.")
    return module._meshwright


def install(
    module: torch.nn.Module, searched: Placed, make: Callable[[], Engine], mixin: type[SplitModule]
) -> None:
    """From here on, calling `module` runs this rank's programs."""
    weights = named_weights(module)
    shards = {id(weights[value.name]) for value in searched.split_weights()}
    for path, part in module.named_modules():
        if own := {name for name, each in part._parameters.items() if id(each) in shards}:
            part._parameters = ShardTable(part._parameters, own)
        if own := {name for name, each in part._buffers.items() if id(each) in shards}:
            part._buffers = ShardTable(part._buffers, own)
        if path and any(id(each) in shards for each in (*part.parameters(), *part.buffers())):
            part.forward = _routed(part.forward, module, path)
            part.register_state_dict_pre_hook(_refuse_shards)

    @functools.wraps(type(module).forward)  # callers such as transformers read its signature
    def forward(self: SplitModule, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    original = type(module)
    members = {"forward": forward, "__module__": original.__module__, "__qualname__": original.__qualname__}
    vars(module).pop("forward", None)
    module.__class__ = type(original.__name__, (mixin, original), members)
    split_class: Any = type(module)
    engine = split_class._meshwright = make()
    axes = searched.execution.data_axes or ()
    is_local = shard_of(engine.mesh, axes, engine.world.rank)[1] > 1
    split_class._meshwright_local = LocalCalls(engine, axes) if is_local else None


def replace_tensors(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], learns: bool) -> None:
    """Puts each tensor wherever the module has the parameter or buffer of that name, ties included."""
    parameters = {
        id(old): torch.nn.Parameter(tensors[n], learns and old.requires_grad)
        for n, old in module.named_parameters()
    }
    new: dict[int, Any] = parameters | {id(old): tensors[name] for name, old in module.named_buffers()}
    for part in module.modules():
        for table in (part._parameters, part._buffers):
            table.update({name: new[id(old)] for name, old in table.items() if old is not None})
    refresh_recurrent_layers(module)


def plan_of(model: torch.nn.Module) -> Plan:
    """The plan by which a model was split."""
    engine = engine_of(model)
    options = engine.planner.options
    return Plan(engine.searched, engine.planner.costs(engine.searched.graph), options.memory, options.pins)


def program_of(model: torch.nn.Module) -> str:
    """The Python source that this rank ran for the latest call."""
    latest = engine_of(model).latest
    if latest is None:
        raise MeshwrightError("This model has not been called yet, so it has no program.")
    return latest.source


def _routed(forward: Callable[..., Any], root: torch.nn.Module, path: str) -> Callable[..., Any]:
    """A part that is called on its own gets programs of its own."""

    @functools.wraps(forward)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs) if current_recorder() else call_split(root, (args, kwargs), path)

    return routed
