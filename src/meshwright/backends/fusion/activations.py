"""Finds gated activations, and GELUs that a model spells out."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from meshwright.backends.fusion.chains import FLOATS, Chains
from meshwright.backends.kernel_checks import Kernel
from meshwright.sharding.op import Value, from_name

_CUBIC = ("add.Tensor", "^x", ("mul.Tensor", ("pow.Tensor_Scalar", "^x", 3), 0.044715))
_TANH = ("tanh.default", ("mul.Tensor", _CUBIC, math.sqrt(2 / math.pi)))
_GELU = ("mul.Tensor", ("mul.Tensor", "^x", 0.5), ("add.Tensor", _TANH, 1))


@dataclass(frozen=True)
class Gate:
    """Its kernel takes `gate, up, activation`, and gives `activation(gate) * up`."""

    gate: Value
    up: Value
    activation: str
    """`silu`, `gelu` or `gelu_tanh`."""


def fuse_gates(chains: Chains, kernel_for: Callable[[Gate], Kernel | None]) -> None:
    for op in chains.of_kind("aten.silu", "aten.gelu"):
        (gate,), (activated,) = op.inputs, op.results
        product = chains.only_user(activated)
        if not (product and product.target == "aten.mul.Tensor" and gate.ndim and gate.dtype in FLOATS):
            continue
        others = [each for each in product.inputs if each != activated]
        if len(others) == 1 and (others[0].shape, others[0].dtype) == (gate.shape, gate.dtype):
            activation = op.kind.removeprefix("aten.") + "_tanh" * (op.get("approximate") == "tanh")
            found = Gate(gate, others[0], activation)
            chains.fuse(kernel_for(found), [op, product], product.results, (gate, found.up, activation))


def fuse_gelus(chains: Chains) -> None:
    """torch has an operator for these on every device. It rounds once, where the chain rounds eight times."""
    for op in chains.of_kind("aten.mul"):
        found = next(chains.matches(op.results[0], _GELU), None)
        if found and op.results[0].dtype in FLOATS:
            result, cast = chains.after_cast(op.results[0])
            chains.fuse(_TANH_GELU, found[1] + cast, [result], (found[0]["x"], from_name(result.dtype)))


def _tanh_gelu(x: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    return [F.gelu(x.to(torch.promote_types(x.dtype, dtype)), approximate="tanh").to(dtype)]


_TANH_GELU = Kernel("GELU", _tanh_gelu)
