"""One training step: the forward and the backward pass, whole or in micro-batches."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.trace import loss_in
from meshwright.errors import ShardingError
from meshwright.lowering.codegen import Program
from meshwright.planning.microbatches import divide, one_at_a_time
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.planning.stages import pipeline_axis, refuse_batch_norm
from meshwright.runtime.dispatch import Dispatcher
from meshwright.runtime.guards.optimizers import end_failed_steps
from meshwright.runtime.module import engine_of
from meshwright.runtime.program_builder import ProgramBuilder
from meshwright.runtime.variant import Step
from meshwright.runtime.variant_cache import RunsAsWritten
from meshwright.sharding.op import Value
from meshwright.training.pipeline import Pipeline


def forward_backward(model: Any, /, *args: Any, loss_scale: float = 1.0, **kwargs: Any) -> torch.Tensor:
    """One step's forward and backward pass, under any plan. Returns the loss, unscaled, on every rank.

    The loss is the model's output, or its `.loss`. The gradients of `loss * loss_scale` are added to the
    parameters'. No other output is gathered.
    """
    engine = engine_of(model)
    if not engine.trains:
        raise ShardingError("This model was split for inference. Split it with train=True.")
    if not torch.is_grad_enabled():
        raise ShardingError("forward_backward was called under no_grad. To evaluate, call the model itself.")
    with engine.world.lock:
        end_failed_steps()
        if any(torch_compat.hooks_of(model)) or any(torch_compat.global_hooks()):  # they need the whole call
            return _backward(model(*args, **kwargs), loss_scale)
        dispatcher: Dispatcher = model._meshwright_dispatcher
        given, local = model._for_a_step((args, kwargs)), dispatcher.local_calls
        batch = local and local.batch_of(given)
        with contextlib.suppress(RunsAsWritten):
            if local and batch:
                call, variant, sizes = local.joined(batch)
            else:
                variant, sizes = engine.variant_for(call := engine.arguments(*given))
            loss = variant.step(call, sizes, float(loss_scale), _build_step)
            engine.finish_check()
            return loss
        execution = engine.searched.execution
        if execution.pipeline_axis is not None or (execution.microbatches or 1) > 1:
            warnings.warn(one_at_a_time("the model runs in pieces"), stacklevel=1)
        return _backward(
            dispatcher.run_as_written(local.unpadded(batch) if local and batch else given), loss_scale
        )


class _WholeBatchStep:
    def __init__(self, program: Program) -> None:
        self._program, self.source = program, program.source

    def run(self, inputs: list[torch.Tensor], sizes: Mapping[int, int], loss_scale: float) -> torch.Tensor:
        loss: torch.Tensor = self._program.run(inputs, sizes)[0]
        with torch_compat.with_torch_function():  # for the user's hooks
            loss.backward(torch.full_like(loss, loss_scale))
        return loss


def _build_step(placed: PlacedGraph, builder: ProgramBuilder) -> Step:
    graph = placed.graph
    loss = None if graph.loss is None else graph.outputs[graph.loss]
    if not isinstance(loss, Value) or any(size != 1 for size in loss.shape):
        raise _without_loss()
    if loss.name not in graph.needs_gradient:
        raise ShardingError("The loss depends on no parameter that needs a gradient. Unfreeze some.")
    if pipeline_axis(placed) is not None:
        refuse_batch_norm(graph)
    placed = placed.only_loss()
    division = divide(placed, builder.mesh)
    if division and division.obstacle:
        warnings.warn(one_at_a_time(division.obstacle), stacklevel=1)
    if division and division.body:
        return Pipeline(placed, division, builder)
    return _WholeBatchStep(builder.build_whole(placed))


def _without_loss() -> ShardingError:
    return ShardingError(
        "forward_backward needs the model to return its loss: one number, alone, in a tuple or as `.loss`. "
        "Pass the labels, or wrap the model in a module that computes the loss."
    )


def _backward(result: Any, loss_scale: float) -> torch.Tensor:
    loss = loss_in(result)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise _without_loss()
    (loss * loss_scale).backward()
    return loss.detach()
