"""How close is close enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from meshwright.capture.graph import Graph
from meshwright.capture.model_copy import copy_sharing
from meshwright.errors import MeshwrightError

_TOLERANCES = {"bfloat16": 1e-1, "float16": 2e-2, "float32": 1e-3, "complex64": 1e-3}
_NUDGES = 4
"""After a single one, a small output often rounds as it did before."""


def tolerance(graph: Graph) -> float:
    """Sums in another order round differently, by as much as the narrowest float in the graph allows."""
    dtypes = {value.dtype for op in graph.ops for value in op.results}
    return max(_TOLERANCES.get(dtype, 1e-9) for dtype in dtypes | {"float64"})


def relative_error(actual: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if bool(same.all()):
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    # Each element counts against its own size plus a typical one, which a mask's huge numbers must not set.
    magnitudes = expected.abs().double().nan_to_num(0, 0)
    ordinary = magnitudes[magnitudes > 0]
    typical = (
        min(ordinary.max(), 16 * ordinary.kthvalue(len(ordinary) // 8 + 1).values) if len(ordinary) else 0
    )
    errors = (actual - expected).abs().double().masked_fill(same, 0).nan_to_num(math.inf)
    return float((errors / (magnitudes + max(float(typical), floor, 1e-30))).max())


def rounding_floors(
    run: Callable[[torch.nn.Module, Any], list[torch.Tensor]],
    module: torch.nn.Module,
    make_call: Callable[[], Any],
    outputs: Sequence[torch.Tensor],
    limit: float,
) -> list[float]:
    """For each output that is zero but for rounding, a size against which its errors count as small.

    Such an output changes by as much as its own size when weights and inputs change in their last bits.
    """
    random, changes = torch.Generator().manual_seed(0), [0.0] * len(outputs)
    for _ in range(_NUDGES):
        nudged, call = copy_sharing(module, ()), make_call()
        for tensor in (*nudged.parameters(), *call[2]):
            if tensor.is_floating_point():
                steps = torch.randint(-2, 3, tensor.shape, generator=random).to(tensor.dtype)
                tensor.data.mul_(1 + steps * torch.finfo(tensor.dtype).eps)
        for index, (again, output) in enumerate(zip(run(nudged, call), outputs, strict=False)):
            if output.is_floating_point() and output.numel() and again.shape == output.shape:
                changes[index] = max(changes[index], float((again - output).abs().nan_to_num(0).max()))
    return [
        16 * change / limit if change and 4 * change > float(output.abs().max()) else 0.0
        for change, output in zip(changes, outputs, strict=True)
    ]


def backward(outputs: Sequence[torch.Tensor], sources: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The sources' gradients for a fixed random weighting of the outputs."""
    wanted = {name: each for name, each in sources.items() if each.requires_grad}
    live = [(index, each) for index, each in enumerate(outputs) if each.requires_grad]
    if not wanted or not live:
        return {name: torch.zeros_like(each) for name, each in wanted.items()}
    weights = [
        torch.randn(each.shape, generator=torch.Generator().manual_seed(index)).to(each.dtype)
        for index, each in live
    ]
    try:
        found = torch.autograd.grad(
            [each for _, each in live], list(wanted.values()), weights, materialize_grads=True
        )
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        remedy = "To compare only the outputs, call requires_grad_(False) on the model."
        raise MeshwrightError(f"The model's backward pass failed: {reason} {remedy}") from error
    return {name: gradient.to_dense() for name, gradient in zip(wanted, found, strict=True)}
