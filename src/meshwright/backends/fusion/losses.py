"""Finds the cross entropy of rows of logits, with the upcast before it."""

from __future__ import annotations

from meshwright.backends.fusion.chains import Chains, cast_source
from meshwright.backends.kernel_checks import Kernel
from meshwright.sharding.op import Op, Value

NONE, MEAN, SUM = range(3)
"""torch's numbers for the reductions."""


def fuse_cross_entropies(chains: Chains, kernel: Kernel) -> None:
    """`kernel` takes `logits, target, ignored, reduction`, and gives a loss in float32."""
    for op in chains.of_kind("aten.cross_entropy_loss"):
        logits, target = op.inputs[:2]
        is_plain = len(op.inputs) == 2 and not op.get("label_smoothing")
        if not (is_plain and (logits.ndim, logits.dtype, target.dtype) == (2, "float32", "int64")):
            continue
        before, cast = _cast_last(chains, logits)
        logits = cast[0].inputs[0] if cast else logits
        if isinstance(logits.shape[1], int):
            arguments = (logits, target, op.get("ignore_index", -100), op.get("reduction", MEAN))
            fused = chains.context.checks.delegate(kernel, [*cast, op], op.results, arguments)
            chains.substitute(op, [*before, fused])


def _cast_last(chains: Chains, logits: Value) -> tuple[list[Op], list[Op]]:
    """The reshape and the upcast that make `logits`, in this order."""
    reshape = chains.maker(logits)
    if not (reshape and reshape.kind == "aten.reshape"):
        return [], chains.before_upcast(logits)[1]
    cast = chains.maker(reshape.inputs[0])
    source = cast_source(cast)
    if not (cast and source):
        return [], []
    narrow = Value(f"{logits.name}:narrow", logits.shape, source.dtype)
    before = reshape.with_inputs([source]).replace(outputs=(narrow,))
    return [before], [cast.with_inputs([narrow]).replace(outputs=(logits,))]
