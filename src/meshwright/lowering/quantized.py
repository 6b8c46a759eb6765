"""Gives the products and lookups of a rank's graph their quantized weights as those are stored.

The plan knows only dense operators, and so may cut a weight anywhere. Any other use gets the dense values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from meshwright.lowering.codegen import register_intrinsic
from meshwright.lowering.rank_graph import RankGraph
from meshwright.quantization import products
from meshwright.quantization.weight import QuantizedWeight
from meshwright.sharding.op import Constant, Op, Value, from_name
from meshwright.sharding.rules.matmul import is_grouped_matmul

LINEAR = register_intrinsic("quantized_linear", products.linear)
LOOKUP = register_intrinsic("quantized_lookup", products.lookup)
GROUPED = register_intrinsic("quantized_grouped", products.grouped)
_DEQUANTIZE = register_intrinsic("dequantize", lambda weight: weight.to_dense())
_VIEW = register_intrinsic("quantized_view", QuantizedWeight)
_TAKE_SHARDS = ("local.open_queues", "local.prefetched")
"""They dequantize a shard when its gather starts."""


def with_quantized_weights(graph: RankGraph, weights: Mapping[str, torch.Tensor]) -> RankGraph:
    quantized = {name: each for name, each in weights.items() if isinstance(each, QuantizedWeight)}
    return _rewritten(graph, quantized) if quantized else graph


def _rewritten(graph: RankGraph, quantized: dict[str, QuantizedWeight]) -> RankGraph:
    """`quantized` gains the views of weights."""
    ops: list[Op] = []

    def dequantized(value: Value, beside: Op) -> Value:
        if value.name not in quantized:
            return value
        dense = Value(f"{value.name}:dense{len(ops)}", value.shape, value.dtype)
        ops.append(Op(_DEQUANTIZE, {"weight": value}, (dense,), beside.module, beside.line))
        return dense

    for op in graph.ops:
        if isinstance(body := op.get("body"), RankGraph):
            ops.append(op.replace(args={**op.args, "body": _rewritten(body, quantized)}))
        elif op.target in _TAKE_SHARDS or op.writes or not any(v.name in quantized for v in op.inputs):
            ops.append(op)
        elif (view := _view(op, quantized.get(op.inputs[0].name))) is not None:
            quantized[op.results[0].name] = view
            dtype, is_transposed = Constant(op.results[0].dtype), view.is_transposed
            args: Any = {
                "packed": view.packed,
                "ndim": view.ndim,
                "dtype": dtype,
                "transposed": is_transposed,
            }
            ops.append(op.replace(target=_VIEW, args=args, annotation=None))
        else:
            op = _product(op, lambda value: quantized.get(value.name)) or op
            ops.append(op.map_inputs(lambda value, op=op: dequantized(value, op)))  # type: ignore[misc]
    used = {value for op in ops for value in op.inputs} | set(graph.outputs)
    ops = [op for op in ops if op.target != _VIEW or op.results[0] in used]
    return RankGraph(graph.inputs, ops, graph.outputs)


def _view(op: Op, weight: QuantizedWeight | None) -> QuantizedWeight | None:
    if weight is None or len(op.results) != 1:
        return None
    result, usual = op.results[0], tuple(range(weight.ndim))
    if op.kind == "aten.permute" and op.get("dims") == (*usual[:-2], usual[-1], usual[-2]):
        return weight.like(transposes=True)
    keeps_values = op.annotation or op.kind in ("aten.detach", "aten.reshape", "aten.contiguous", "aten.to")
    is_same = keeps_values and result.shape == weight.shape and "float" in result.dtype
    return weight.like(from_name(result.dtype)) if is_same else None


def _product(op: Op, find: Callable[[Value], QuantizedWeight | None]) -> Op | None:
    """A matrix has to lie the way in which it was quantized."""
    inputs, args = op.inputs, dict[str, Any]()
    if op.kind in ("aten.embedding", "local.lookup"):
        table, ids = inputs
        if (weight := find(table)) is None or weight.ndim != 2 or weight.is_transposed:
            return None
        args = {"ids": ids, "weight": weight.packed, "dtype": Constant(table.dtype)}
        return op.replace(
            target=LOOKUP, args=args | {"start": op.get("start", 0), "rows": op.get("rows", table.shape[0])}
        )
    if is_grouped_matmul(op):
        if (weight := find(inputs[1])) is None or not weight.is_transposed or op.get("out_dtype"):
            return None
        args = {"x": inputs[0], "weight": weight.packed, "ends": inputs[2]}
        return op.replace(target=GROUPED, args=args)
    if op.target == "aten.addmm.default" and op.get("alpha", 1) == op.get("beta", 1) == 1:
        bias, x, matrix = map(op.get, ("self", "mat1", "mat2"))
    elif op.target in ("aten.linear.default", "aten.mm.default", "aten.matmul.default"):
        x, matrix, bias = (*inputs, None)[:3]
    else:
        return None
    if (
        (weight := find(matrix)) is None
        or weight.ndim != 2
        or weight.is_transposed == (op.kind == "aten.linear")
    ):
        return None
    if bias is not None and bias.shape != (weight.packed.rows,):
        return None
    args = {"x": x, "weight": weight.packed, "bias": bias}
    return op.replace(target=LINEAR, args=args)
