"""Losses."""

from collections.abc import Callable
from dataclasses import replace

from meshwright.sharding.op import Op
from meshwright.sharding.rule import Rule, from_equation
from meshwright.sharding.rules.elementwise import elementwise
from meshwright.sharding.rules.registry import rule
from meshwright.sharding.sizes import Size

CLASS_LOSSES = ("cross_entropy_loss", "nll_loss_nd")
ELEMENTWISE_LOSSES = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)


@rule(" ".join(ELEMENTWISE_LOSSES))
def elementwise_loss(op: Op) -> Rule:
    return elementwise(op) if op.get("reduction") == 0 else Rule(op)


@rule(" ".join(CLASS_LOSSES))
def class_loss(op: Op) -> Rule:
    """Capture spells a mean or a sum as the loss of each row, followed by a sum."""
    scores, target = op.inputs[:2]
    if op.get("reduction") != 0 or op.get("weight") or not scores.ndim == target.ndim + 1 >= 2:
        return Rule(op)
    if scores.ndim > 2 or op.get("label_smoothing") or op.kind != "aten.cross_entropy_loss":
        return from_equation(op, "n _ ..., n ... -> n ...")
    found = from_equation(
        op, "n v, n -> n", summed="v", contiguous_sum=True, multiply_adds=0, localize=_own_classes
    )
    return replace(found, sums_itself=True)


def _own_classes(local: Op, whole: Op, offset: Callable[[int, int], Size]) -> Op:
    logits, target = local.inputs
    args = {"logits": logits, "target": target, "start": offset(0, 1), "classes": whole.inputs[0].shape[1]}
    return local.replace(
        target="local.cross_entropy", args=args | {"ignored": local.get("ignore_index", -100)}
    )
