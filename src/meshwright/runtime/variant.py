"""One rank's programs for one kind of call, with the work before and after them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch

from meshwright import torch_compat
from meshwright.capture.call import Arguments
from meshwright.capture.graph_breaks import fault_in_written
from meshwright.capture.pytree import LAYOUTS, Builder, Flattener
from meshwright.distributed.world import World
from meshwright.lowering.codegen import Program, generate
from meshwright.lowering.randomness import SEED, restoring
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.runtime.guards.inner_outputs import guard_inner_outputs
from meshwright.runtime.program_builder import ProgramBuilder
from meshwright.runtime.shared_rng import drawing_as_first_rank
from meshwright.sharding.layout import Layout, is_whole, splits

Layouts = tuple[Layout | None, ...]


class Step(Protocol):
    """A forward and a backward pass that compute the loss and no other output. `training` builds it."""

    @property
    def source(self) -> str: ...

    def run(self, inputs: list[torch.Tensor], sizes: Mapping[int, int], loss_scale: float) -> torch.Tensor:
        """Adds the gradients of `loss * loss_scale` to the parameters', and returns the loss."""


BuildStep = Callable[[PlacedGraph, ProgramBuilder], Step]


class Variant:
    def __init__(self, placed: PlacedGraph, world: World, builder: ProgramBuilder) -> None:
        self.graph = graph = placed.graph
        self.placed, self._world, self._builder = placed, world, builder
        self.source = ""
        """Of the latest program that ran."""
        self.output_layouts = tuple(placed.output_layouts())
        self._programs: dict[Layouts | None, Program] = {}
        self._step: Step | None = None
        self._written = [index for index, value in enumerate(graph.inputs) if value.name in graph.written]
        self._has_dropout = any(op.draws for op in graph.ops)
        self._has_draws = any(op.is_random and not (op.draws and builder.seeds) for op in graph.ops)
        self._is_checked = any(each.is_checked for each in builder.backend.passes)
        self._have_run: set[int] = set()
        self._state_layouts: dict[int, Layouts] | None = None

    def run(
        self,
        call: Arguments,
        sizes: Mapping[int, int],
        layouts: Layouts | None = None,
        adjust: Callable[[list[Any]], list[Any]] | None = None,
    ) -> Any:
        """The outputs come in `layouts`, and pass through `adjust` before the result is built of them."""
        program = self._program_for(layouts)
        self.source = program.source
        with self._running(call) as inputs, self._drawing(sizes) as sizes:
            outputs = program.run(inputs, sizes)
        self._after_run(program)
        outputs = adjust(outputs) if adjust else outputs
        if self.graph.inner:
            guard_inner_outputs(outputs, self.graph.inner if adjust else self._copied_inner)
        tree = Builder(outputs, call.objects, self._builder.device)
        for index, contents in self.graph.updates:
            tree.refill(call.objects[index], contents)
        if self._state_layouts is None:
            self._state_layouts = self._find_state_layouts(call, tree.leaves)
        for index, found in self._state_layouts.items():
            setattr(call.objects[index], LAYOUTS, found)
            if call.after_run:
                call.after_run(call.objects[index])
        return tree.build(self.graph.result)

    def repeatable(
        self, call: Arguments, sizes: Mapping[int, int], pick: Callable[[Any], torch.Tensor]
    ) -> tuple[torch.Tensor, Callable[[], torch.Tensor]]:
        """Runs the call, and gives the output that `pick` takes from its result.

        Also a function that runs it again for that output alone, without building a result. The call's
        tensors must be dense and on the device, and it must draw no random numbers.
        """
        outputs: list[Any] = []
        found = pick(self.run(call, sizes, adjust=lambda given: outputs.extend(given) or given))  # type: ignore[func-returns-value]
        index = next(at for at, each in enumerate(outputs) if each is found)

        sizes = {**sizes, SEED.number: 0}  # a model that is split for training takes one, and here ignores it

        def again() -> torch.Tensor:
            with self._in_modes(call):
                output: torch.Tensor = self._program_for(None).run(call.tensors, sizes)[index]
            return output

        return found, again

    def step(
        self, call: Arguments, sizes: Mapping[int, int], loss_scale: float, build: BuildStep
    ) -> torch.Tensor:
        """Runs the forward and the backward pass and returns the loss. `build` is called the first time."""
        if self._step is None:
            self._step = build(self.placed, self._builder)
        self.source = self._step.source
        with self._running(call) as inputs, self._drawing(sizes) as sizes:
            loss = self._step.run(inputs, sizes, loss_scale)
        self._after_run(self._step)
        return loss.detach()

    def fault_in_inputs(self, call: Arguments) -> str:
        """Why the way in which the inputs lie in memory keeps it from serving the call, on any rank."""
        if call.holders or not (self._written or self.graph.asks_strides):
            return ""
        inputs = {value.name: each for value, each in zip(self.graph.inputs, call.tensors, strict=True)}
        fault = fault_in_written(inputs, self.graph.written)
        if self.graph.asks_strides and not all(each.is_contiguous() for each in call.tensors):
            fault = fault or "forward asks how a tensor lies in memory, and an input is not contiguous."
        return max(self._world.exchange(fault.encode())).decode()

    def reads_device(self, call: Arguments) -> bool:
        """Whether a value on the device decides a size or a branch, so that the host has to wait for it."""
        return self._reads_sizes or not all(call.tensors[index].is_cpu for index in self._branch_inputs)

    @functools.cached_property
    def _copied_inner(self) -> dict[int, tuple[int, ...]]:
        """Those that are not the very tensors from which the program computes the later outputs."""
        is_plain = not (
            self.placed.recomputes or self._is_checked or self._builder.backend.generate is not generate
        )
        outputs: Any = self.graph.outputs
        return {
            index: later
            for index, later in self.graph.inner.items()
            if not (is_plain and is_whole(self.placed.layouts[outputs[index].name]))
        }

    @functools.cached_property
    def _reads_sizes(self) -> bool:
        return any(op.gives_size for op in self.graph.ops)

    @functools.cached_property
    def _branch_inputs(self) -> list[int]:
        return [
            index for index, value in enumerate(self.graph.inputs) if value.name in self.graph.branched_on
        ]

    @functools.cached_property
    def transparent(self) -> Variant:
        """The same, with all of its work going through torch's dispatcher."""
        backend = self._builder.backend.transparent()
        if backend == self._builder.backend:
            return self
        return Variant(self.placed, self._world, dataclasses.replace(self._builder, backend=backend))

    def _program_for(self, layouts: Layouts | None) -> Program:
        if layouts not in self._programs:
            wanted = self.output_layouts if layouts is None else layouts
            self._programs[layouts] = self._builder.build_whole(self.placed, wanted)
        return self._programs[layouts]

    def _after_run(self, program: Program | Step) -> None:
        """Kernels are checked in a program's first run."""
        if self._is_checked and id(program) not in self._have_run:
            self._have_run.add(id(program))
            self._builder.checks.agree(self._world)

    @contextlib.contextmanager
    def _drawing(self, sizes: Mapping[int, int]) -> Iterator[Mapping[int, int]]:
        """Random numbers follow rank 0's generator. Gives the sizes, with dropout's seed if it needs one."""
        if not self._builder.seeds:
            if self._has_draws:
                self._world.align_random_state()
            yield sizes
            return
        seed = 0
        if self._has_dropout:
            with restoring(torch.device("cpu")):  # other operators draw first, as on one device
                seed = self._world.numbers(_draw_seed())[0][0]
        with drawing_as_first_rank(self._world) if self._has_draws else contextlib.nullcontext():
            yield {**sizes, SEED.number: seed}
        if self._has_dropout:
            _draw_seed()

    @contextlib.contextmanager
    def _in_modes(self, call: Arguments) -> Iterator[None]:
        """Shards cost nothing in here, autocast's casts are in the graph, and inference keeps no books."""
        plain, device_type = contextlib.nullcontext(), self._builder.device.type
        with (
            torch_compat.without_subclass_overrides(),
            torch.autocast(device_type, enabled=False) if call.autocast else plain,
            plain if self.graph.train else torch.no_grad(),
            plain if self.graph.train else torch_compat.without_view_tracking(),
        ):
            yield

    @contextlib.contextmanager
    def _running(self, call: Arguments) -> Iterator[list[torch.Tensor]]:
        device = self._builder.device
        with self._in_modes(call):
            to_device = self._builder.backend.transfers.to_device
            inputs = [each if each.device == device else to_device(each, device) for each in call.tensors]
            for index in self._written:
                inputs[index] = inputs[index].contiguous()
            yield inputs
            for index in self._written:
                if inputs[index] is not call.tensors[index]:
                    call.tensors[index].copy_(inputs[index])

    def _find_state_layouts(self, call: Arguments, outputs: Any) -> dict[int, Layouts]:
        known = dict(
            zip(map(id, [*call.tensors, *outputs]), [*call.layouts, *self.output_layouts], strict=False)
        )
        found = {}
        for index in call.holders:
            flat = Flattener()
            flat.describe(call.objects[index])
            layouts = (known[id(tensor)] for tensor in flat.leaves)
            found[index] = tuple(layout if layout and splits(layout) else None for layout in layouts)
        return found


def _draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))
