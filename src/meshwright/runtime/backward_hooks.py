"""What has to happen when a backward pass comes to the outputs of a call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.pytree import Flattener
from meshwright.runtime.engine import Engine

_SAMPLED_ELEMENTS = 1024


def watch_backward(engine: Engine, result: Any, compares: bool) -> None:
    """It has collectives, which no other thread's may come between. And they are right only if all ranks
    pass the same gradients back, so with `compares` samples of those are kept for the next `sync_call`."""
    if not (engine.ran_as_written or (engine.latest and engine.latest.graph.train)):
        return
    world, to_host, flat = engine.world, engine.backend.transfers.to_host, Flattener()
    flat.describe(result)
    call = f"the backward pass of call {world.synced_calls} of {engine.title}"

    def sync_call() -> None:
        if world.lock.is_shared_somewhere:
            world.sync_call(call)

    def arrive(index: int, gradients: Sequence[torch.Tensor | None]) -> None:
        world.lock.take_for_backward(sync_call)
        if compares and (gradient := gradients[index]) is not None and gradient.numel():
            # An expanded gradient, as that of a sum, must not be copied whole.
            steps = torch.arange(
                0, gradient.numel(), gradient.numel() // _SAMPLED_ELEMENTS | 1, device=gradient.device
            )
            sample = gradient.detach().to_dense().take(steps)
            world.samples.append(to_host((sample.abs() if sample.is_complex() else sample).float()))

    with torch_compat.without_subclass_overrides():
        for output in flat.leaves:
            if output.grad_fn:
                output.grad_fn.register_prehook(functools.partial(arrive, output.output_nr))
