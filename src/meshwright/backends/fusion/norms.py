"""Finds norms over the last dim, with the residual add before them and the weight and casts after them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from meshwright.backends.fusion.chains import FLOATS, Chains
from meshwright.backends.kernel_checks import Kernel
from meshwright.sharding.op import Items, Op, Value, from_name

_MEAN_SQUARES = [
    ("add.Tensor", ("mean.dim", square, "dims", True), "eps")
    for square in (("pow.Tensor_Scalar", "^x", 2), ("mul.Tensor", "^x", "^x"), ("square.default", "^x"))
]
_RMS_NORMS = [
    pattern
    for each in _MEAN_SQUARES
    for pattern in (
        ("mul.Tensor", "^x", ("rsqrt.default", each)),
        ("mul.Tensor", "^x", ("pow.Tensor_Scalar", each, -0.5)),
        ("div.Tensor", "^x", ("sqrt.default", each)),
    )
]


@dataclass(frozen=True)
class NormForm:
    """The statistics are in float32. The dtypes say where the plain operators round after that."""

    eps: float
    centers: bool = False
    """It subtracts the mean, as a layer norm does."""
    offset: float = 0.0
    """Added to the weight."""
    normed: torch.dtype = torch.float32
    scaled: torch.dtype = torch.float32
    result: torch.dtype = torch.float32


@dataclass(frozen=True)
class Norm:
    """Its kernel takes `x, residual, weight, bias, form`. It gives the norm, then any `x + residual`."""

    x: Value
    form: NormForm
    residual: Value | None = None
    weight: Value | None = None
    bias: Value | None = None
    is_one_operator: bool = False
    """The model calls torch's own norm."""


def fuse_norms(chains: Chains, kernel_for: Callable[[Norm], Kernel | None]) -> None:
    def fuse(norm: Norm, ops: list[Op], *results: Value) -> bool:
        arguments = (norm.x, norm.residual, norm.weight, norm.bias, norm.form)
        return chains.fuse(kernel_for(norm), ops, results, arguments)

    for norm, ops, result in _norms(chains):
        if not all(each.dtype in FLOATS for op in ops for each in op.tensors):
            continue
        add = chains.maker(norm.x)
        if add and _is_residual_add(add):
            with_add = replace(norm, x=add.inputs[0], residual=add.inputs[1])
            if fuse(with_add, [add, *ops], result, norm.x):
                continue
        fuse(norm, ops, result)


def _is_residual_add(op: Op) -> bool:
    return (
        (op.target, len(op.args), len(op.inputs)) == ("aten.add.Tensor", 2, 2)
        and len({each.shape for each in op.tensors}) == 1
        and all(each.dtype in FLOATS for each in op.inputs)
    )


def _norms(chains: Chains) -> Iterator[tuple[Norm, list[Op], Value]]:
    for op in chains.of_kind("aten.mul", "aten.div", "aten.rms_norm", "aten.layer_norm"):
        result = op.results[0]
        if not (result.ndim and isinstance(result.shape[-1], int) and result.dtype in FLOATS):
            continue
        found = _torchs(op) if op.kind.endswith("norm") else _spelled_out(chains, result)
        if found:
            norm, ops, result = found
            result, cast = chains.after_cast(result)
            yield replace(norm, form=replace(norm.form, result=from_name(result.dtype))), ops + cast, result


def _torchs(op: Op) -> tuple[Norm, list[Op], Value] | None:
    centers, result = op.kind == "aten.layer_norm", op.results[0]
    eps = op.get("eps", 1e-5 if centers else None)  # what rms_norm takes by default depends on the device
    if eps is None or len(op.get("normalized_shape")) != 1:
        return None
    form = NormForm(eps, centers, scaled=from_name(result.dtype))
    return (
        Norm(op.inputs[0], form, None, op.get("weight"), op.get("bias"), is_one_operator=True),
        [op],
        result,
    )


def _spelled_out(chains: Chains, normed: Value) -> tuple[Norm, list[Op], Value] | None:
    for names, ops in (found for pattern in _RMS_NORMS for found in chains.matches(normed, pattern)):
        if (
            isinstance(names["eps"], float)
            and names["dims"] in (Items((-1,)), Items((normed.ndim - 1,)))
            and names["x"].shape == normed.shape
            and all(op.results[0].dtype == "float32" for op in ops)
        ):
            return _with_weight(chains, Norm(names["x"], NormForm(names["eps"])), ops, normed)
    return None


def _with_weight(chains: Chains, norm: Norm, ops: list[Op], normed: Value) -> tuple[Norm, list[Op], Value]:
    rounded, cast = chains.after_cast(normed)
    product = chains.only_user(rounded)
    others = [each for each in product.inputs if each != rounded] if product else []
    if not (product and product.target == "aten.mul.Tensor" and len(others) == 1):
        return norm, ops, normed
    (weight,), scaled, offset = others, product.results[0], 0.0
    if weight.shape != normed.shape[-1:] or scaled.dtype not in FLOATS:
        return norm, ops, normed
    shifted = next(chains.matches(weight, ("add.Tensor", "^weight", 1)), None)
    if shifted and weight.dtype == "float32":
        weight, before, offset = shifted[0]["weight"], shifted[1], 1.0
    else:
        weight, before = chains.before_upcast(weight)
    form = replace(norm.form, offset=offset, normed=from_name(rounded.dtype), scaled=from_name(scaled.dtype))
    return replace(norm, form=form, weight=weight), [*ops, *cast, *before, product], scaled
