"""One rank's program for one kind of call, with the work before and after it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshwright.capture.call import Arguments
from meshwright.capture.refusals import check_written
from meshwright.capture.tree import LAYOUTS, Builder, Flattener
from meshwright.lowering.codegen import generate
from meshwright.lowering.gradients import DifferentiableGroup
from meshwright.lowering.group import Group
from meshwright.lowering.localize import localize
from meshwright.planning.placed import Placed
from meshwright.runtime.world import World
from meshwright.sharding.layout import Layout, splits
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.op import resolve


class Variant:
    def __init__(
        self,
        placed: Placed,
        mesh: Mesh,
        world: World,
        groups: Sequence[Group],
        weights: Mapping[str, torch.Tensor],
        compiles: bool = False,
    ) -> None:
        self.graph = graph = placed.graph
        self.placed, self._world = placed, world
        groups = [DifferentiableGroup(group) for group in groups] if graph.train else groups
        literals = {literal.value.name: literal.tensor().to(world.device) for literal in graph.literals}
        rank_graph = localize(placed, mesh, world.rank)
        build = generate
        if compiles:
            from meshwright.kernels.compiled import compile_program as build
        self.program = build(rank_graph, list(graph.sizes), {**weights, **literals}, groups, world.device)
        self._output_layouts = placed.output_layouts()
        self._written = [index for index, value in enumerate(graph.inputs) if value.name in graph.written]
        self._is_random = any(
            op.pinned and torch.Tag.nondeterministic_seeded in resolve(op.target).tags for op in graph.ops
        )
        self._state_layouts: dict[int, tuple[Layout | None, ...]] | None = None

    def run(self, call: Arguments, sizes: Mapping[int, int]) -> Any:
        device = self._world.device
        if self._written and not call.holders:
            check_written(
                {v.name: each for v, each in zip(self.graph.inputs, call.tensors)}, self.graph.written
            )
        if self._is_random:
            self._world.align_random_state()
        with contextlib.ExitStack() as stack:
            if call.autocast:  # its casts are in the graph already
                stack.enter_context(torch.autocast(device.type, enabled=False))
            if not self.graph.train:  # skipping autograd's bookkeeping saves time on each operator
                stack.enter_context(torch.no_grad())
                stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            inputs = [tensor if tensor.device == device else tensor.to(device) for tensor in call.tensors]
            for index in self._written:
                inputs[index] = inputs[index].contiguous()
            outputs = self.program.run(inputs, sizes)
            for index in self._written:
                if inputs[index] is not call.tensors[index]:
                    call.tensors[index].copy_(inputs[index])
        builder = Builder(outputs, call.objects, device)
        for index, contents in self.graph.updates:
            builder.refill(call.objects[index], contents)
        if self._state_layouts is None:
            self._state_layouts = self._find_state_layouts(call, outputs)
        for index, layouts in self._state_layouts.items():
            setattr(call.objects[index], LAYOUTS, layouts)
        return builder.build(self.graph.result)

    def _find_state_layouts(
        self, call: Arguments, outputs: list[Any]
    ) -> dict[int, tuple[Layout | None, ...]]:
        known = dict(zip(map(id, [*call.tensors, *outputs]), [*call.layouts, *self._output_layouts]))
        found = {}
        for index in call.holders:
            flat = Flattener()
            flat.describe(call.objects[index])
            layouts = (known[id(tensor)] for tensor in flat.leaves)
            found[index] = tuple(layout if layout and splits(layout) else None for layout in layouts)
        return found
