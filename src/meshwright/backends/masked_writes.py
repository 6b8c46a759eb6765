"""`x[mask] = number` without a wait: with the number on the device, torch would read the mask."""

from __future__ import annotations

from meshwright.backends.base import Pass
from meshwright.backends.rewriting import each_replaced
from meshwright.sharding.op import Items, Op, Value


def _as_where(op: Op) -> list[Op]:
    if (
        op.target != "aten.index_put.default"
        or op.get("accumulate")
        or op.has_side_effects
        or len(op.inputs) != 3
    ):
        return [op]
    (target, mask, number), result = op.inputs, op.results[0]
    is_mask = mask.dtype == "bool" and op.get("indices") == (mask,)
    if not is_mask or number.ndim or number.dtype != target.dtype:
        return [op]
    shape = (*mask.shape, *[1] * (target.ndim - mask.ndim))
    spread = Value(f"{result.name}:mask", shape, "bool")
    return [
        op.replace(
            target="aten.reshape.default", args={"self": mask, "shape": Items(shape)}, outputs=(spread,)
        ),
        op.replace(target="aten.where.self", args={"condition": spread, "self": number, "other": target}),
    ]


MASKED_WRITES = Pass(lambda graph, _: each_replaced(graph, _as_where))
