"""Runs every rank's real program in this one process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch

from meshwright.capture.pytree import Builder, Flattener
from meshwright.distributed.thread_world import run_ranks
from meshwright.distributed.world import World
from meshwright.planning.plan import Plan
from meshwright.runtime.parallelize import parallelize_in


def simulate(
    plan: Plan, model: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Any:
    """What the split model returns for this call, computed on the CPU. The arguments are left as they are."""

    plan = whole_inputs(plan)

    def run(world: World) -> Any:
        own_args, own_kwargs, _ = copy_of_call(args, kwargs)
        with torch.no_grad():
            return parallelize_in(world, model, own_args, own_kwargs, None, plan, {})(*own_args, **own_kwargs)

    return run_ranks(plan.mesh.size, run)[0]


def whole_inputs(plan: Plan) -> Plan:
    """One process has the whole batch, also for a plan whose ranks would each pass a part."""
    execution = msgspec.structs.replace(plan._placed.execution, data_axes=None)
    return Plan(plan._placed.replace(execution=execution), plan._costs, plan._limits, plan._pins)


def copy_of_call(
    args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> tuple[list[Any], dict[str, Any], list[torch.Tensor]]:
    """Copies of the arguments on the CPU, and the tensors among them."""
    flat = Flattener()
    tree = flat.describe([list(args), dict(sorted((kwargs or {}).items()))])
    copies = [each.detach().to("cpu", copy=True).requires_grad_(each.requires_grad) for each in flat.leaves]
    own_args, own_kwargs = Builder(copies, [], torch.device("cpu"), originals=flat.objects).build(tree)
    return own_args, own_kwargs, copies
