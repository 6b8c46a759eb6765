"""The operators that the interpreter can run, and the instructions of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from meshwright.backends.cpu.abi import DIMS, DTYPES
from meshwright.backends.cpu.assembler import Array, Assembler, Growth
from meshwright.sharding.op import Op, Value
from meshwright.sharding.sizes import Expr, Symbol

Record = Callable[[Assembler, Op], Array | Sequence[Array]]


@dataclass(frozen=True)
class Native:
    record: Record
    accepts: Callable[[Op], object]
    effect: Literal["moves", "exact", "rounds"]
    """It only moves elements; or it computes torch's very bits; or it rounds differently on the way."""
    large: tuple[str, ...]
    """The arguments that it reads in place, and that may so have any size."""


OPERATORS: dict[str, Native] = {}
PRODUCTS = {
    "aten.linear.default": ("input", "weight", "bias"),
    "aten.addmm.default": ("mat1", "mat2", "self"),
    "aten.mm.default": ("self", "mat2", ""),
    "aten.matmul.default": ("self", "other", ""),
}
"""The names of the rows, the matrix and the bias."""


def record(code: Assembler, op: Op) -> None:
    native = OPERATORS[op.target]
    arrays = native.record(code, op)
    for value, array in zip(op.outputs, [arrays] if isinstance(arrays, np.ndarray) else arrays, strict=False):
        if isinstance(value, Value):
            assert array.shape == code.shape(value), f"{op.target} gives {array.shape} for {value}"
            if value.dtype == "bfloat16" and native.effect != "moves":
                array = code.compute("round_to_bfloat16", array.shape, array)
            code.arrays[value.name] = array


def _native(
    targets: str, effect: Any, accepts: Callable[[Op], object] = bool, large: tuple[str, ...] = ()
) -> Callable[[Record], Record]:
    def register(function: Record) -> Record:
        for target in targets.split():
            name = target if target.startswith(("local.", "group.")) else f"aten.{target}"
            OPERATORS[name] = Native(function, accepts, effect, large)
        return function

    return register


def _map(code: Assembler, name: str, shape: Sequence[int], *args: Any) -> Array:
    return code.compute(name, shape, *(code.dense(arg, shape) for arg in args))


def _along(array: Array, dim: int, *bounds: int | None) -> Array:
    return array[(slice(None),) * (dim % array.ndim) + (slice(*bounds),)]


def _has_one_dtype(op: Op) -> bool:
    return len({value.dtype for value in op.tensors}) == 1


# Views and copies


@_native("reshape.default alias.default clone.default contiguous.default", "moves")
def _reshape(code: Assembler, op: Op) -> Array:
    return code.dense(op.inputs[0]).reshape(code.shape(op.results[0]))


@_native("permute.default", "moves")
def _permute(code: Assembler, op: Op) -> Array:
    return code.array(op.inputs[0]).transpose(op.get("dims"))


@_native("expand.default", "moves")
def _expand(code: Assembler, op: Op) -> Array:
    return np.broadcast_to(code.array(op.inputs[0]), code.shape(op.results[0]))


@_native("narrow.default", "moves")
def _narrow(code: Assembler, op: Op) -> Array:
    array, dim = code.array(op.inputs[0]), op.get("dim")
    start = code.number(op.get("start")) % array.shape[dim]
    return _along(array, dim, start, start + code.number(op.get("length")))


@_native("slice.Tensor", "moves")
def _slice(code: Assembler, op: Op) -> Array:
    bounds = (code.number(op.get(name)) for name in ("start", "end", "step"))
    return _along(code.array(op.inputs[0]), op.get("dim", 0), *bounds)


@_native("split_with_sizes.default", "moves")
def _split(code: Assembler, op: Op) -> list[Array]:
    ends = np.cumsum([code.number(size) for size in op.get("split_sizes")])
    return np.split(code.array(op.inputs[0]), ends[:-1], op.get("dim", 0))


def _joined(code: Assembler, shape: Sequence[int], parts: Sequence[Array], dim: int) -> Array:
    result, start = np.empty(shape, np.float32), 0
    for part in parts:
        code.emit("copy", _along(result, dim, start, start + part.shape[dim]), part)
        start += part.shape[dim]
    return result


@_native("cat.default", "moves")
def _cat(code: Assembler, op: Op) -> Array:
    return _joined(code, code.shape(op.results[0]), list(map(code.array, op.inputs)), op.get("dim", 0))


@_native("roll.default", "moves", lambda op: len(op.get("dims", ())) == 1 and op.inputs[0].ndim)
def _roll(code: Assembler, op: Op) -> Array:
    array, [dim], [shift] = code.array(op.inputs[0]), op.get("dims"), op.get("shifts")
    head, tail = np.split(array, [-code.number(shift) % array.shape[dim]], dim)
    return _joined(code, array.shape, [tail, head], dim)


@_native("local.nothing", "moves")
def _zeros(code: Assembler, op: Op) -> Array:
    return np.broadcast_to(code.array(0), code.shape(op.results[0]))


@_native("local.append", "moves", large=("old",))
def _append(code: Assembler, op: Op) -> list[Array]:
    new, (result,) = code.array(op.get("new")), op.results
    dim = op.get("dim") % new.ndim
    code.growths.append(Growth(result, op.get("old"), new.shape[dim], dim))
    code.emit("append", result, new, number=DIMS - new.ndim + dim)
    return []


