"""Planning a model without running it."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from meshwright.capture.autocast import autocast_dtype
from meshwright.capture.call import Arguments, State, batched
from meshwright.capture.lora import adapted
from meshwright.capture.pytree import Builder, Flattener
from meshwright.errors import PlanError
from meshwright.planning import plan_file
from meshwright.planning.cost import Costs, blocked_weights
from meshwright.planning.describe import dist_ops, summarize
from meshwright.planning.measure import this_machine
from meshwright.planning.options import Options
from meshwright.planning.pieces import with_pieces
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.planning.planner import Planner
from meshwright.planning.summary import Summary
from meshwright.sharding.annotation import Spec
from meshwright.sharding.dist_op import DistOp
from meshwright.sharding.mesh import Mesh


class Plan:
    """How each operator of a model is split over a mesh. `plan` makes one, and `Plan.load` reads one."""

    def __init__(
        self,
        placed: PlacedGraph,
        costs: Costs,
        limits: tuple[int, ...] | None = None,
        pins: Mapping[str, Spec] = {},
    ) -> None:
        self._placed, self._limits, self._pins = placed, limits, dict(pins)
        blocked = blocked_weights(placed.graph, placed.execution.nz_weights)
        self._costs = Costs(
            placed.on(costs.mesh), costs.hardware, costs.sizes, blocked, placed.graph.quantized
        )

    @property
    def mesh(self) -> Mesh:
        return self._costs.mesh._given

    @property
    def device_type(self) -> str:
        """What the model was captured for, as torch names it: "cpu", "cuda", "npu" and so on."""
        return self._placed.graph.device_type

    @property
    def format_mode(self) -> str:
        """It is "private" if weight matrices are counted in Ascend's FRACTAL_NZ, and else "plain"."""
        return "private" if self._placed.execution.nz_weights else "plain"

    @functools.cached_property
    def ops(self) -> list[DistOp]:
        """In graph order."""
        return dist_ops(self._placed, self._costs)

    @property
    def param_bytes(self) -> list[int]:
        """By rank."""
        return self.summary().param_bytes

    @property
    def peak_bytes(self) -> list[int]:
        """By rank: an estimate of the tensors alive at one time."""
        return self.summary().peak_bytes

    @property
    def step_seconds(self) -> float:
        """An estimate."""
        return self.summary().step_seconds

    def summary(self) -> Summary:
        return self._summary

    @functools.cached_property
    def _summary(self) -> Summary:
        return summarize(with_pieces(self._placed), self._costs, self._limits)

    def save(self, path: str | os.PathLike[str]) -> None:
        axes, hardware = dict(zip(self.mesh.names, self.mesh.shape, strict=True)), self._costs.hardware
        plan_file.write(
            path, plan_file.Contents(axes, self.mesh.ranks, hardware, self._limits, self._pins, self._placed)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        stored = plan_file.read(path)
        try:
            mesh = Mesh.of(np.reshape(stored.ranks, list(stored.axes.values())).tolist(), list(stored.axes))
            costs = Costs(mesh, stored.hardware, stored.placed.graph.sizes)
        except ValueError as error:
            raise PlanError(f"The plan {path} is damaged ({error}). Plan again.") from None
        return cls(stored.placed, costs, stored.limits, stored.pins)

    def __str__(self) -> str:
        return "\n".join([f"Plan on {self.mesh!r}", *with_pieces(self._placed).notes, *map(str, self.ops)])


def plan(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: Mesh,
    **options: Any,
) -> Plan:
    """Plan a module or a function. Needs no device and no process group; weights may be on `meta`."""
    return plan_with_state(State(), model, args, kwargs, mesh, options)


def plan_with_state(
    state: State,
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    mesh: Mesh,
    options: Mapping[str, Any],
    search: Callable[[Planner, Arguments], PlacedGraph] | None = None,
) -> Plan:
    """`search` stands in for the planner's, for a caller that knows more calls of the model than this."""
    adapter, options = (
        options.get("adapter"),
        {name: each for name, each in options.items() if name != "adapter"},
    )
    parsed, module = Options.parse(mesh, **options), as_module(model)
    if adapter is not None:
        module = adapted(module, adapter, parsed.train).get_base_model()
    hardware = parsed.hardware or (this_machine(),)
    device_type = hardware[mesh.ranks.index(min(mesh.ranks)) % len(hardware)].device_type or "cpu"
    planner = Planner(module=module, mesh=mesh, options=parsed, hardware=hardware, device_type=device_type)
    data_axes = parsed.execution(mesh).data_axes or ()
    args, kwargs = _repeated((args, kwargs or {}), math.prod(mesh.shape[axis] for axis in data_axes))
    call = Arguments(args, kwargs, state, device_type, parsed.train)
    # Without the device, the CPU's autocast is the only one that can be switched on.
    call.autocast = call.autocast or autocast_dtype("cpu")
    placed = search(planner, call) if search else planner.search(call, call, None)
    return Plan(placed, planner.costs(placed.graph), parsed.memory, parsed.pins)


def _repeated(call: Any, times: int) -> Any:
    """The whole batch that this many local ones make."""
    if times == 1:
        return call
    flat = Flattener()
    tree = flat.describe(call)
    leaves = [torch.cat([each] * times) if is_batched else each for each, is_batched in batched(flat.leaves)]
    return Builder(leaves, [], torch.device("cpu"), originals=flat.objects).build(tree)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    if not callable(model):
        raise PlanError(f"A {type(model).__name__} cannot be planned. Pass a module or a function.")
    return model if isinstance(model, torch.nn.Module) else _Function(model)
