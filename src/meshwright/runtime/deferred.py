"""Splits a model in place at its first call, which then serves as the example.

A trainer has no example when it is given the model, and goes on to change the model before it calls it.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from meshwright.capture.call import Arguments
from meshwright.capture.model import require_shapes
from meshwright.capture.object_kinds import INTERNAL
from meshwright.capture.recorder import current_recorder
from meshwright.distributed.world import World
from meshwright.planning.measure import this_machine
from meshwright.planning.options import Options
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.planning.planner import Planner
from meshwright.runtime.engine import EngineConfig
from meshwright.runtime.gathered_weights import current_gathered
from meshwright.runtime.local_inputs.batch import Call
from meshwright.runtime.module import SplitModule
from meshwright.runtime.parallelize import refuse_gradient_hooks, require_values
from meshwright.runtime.split import planner_for, split
from meshwright.sharding.mesh import Mesh
from meshwright.weights import lazy
from meshwright.weights.names import named_weights
from meshwright.weights.sources import from_rank_zero

_SPLIT = f"{INTERNAL}_split"


def defer(model: torch.nn.Module, split_for: Callable[[Any, Call | None], None]) -> None:
    """`split_for` gets the model, with its own class again, and the call if there is one."""
    original = type(model)
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": _FirstCall(original), _SPLIT: staticmethod(split_for)}
    model.__class__ = type(original.__name__, (original,), names | members)


def is_deferred(model: torch.nn.Module) -> bool:
    return _SPLIT in vars(type(model))


def split_now(model: torch.nn.Module, call: Call | None) -> None:
    """For a model whose split is deferred. If that fails, it stays so."""
    deferred = type(model)
    model.__class__ = deferred.__mro__[1]
    try:
        getattr(deferred, _SPLIT)(model, call)
    except BaseException:
        if not isinstance(model, SplitModule):
            model.__class__ = deferred
        raise


class _FirstCall:
    """Takes precedence over a `forward` of the instance, which libraries set to wrap the one before."""

    def __init__(self, original: type[torch.nn.Module]) -> None:
        self._original = original

    def __get__(self, model: Any, owner: type) -> Callable[..., Any]:
        if model is None:
            return self._original.forward
        own = vars(model).get("forward") or types.MethodType(self._original.forward, model)

        @functools.wraps(own)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if is_deferred(model):
                split_now(model, (args, kwargs))
                return model.forward(*args, **kwargs)
            is_inside = current_recorder() or current_gathered()
            return own(*args, **kwargs) if is_inside else type(model).forward(model, *args, **kwargs)

        return forward

    def __set__(self, model: torch.nn.Module, forward: Callable[..., Any]) -> None:
        vars(model)["forward"] = forward

    def __delete__(self, model: torch.nn.Module) -> None:
        del vars(model)["forward"]


def split_in_place(
    world: World,
    module: torch.nn.Module,
    mesh: Mesh,
    options: Options,
    *,
    search: Callable[[Planner], tuple[PlacedGraph, Arguments | None]],
    config: EngineConfig,
    mixin: type[SplitModule],
) -> None:
    """Each weight stays the object that it was, so an optimizer that holds it then holds the shard.

    `search` gives the plan, and the call that it was captured from.
    """
    world.sync_call("the first call of a model")
    weights = named_weights(module)
    for check in (require_shapes, require_values, refuse_gradient_hooks):
        world.run_on_all(functools.partial(check, module))
    stored = {name: source for name, each in weights.items() if (source := lazy.source_of(each))}
    world.require_same("choice of weights that have been read", sorted(stored))
    for name in stored:
        lazy.become(weights[name], torch.empty(weights[name].shape, dtype=weights[name].dtype, device="meta"))
    try:
        measured = None if options.hardware else this_machine()
        planner = planner_for(world, module, mesh, options, measured=measured)
        placed, example = search(planner)
    except BaseException:
        lazy.fill_lazily(module, stored)
        raise
    held = {name: from_rank_zero(each, each.detach) for name, each in weights.items() if name not in stored}
    split(world, planner, placed, stored | held, config, mixin=mixin, example=example)