# Element by element


@_native("to.dtype", "exact")
def _cast(code: Assembler, op: Op) -> Array:
    return code.dense(op.inputs[0])


def _is_plain_arithmetic(op: Op) -> bool:
    """torch has rules of its own for a bfloat16 result with a wider operand."""
    is_wide = op.results[0].dtype == "float32"
    numbers = int | float | Symbol | Expr
    return (
        list(op.args) == ["self", "other"]
        and isinstance(op.get("other"), Value | numbers)
        and (is_wide or (_has_one_dtype(op) and op.inputs[0].ndim > 0 and op.inputs[-1].ndim > 0))
    )


@_native("add.Tensor sub.Tensor mul.Tensor", "exact", _is_plain_arithmetic)
@_native("div.Tensor", "rounds", _is_plain_arithmetic)
def _arithmetic(code: Assembler, op: Op) -> Array:
    name, other = op.kind.removeprefix("aten."), op.get("other")
    if name in ("add", "sub") and op.results[0].dtype == "bfloat16" and not isinstance(other, Value):
        other = _map(code, "round_to_bfloat16", (), other)
    return _map(code, name, code.shape(op.results[0]), op.get("self"), other)


@_native("neg.default relu.default", "exact")
@_native("silu.default sigmoid.default tanh.default gelu.default", "rounds")
def _unary(code: Assembler, op: Op) -> Array:
    name = op.kind.removeprefix("aten.") + "_tanh" * (op.get("approximate") == "tanh")
    return _map(code, name, code.shape(op.results[0]), op.inputs[0])


@_native("pow.Tensor_Scalar", "rounds", lambda op: op.get("exponent") in (2, 3))
def _power(code: Assembler, op: Op) -> Array:
    base = result = code.dense(op.inputs[0])
    for _ in range(int(op.get("exponent")) - 1):
        result = _map(code, "mul", base.shape, result, base)
    return result


@_native("addcmul.default", "rounds", lambda op: op.get("value", 1) == 1 and _has_one_dtype(op))
def _addcmul(code: Assembler, op: Op) -> Array:
    shape = code.shape(op.results[0])
    return _map(code, "add", shape, op.inputs[0], _map(code, "mul", shape, *op.inputs[1:]))


# Rows


def _norms_rows(op: Op) -> bool:
    has_epsilon = isinstance(op.get("eps"), float) or (op.kind == "aten.layer_norm" and "eps" not in op.args)
    return has_epsilon and len(op.get("normalized_shape", (1,))) == 1


@_native("layer_norm.default rms_norm.default local.row_norm", "rounds", _norms_rows)
def _norm(code: Assembler, op: Op) -> Array:
    name, rows = "layer_norm" if op.kind == "aten.layer_norm" else "rms_norm", code.dense(op.inputs[0])
    result = code.compute(name, rows.shape, rows, number=op.get("eps", 1e-5))
    for step, argument in (("mul", "weight"), ("add", "bias")):
        if op.get(argument):
            result = _map(code, step, rows.shape, result, op.get(argument))
    return result


def _is_plain_product(op: Op) -> bool:
    matrix = op.get(PRODUCTS[op.target][1])
    is_fixed = all(isinstance(size, int) for size in matrix.shape)
    return matrix.ndim == 2 and is_fixed and op.get("alpha", 1) == op.get("beta", 1) == 1


@_native("linear.default", "rounds", _is_plain_product, ("weight",))
@_native("addmm.default mm.default", "rounds", _is_plain_product, ("mat2",))
@_native("matmul.default", "rounds", _is_plain_product, ("other",))
def _product(code: Assembler, op: Op) -> Array:
    rows, matrix, bias = map(op.get, PRODUCTS[op.target])
    shape, summed = code.shape(op.results[0]), DIMS - (1 if op.kind == "aten.linear" else 2)
    result = code.compute("product", shape, code.dense(rows), code.in_place(matrix), number=summed)
    return _map(code, "add", shape, result, bias) if bias else result


def _is_plain_attention(op: Op) -> bool:
    query, key, value = (op.get(name) for name in ("query", "key", "value"))
    return (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and all(isinstance(size, int) for each in (query, key, value) for size in each.shape[1::2])
        and query.shape[1] % key.shape[1] == query.shape[1] % value.shape[1] == 0
        and not (op.get("is_causal") or op.get("dropout_p"))
        and isinstance(op.get("scale", 1.0), int | float)
    )


@_native("scaled_dot_product_attention.default", "rounds", _is_plain_attention, ("key", "value", "attn_mask"))
def _attention(code: Assembler, op: Op) -> Array:
    query, *others = code.dense(op.get("query")), *map(code.in_place, op.inputs[1:])
    scale = op.get("scale", 1 / math.sqrt(query.shape[-1]))
    return code.compute("attention", code.shape(op.results[0]), query, *others, number=scale)


@_native("group.all_reduce", "exact")
def _all_reduce(code: Assembler, op: Op) -> Array:
    term, dtype, axis = code.dense(op.inputs[0]), DTYPES[op.inputs[0].dtype], op.get("axis")
    code.emit("all_reduce", None, term, number=dtype, axis=axis)
    return code.compute("add_slots", term.shape, number=dtype, axis=axis)
