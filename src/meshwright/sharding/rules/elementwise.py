"""Operators that treat each element on its own, with broadcasting."""

from typing import Any

import torch

from meshwright.sharding.op import Op, resolve
from meshwright.sharding.rule import Rule, labelled, trailing
from meshwright.sharding.rules.registry import rule


def is_tagged_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in resolve(op.target).tags


# These lack torch's `pointwise` tag, mostly because they are composites.
@rule(
    "to.dtype to.device to.dtype_layout _to_copy where.ScalarSelf where.ScalarOther where.Scalar masked_fill "
    "gelu silu mish relu6 elu celu selu leaky_relu hardtanh hardswish hardsigmoid log_sigmoid softplus "
    "special_expit special_erf rsub floor_divide multiply divide true_divide subtract negative absolute "
    "clip square __and__ __or__ __xor__ isfinite isclose zeros_like ones_like full_like fill copy polar "
    "real imag resolve_conj resolve_neg dropout alpha_dropout zero __iand__ __ior__ __ixor__"
)
def elementwise(op: Op, **facts: Any) -> Rule:
    return labelled(op, [trailing(value.ndim) for value in op.tensors], **facts)


@rule("add.Tensor sub.Tensor")
def add(op: Op) -> Rule:
    same_dtype = len({value.dtype for value in op.tensors}) == 1
    return elementwise(op, additive=len(op.inputs) == 2 and same_dtype)


@rule("clone contiguous neg detach")
def copy(op: Op) -> Rule:
    return elementwise(op, additive=True)


@rule("mul.Tensor mul.Scalar")
def multiply(op: Op) -> Rule:
    # Only a finite constant may scale a partial sum: infinity times one rank's zero would be NaN.
    other = op.get("other")
    finite = isinstance(other, int | float) and abs(other) < float("inf")
    return elementwise(op, additive=finite and op.inputs[0].dtype == op.results[0].dtype)
