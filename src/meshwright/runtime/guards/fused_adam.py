"""Has Adam and AdamW update a split model on CPUs with torch's fused kernel, unless the user has chosen.

By default torch makes seven passes over each weight there, and the kernel makes one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from meshwright.backends.tensor_types import PLAIN_TYPES
from meshwright.runtime.guards.weight_sync import is_kept_in_sync
from meshwright.weights.shard import shard_in


def groups_to_fuse(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The answer is the same on every rank, so that copies of a weight round alike."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or torch.compiler.is_compiling():
        return []
    return [
        group
        for group in optimizer.param_groups
        if (group["fused"], group["foreach"]) == (None, None)
        and not (group["differentiable"] or group["capturable"])
        and not any(isinstance(each, Tensor) for each in (group["lr"], *group["betas"]))
        and len(set(group["params"])) == len(group["params"])  # the loop gives a repeated one two steps
        and any(shard_in(each) or is_kept_in_sync(each) for each in group["params"])
    ]


@contextlib.contextmanager
def fused(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Iterator[None]:
    """For the time of one step, with the shards unmarked. The optimizer's settings are then as before."""
    stepped = []
    with contextlib.ExitStack() as stack:
        for group in groups:
            weights = [each for each in group["params"] if each.grad is not None]
            if all(_suits(each, optimizer.state.get(each, {})) for each in weights):
                for each in weights:
                    stack.callback(setattr, each, "grad", each.grad)
                    _lay_out_alike(each, optimizer.state.get(each, {}))
                stepped += weights
                group["fused"] = True
                stack.callback(group.update, fused=None)
        # The kernel does not tell autograd, which would then use the new weights for an old graph.
        stack.callback(torch.autograd.graph.increment_version, stepped)
        yield


def _moments(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: each for name, each in state.items() if "exp_avg" in name}


def _suits(weight: Any, state: dict[str, Any]) -> bool:
    form = (weight.dtype, weight.shape, torch.strided)
    return (
        weight.is_floating_point()
        and all(
            type(each) in PLAIN_TYPES and each.is_cpu and (each.dtype, each.shape, each.layout) == form
            for each in (weight, weight.grad, *_moments(state).values())
        )
        and (weight.is_contiguous() or torch.empty_like(weight, device="meta").stride() == weight.stride())
    )


def _lay_out_alike(weight: Any, state: dict[str, Any]) -> None:
    """The kernel pairs elements by their places in memory, and checks nothing."""

    def alike(tensor: Tensor) -> Tensor:
        return (
            tensor if tensor.stride() == weight.stride() else torch.empty_like(weight).copy_(tensor.detach())
        )

    weight.grad = alike(weight.grad)
    state.update({name: alike(each) for name, each in _moments(state).items()})
