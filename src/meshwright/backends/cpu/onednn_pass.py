"""Sends the matrix products whose weight has a fixed shape to `onednn_linear.linear`."""

from __future__ import annotations

from meshwright.backends.cpu.onednn_linear import NARROWEST, linear
from meshwright.lowering.codegen import register_intrinsic
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op

_LINEAR = register_intrinsic("linear", linear)
_ARGUMENTS = {
    "aten.linear.default": ("input", "weight", "bias"),
    "aten.addmm.default": ("mat1", "mat2", "self"),
    "aten.mm.default": ("self", "mat2"),
    "aten.matmul.default": ("self", "other"),
}
"""The names of the rows, the matrix and the bias."""


def with_onednn(graph: RankGraph) -> RankGraph:
    return RankGraph(graph.inputs, [_redirected(op) for op in graph.ops], graph.outputs)


def _redirected(op: Op) -> Op:
    if isinstance(body := op.get("body"), RankGraph):
        return op.replace(args={**op.args, "body": with_onednn(body)})
    names = _ARGUMENTS.get(op.target)
    if not names or op.annotation or not set(op.args) <= set(names):
        return op
    x, matrix = op.get(names[0]), op.get(names[1])
    is_wide = matrix.ndim == 2 and all(isinstance(size, int) and size >= NARROWEST for size in matrix.shape)
    if not is_wide or matrix.dtype != "float32":
        return op
    bias = op.get(names[2]) if names[2:] else None
    args = {"x": x, "weight": matrix, "bias": bias, "transposed": op.kind != "aten.linear"}
    return op.replace(target=_LINEAR, args=args)
