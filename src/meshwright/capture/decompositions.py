"""Operators that hide a sum over the batch, spelled out so that the batch can be split."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.patching import replaced
from meshwright.sharding.op import operator_name, overload_name
from meshwright.sharding.rules.losses import CLASS_LOSSES, ELEMENTWISE_LOSSES

_NONE, _MEAN = 0, 1


def with_plain_sums(operator: Any, named: dict[str, Any], spreads_batch: bool) -> Callable[[], Any] | None:
    """What computes the same as this call, if it is one of those."""
    if operator.namespace != "aten" or overload_name(operator) != "default":
        return None
    if operator_name(operator) == "batch_norm" and named["training"] and spreads_batch:
        return functools.partial(_batch_norm, **named)
    if operator_name(operator) == "broadcast_tensors":  # the losses call it first
        shape = torch.broadcast_shapes(*(each.shape for each in named["tensors"]))
        return lambda: [each.expand(shape) for each in named["tensors"]]
    if named.get("reduction") == _NONE:
        return None
    has_classes = operator_name(operator) in CLASS_LOSSES and not named["target"].is_floating_point()
    if operator_name(operator) in ELEMENTWISE_LOSSES or (has_classes and named.get("weight") is None):
        return functools.partial(_loss, operator, named, has_classes)
    return None


@contextlib.contextmanager
def cumulative_averages(module: torch.nn.Module, note: Callable[[], None]) -> Iterator[None]:
    """With `momentum=None`, batch norm reads its count into Python, where a graph would freeze it."""

    def forward(norm: Any, input: Any) -> Any:
        torch_compat.check_batch_norm_input(norm, input)
        note()
        momentum = 1 / norm.num_batches_tracked.add_(1).to(norm.running_mean.dtype)
        return _batch_norm(
            input, norm.weight, norm.bias, norm.running_mean, norm.running_var, momentum, norm.eps
        )

    norms = [
        each
        for each in module.modules()
        if getattr(inspect.unwrap(each.forward), "__func__", None) is torch_compat.BATCH_NORM_FORWARD
        and (each.training and each.track_running_stats and each.momentum is None)
    ]
    with contextlib.ExitStack() as stack:
        for norm in norms:
            stack.enter_context(replaced(norm, "forward", functools.partial(forward, norm)))
        yield


def _loss(operator: Any, named: dict[str, Any], has_classes: bool) -> Any:
    """A mean then counts the valid targets of all ranks and micro-batches."""
    terms = operator(**named | {"reduction": _NONE})
    wide = terms.to(torch.promote_types(terms.dtype, torch.float32))
    if named.get("reduction", _MEAN) != _MEAN:
        return wide.sum().to(terms.dtype)
    if has_classes:
        return (wide.sum() / (named["target"] != named.get("ignore_index", -100)).sum()).to(terms.dtype)
    return wide.mean().to(terms.dtype)


def _batch_norm(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    momentum: Any,
    eps: float,
    **_: Any,
) -> Any:
    dims, channels = [0, *range(2, input.ndim)], (1, -1, *[1] * (input.ndim - 2))
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    variance = (centred * centred).mean(dims, keepdim=True)
    scale = (variance + eps).rsqrt()
    result = centred * (scale if weight is None else scale * weight.reshape(channels))
    count = math.prod(input.shape[dim] for dim in dims)
    for running, observed, factor in ((running_mean, mean, 1), (running_var, variance, count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + observed.detach().reshape(-1) * factor * momentum)
    return (result if bias is None else result + bias.reshape(channels)).to(input.dtype)
