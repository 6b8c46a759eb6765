"""Compiled code turns absent gradients into zeros, which would update weights and start collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def preserve_none_grads(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Calls `function`. If none of its results gets a gradient, none of `inputs` does."""
    is_reached = [True]

    def note(gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        is_reached[0] = any(each is not None for each in gradients)
        return gradients

    def withhold(gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return gradients if is_reached[0] else [None] * len(gradients)

    return _through(note, function(*_through(withhold, inputs)))


def _through(on_backward: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    grad_inputs = [each for each in tensors if each.requires_grad]
    passed = iter(_Gate.apply(on_backward, *grad_inputs) if grad_inputs else ())  # type: ignore[no-untyped-call]
    return [next(passed) if each.requires_grad else each for each in tensors]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, on_backward: Any, *tensors: Tensor) -> Any:
        context.on_backward = on_backward
        context.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        return None, *context.on_backward(gradients)
