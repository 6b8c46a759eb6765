"""The operators that the interpreter can run, and the instructions of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from meshwright.backends import paged_attention
from meshwright.backends.cpu.abi import DIMS, DTYPES
from meshwright.backends.cpu.arrays import Array
from meshwright.backends.cpu.assembler import Assembler, Fixed, Growth, Operand
from meshwright.backends.cpu.products import PRODUCTS, rows_for_library
from meshwright.backends.cpu.quantized import NativePacked
from meshwright.backends.fusion.torch_operators import ROTATE
from meshwright.lowering import quantized
from meshwright.lowering.codegen import register_intrinsic
from meshwright.sharding.op import Op, Value, from_name
from meshwright.sharding.sizes import Expr, Shape, Size, Symbol, apply

Record = Callable[[Assembler, Op], Operand | Sequence[Operand]]
NARROWED = register_intrinsic("narrowed", Tensor.to)
"""A cast to a narrower float that the interpreter may leave out."""


@dataclass(frozen=True)
class Native:
    record: Record
    accepts: Callable[[Op], object]
    effect: Literal["moves", "exact", "rounds"]
    """It only moves elements; or in float32 it computes torch's very bits; or it rounds differently."""
    indices: tuple[str, ...]
    """The arguments that may hold whole numbers or booleans."""


OPERATORS: dict[str, Native] = {}


def record(code: Assembler, op: Op) -> None:
    places = OPERATORS[op.target].record(code, op)
    for value, place in zip(op.outputs, [places] if isinstance(places, Operand) else places, strict=False):
        if isinstance(value, Value):
            code.places[value.name] = place


def _native(
    targets: str, effect: Any, accepts: Callable[[Op], object] = bool, indices: str = ""
) -> Callable[[Record], Record]:
    def register(function: Record) -> Record:
        for target in targets.split():
            name = target if target.startswith(("local.", "group.", "meshwright.")) else f"aten.{target}"
            OPERATORS[name] = Native(function, accepts, effect, tuple(indices.split()))
        return function

    return register


