"""Splitting a model over the ranks of a job."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.capture.call import Arguments, State
from meshwright.capture.graph import bytes_of
from meshwright.capture.trace import module_kinds, require_shapes
from meshwright.errors import LoadError, PlanError, RankError, ShardingError
from meshwright.planning.cost import ACCELERATOR, CPU_CORE
from meshwright.planning.measure import this_machine
from meshwright.planning.options import Options
from meshwright.planning.placed import Placed
from meshwright.planning.plan import Plan, as_module
from meshwright.planning.planner import Planner
from meshwright.runtime import job
from meshwright.runtime.copying import copy_sharing
from meshwright.runtime.engine import Engine, named_weights
from meshwright.runtime.module import SplitModule, engine_of, install, replace_tensors
from meshwright.runtime.original import Original
from meshwright.runtime.shards import selection
from meshwright.runtime.sources import Computed, Source
from meshwright.runtime.world import World
from meshwright.sharding.layout import is_absent
from meshwright.sharding.mesh import Mesh


def parallelize(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Mesh | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    compile: bool = False,
    **options: Any,
) -> torch.nn.Module:
    """A copy of `model` that holds this rank's shards, and is called like the original.

    `args` and `kwargs` are an example call. Every rank passes the same whole inputs and gets the same whole
    outputs. The weights are rank 0's. `model` itself is left as it is; drop it to free its memory.
    """
    plan = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
    module = parallelize_in(job.current(), model, args, kwargs or {}, mesh, plan, options)
    engine_of(module).compiles = compile
    return module


def parallelize_in(
    world: World,
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    mesh: Mesh | None,
    plan: Plan | None,
    options: Mapping[str, Any],
    learns: bool = False,
) -> torch.nn.Module:
    """With `learns`, gradients flow through the programs, which is how `verify` checks them."""
    original = as_module(model)
    if isinstance(original, SplitModule):
        raise ShardingError("This model is split already. Pass the original.")
    require_shapes(original)
    weights = named_weights(original)
    require_values(original)
    if plan is not None:
        _check_plan(plan, original, mesh, options)
    # The copy shares the original's tensors until its shards replace them.
    module = copy_sharing(original, weights.values())
    planner = planner_for(world, module, plan.mesh if plan else mesh, options)
    if plan is None:
        planner.hardware = planner.options.hardware or (this_machine(),)
    else:
        planner.hardware = plan._costs.hardware
        planner.options = replace(planner.options, pins=plan._pins, memory=plan._limits, train=learns)
    example = Arguments(args, kwargs, State(), world.device.type)
    searched = plan._placed if plan else search_once(world, planner, example, example)
    _require_same(world, "plan", (searched.sources, searched.proportions))
    sources = {name: _first_ranks(world, tensor) for name, tensor in weights.items()}
    split(world, planner, searched, sources, State(), None if plan else example, SplitModule)
    engine_of(module).original = Original(original, module)
    return module


def require_values(module: torch.nn.Module) -> None:
    for name, tensor in named_weights(module).items():
        if tensor.is_meta:
            raise LoadError(
                f"{name} is on `meta`, so it has no values. Load the weights, or use from_pretrained."
            )


def planner_for(
    world: World, module: torch.nn.Module, mesh: Mesh | None, options: Mapping[str, Any]
) -> Planner:
    mesh = mesh or Mesh(ranks=world.size)
    if sorted(mesh.ranks) != list(range(world.size)):
        raise ShardingError(
            f"{mesh!r} has {mesh.size} ranks and this job has {world.size}, numbered from 0. Use a mesh of "
            "all the job's ranks, or start another job with `meshwright launch -n`."
        )
    parsed = Options.parse(mesh, **options)
    if parsed.train:
        raise PlanError(
            "train=True is not available here: a model can be planned for training, and run for inference."
        )
    shapes = [(name, each.shape, each.dtype) for name, each in named_weights(module).items()]
    _require_same(world, "model, mesh or options", (mesh, parsed, shapes))
    nominal = CPU_CORE if world.device.type == "cpu" else ACCELERATOR
    return Planner(module, module.forward, mesh, parsed, parsed.hardware or (nominal,))


def _require_same(world: World, what: str, description: object) -> None:
    digests = world.numbers(zlib.crc32(repr(description).encode()))
    if differing := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise RankError(f"Rank {differing[0]} has another {what} than rank 0. Make them the same.")


def search_once(world: World, planner: Planner, example: Arguments, largest: Arguments) -> Placed:
    """Rank 0 captures and searches; the others get its plan."""
    free = world.free_bytes()
    free = free and [free[rank] for rank in planner.mesh.ranks]
    return Placed.decode(world.share(lambda: planner.search(example, largest, free).encode()))


def split(
    world: World,
    planner: Planner,
    searched: Placed,
    sources: Mapping[str, Source],
    state: State,
    example: Arguments | None,
    mixin: type[SplitModule],
) -> None:
    """Gives the planner's module this rank's part of each source, one at a time, and its programs."""
    module, planner.mesh = planner.module, planner.mesh._dealing(searched.proportions)
    current = named_weights(module)
    parts = {name: selection(searched.sources.get(name, ()), planner.mesh, world.rank) for name in sources}
    sizes = {
        name: torch.Size(sources[name].shape_of(parts[name])).numel() * current[name].itemsize
        for name in parts
    }

    def load() -> dict[str, torch.Tensor]:
        shards = {name: tensor.to(world.device) for name, tensor in current.items() if name not in sources}
        with planner.progress.stage("Loading this rank's weights", sum(sizes.values())) as advance:
            for name, source in sources.items():
                shards[name] = source.load(parts[name], world.device, current[name].dtype)
                if is_absent(searched.sources.get(name, ()), planner.mesh.coordinates(world.rank)):
                    shards[name] = shards[name].flatten()
                advance(sizes[name])
        return shards

    with torch.inference_mode(False):
        replace_tensors(module, world.together(load), planner.options.train)
    install(
        module, searched, lambda: Engine(planner, searched, world, state, example and example.kind()), mixin
    )


def _first_ranks(world: World, tensor: torch.Tensor) -> Source:
    """Ranks that were seeded differently built different weights. Those are sent only if they do differ."""

    def values() -> torch.Tensor:
        checksums = world.numbers(zlib.crc32(bytes_of(tensor))) if world.size > 1 else []
        return tensor if all(each == checksums[0] for each in checksums) else world.from_first_rank(tensor)

    return Computed(tuple(tensor.shape), tensor.dtype, values)


def _check_plan(plan: Plan, module: torch.nn.Module, mesh: Mesh | None, options: Mapping[str, Any]) -> None:
    if options:
        raise PlanError(
            f"{next(iter(options))}= has no effect on a finished plan. Pass it to meshwright.plan."
        )
    if mesh is not None and mesh != plan.mesh:
        raise PlanError(f"The plan is for {plan.mesh!r}, not {mesh!r}. Leave out mesh=, or plan again.")
    graph = plan._placed.graph
    planned: dict[str, object] = {value.name: value.shape for value in graph.parameters}
    actual: dict[str, object] = {name: tuple(each.shape) for name, each in module.named_parameters()}
    planned |= graph.modules
    actual |= module_kinds(module)
    for name in planned | actual:
        if planned.get(name) != actual.get(name):
            shapes = (
                f"{planned.get(name, 'absent')} in the plan and {actual.get(name, 'absent')} in this model"
            )
            raise PlanError(f"The plan is for another model: {name} is {shapes}. Plan again.")