def _are_fixed(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


# Views and copies


@_native("reshape.default alias.default clone.default contiguous.default", "moves")
def _reshape(code: Assembler, op: Op) -> Array:
    return code.dense(op.inputs[0]).reshaped(op.results[0].shape)


@_native("permute.default", "moves")
def _permute(code: Assembler, op: Op) -> Array:
    return code.array(op.inputs[0]).permuted(op.get("dims"))


@_native("expand.default", "moves")
def _expand(code: Assembler, op: Op) -> Array:
    return code.array(op.inputs[0]).expanded(op.results[0].shape)


def _from_the_front(index: Size, size: Size) -> Size:
    if isinstance(index, int):
        return apply("max", 0, apply("add", size, index)) if index < 0 else index
    return apply("where", apply("lt", index, 0), apply("max", 0, apply("add", size, index)), index)


@_native("narrow.default slice.Tensor", "moves")
def _slice(code: Assembler, op: Op) -> Array:
    array, dim = code.array(op.inputs[0]), op.get("dim", 0)
    start = _from_the_front(op.get("start", 0), array.shape[dim])
    return array.narrowed(dim, start, op.results[0].shape[dim], op.get("step", 1))


def _parts(array: Array, dim: int, sizes: Sequence[Size]) -> list[Array]:
    return [array.narrowed(dim, apply("add", 0, *sizes[:at]), size) for at, size in enumerate(sizes)]


@_native("split_with_sizes.default", "moves")
def _split(code: Assembler, op: Op) -> list[Array]:
    return _parts(code.array(op.inputs[0]), op.get("dim", 0), op.get("split_sizes"))


def _joined(code: Assembler, shape: Shape, parts: Sequence[Operand], dim: int) -> Array:
    result = Array.empty(shape)
    for target, part in zip(_parts(result, dim, [each.shape[dim] for each in parts]), parts, strict=True):
        code.emit("copy", target, part)
    return result


@_native("cat.default", "moves", lambda op: len({value.ndim for value in op.tensors}) == 1)
def _cat(code: Assembler, op: Op) -> Array:
    return _joined(code, op.results[0].shape, list(map(code.operand, op.inputs)), op.get("dim", 0))


@_native("roll.default", "moves", lambda op: len(op.get("dims", ())) == 1 and op.inputs[0].ndim)
def _roll(code: Assembler, op: Op) -> Array:
    array, [dim], [shift] = code.array(op.inputs[0]), op.get("dims"), op.get("shifts")
    moved = apply("mod", shift, apply("max", 1, array.shape[dim]))
    head, tail = _parts(array, dim, [apply("add", array.shape[dim], apply("mul", -1, moved)), moved])
    return _joined(code, array.shape, [tail, head], dim)


@_native("local.append", "moves")
def _append(code: Assembler, op: Op) -> list[Array]:
    new, (result,) = code.operand(op.get("new")), op.results
    dim = op.get("dim") % new.ndim
    code.growths.append(Growth(result, op.get("old"), new.shape[dim], dim))
    code.emit("append", result, new, numbers=[DIMS - new.ndim + dim])
    return []


@_native(NARROWED, "moves")
def _same(code: Assembler, op: Op) -> Operand:
    return code.operand(op.inputs[0])


# Element by element


@_native("to.dtype", "exact")
def _cast(code: Assembler, op: Op) -> Operand:
    """The model may want the rounding of its own casts."""
    (source,), (result,) = op.inputs, op.results
    if result.dtype == "float32":
        return code.operand(source)
    return code.compute(f"round_to_{result.dtype}", result.shape, source)


def _is_plain_arithmetic(op: Op) -> bool:
    is_number = isinstance(op.get("other"), Value | int | float | Symbol | Expr)
    return list(op.args) == ["self", "other"] and is_number


@_native("add.Tensor sub.Tensor mul.Tensor", "exact", _is_plain_arithmetic)
@_native("div.Tensor", "rounds", _is_plain_arithmetic)
def _arithmetic(code: Assembler, op: Op) -> Array:
    return code.compute(op.kind.removeprefix("aten."), op.results[0].shape, op.get("self"), op.get("other"))


@_native("neg.default relu.default", "exact")
@_native("silu.default sigmoid.default tanh.default gelu.default sin.default cos.default", "rounds")
def _unary(code: Assembler, op: Op) -> Array:
    name = op.kind.removeprefix("aten.") + "_tanh" * (op.get("approximate") == "tanh")
    return code.compute(name, op.results[0].shape, op.inputs[0])


@_native("pow.Tensor_Scalar", "rounds", lambda op: op.get("exponent") in (2, 3))
def _power(code: Assembler, op: Op) -> Operand:
    base = result = code.operand(op.inputs[0])
    for _ in range(int(op.get("exponent")) - 1):
        result = code.compute("mul", base.shape, result, base)
    return result


@_native("addcmul.default", "rounds", lambda op: op.get("value", 1) == 1)
def _addcmul(code: Assembler, op: Op) -> Array:
    shape = op.results[0].shape
    return code.compute("add", shape, op.inputs[0], code.compute("mul", shape, *op.inputs[1:]))


@_native(ROTATE, "exact")
def _rotate(code: Assembler, op: Op) -> Array:
    return code.compute("rotate", op.results[0].shape, *op.inputs)


# Rows


def _norms_rows(op: Op) -> bool:
    has_epsilon = isinstance(op.get("eps"), float) or (op.kind == "aten.layer_norm" and "eps" not in op.args)
    return has_epsilon and len(op.get("normalized_shape")) == 1


@_native("layer_norm.default rms_norm.default", "rounds", _norms_rows)
def _norm(code: Assembler, op: Op) -> Array:
    name, inputs = op.kind.removeprefix("aten."), map(op.get, ("input", "weight", "bias"))
    return code.compute(name, op.results[0].shape, *inputs, numbers=[op.get("eps", 1e-5)])


def _is_plain_lookup(op: Op) -> bool:
    table, ids = op.inputs
    return (
        table.ndim == 2
        and ids.dtype != "bool"
        and _are_fixed(*table.shape, op.get("start", 0), op.get("rows", 0))
    )


@_native("embedding.default local.lookup", "moves", _is_plain_lookup, indices="indices ids")
def _lookup(code: Assembler, op: Op) -> Array:
    numbers = op.get("start", 0), op.get("rows", op.inputs[0].shape[0])
    return code.compute("lookup", op.results[0].shape, *op.inputs, numbers=numbers)


def _is_plain_product(op: Op) -> bool:
    _, matrix, bias = map(op.get, PRODUCTS[op.target])
    return (
        matrix.ndim == 2
        and _are_fixed(*matrix.shape)
        and (bias is None or all(size == 1 for size in bias.shape[:-1]))
        and op.get("alpha", 1) == op.get("beta", 1) == 1
    )


@_native("linear.default addmm.default mm.default matmul.default", "rounds", _is_plain_product)
def _product(code: Assembler, op: Op) -> Array:
    rows, matrix, bias = map(op.get, PRODUCTS[op.target])
    summed = DIMS - (1 if op.kind == "aten.linear" else 2)
    numbers = summed, rows_for_library(from_name(matrix.dtype), math.prod(matrix.shape))
    return code.compute("product", op.results[0].shape, code.dense(rows), matrix, bias, numbers=numbers)


def _has_quantized_kernels(op: Op) -> bool:
    return isinstance(op.get("weight"), NativePacked)


@_native(quantized.LOOKUP, "moves", _has_quantized_kernels, indices="ids")
def _quantized_lookup(code: Assembler, op: Op) -> Array:
    result, table = Array.empty(op.results[0].shape), Fixed(op.get("weight").description)
    code.emit(
        "quantized_lookup",
        result,
        table,
        code.operand(op.get("ids")),
        numbers=[op.get("start"), op.get("rows")],
    )
    dtype = op.results[0].dtype  # it counts as a move, so its values must be of that dtype
    return result if dtype == "float32" else code.compute(f"round_to_{dtype}", result.shape, result)


@_native(quantized.LINEAR, "rounds", _has_quantized_kernels)
def _quantized_product(code: Assembler, op: Op) -> Array:
    """The codes are given for `fetch_while_waiting`."""
    result, weight, bias = Array.empty(op.results[0].shape), op.get("weight"), op.get("bias")
    operands = code.dense(op.get("x")), Fixed(weight.description), bias and code.operand(bias)
    codes = Fixed(weight.codes.view(torch.int8).view(-1))
    code.emit("quantized_product", result, *operands, codes, numbers=[DTYPES[from_name(op.results[0].dtype)]])
    return result


def _has_groups_of_heads(heads: Size, key_heads: Size, value_heads: Size) -> bool:
    sizes: Any = heads, key_heads
    return _are_fixed(*sizes) and key_heads == value_heads and sizes[0] % sizes[1] == 0


def _is_plain_attention(op: Op) -> bool:
    query, key, value = (op.get(name) for name in ("query", "key", "value"))
    return (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and _has_groups_of_heads(query.shape[1], key.shape[1], value.shape[1])
        and _are_fixed(query.shape[3], value.shape[3])
        and isinstance(op.get("is_causal", 0), int)
        and not op.get("dropout_p")
        and isinstance(op.get("scale", 1.0), int | float)
    )


@_native("scaled_dot_product_attention.default", "rounds", _is_plain_attention, indices="attn_mask")
def _attention(code: Assembler, op: Op) -> Array:
    samples, heads, places, depth = op.results[0].shape
    result = Array.empty((samples, places, heads, depth)).permuted((0, 2, 1, 3))  # as models go on to want it
    numbers = op.get("scale", 1 / math.sqrt(op.get("query").shape[3])), op.get("is_causal", 0)
    code.emit("attention", result, *map(code.operand, op.inputs), numbers=numbers)
    return result


_PAGED_INDICES = "page_table slots starts positions requests"


@_native(
    paged_attention.TARGET,
    "rounds",
    lambda op: _has_groups_of_heads(*(each.shape[1] for each in op.inputs[:3])),
    indices=_PAGED_INDICES,
)
def _paged_attention(code: Assembler, op: Op) -> Array:
    inputs = map(op.get, f"query key value key_pages value_pages {_PAGED_INDICES} sinks".split())
    numbers = op.get("scale"), op.get("softcap", 0)
    return code.compute("paged_attention", op.results[0].shape, *inputs, numbers=numbers)


@_native("group.all_reduce", "rounds", lambda op: op.inputs[0].dtype == "float32")
def _all_reduce(code: Assembler, op: Op) -> Array:
    return code.compute("all_reduce", op.results[0].shape, code.dense(op.inputs[0]), axis=op.get("axis"))
