"""The CANN operators that stand for each of torch's, at fixed sizes.

This predicts what torch_npu dispatches from CANN's operator list. It was never compared with a real run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from meshwright.kernels.ascend import cube_operators
from meshwright.kernels.ascend.emitter import Emitter, NoKernel, constant, tensor_of
from meshwright.kernels.descriptor import Kernel
from meshwright.sharding.op import Complex, Constant, Op, Value, from_name, name_of

_Translate: TypeAlias = Callable[[Emitter, Op], object]

_FREE = {"reshape", "view", "squeeze", "unsqueeze", "alias", "detach", "clone", "contiguous"}
_FREE |= {"lift_fresh_copy", "empty", "empty_permuted"}
_NAMED_ALIKE = "abs cos erf exp log neg reciprocal relu rsqrt sigmoid sin sqrt square tanh"
_UNARY = {name: name.capitalize() for name in _NAMED_ALIKE.split()} | {"silu": "Swish"}
_BINARY = {"add": "Add", "sub": "Sub", "rsub": "Sub", "mul": "Mul", "div": "RealDiv", "pow": "Pow"}
_BINARY |= {"maximum": "Maximum", "minimum": "Minimum"}
_COMPARISONS = {"eq": "Equal", "ne": "NotEqual", "lt": "Less", "le": "LessEqual", "gt": "Greater"}
_COMPARISONS |= {"ge": "GreaterEqual"}
_LOGICAL = dict.fromkeys(("__and__", "bitwise_and", "logical_and"), "LogicalAnd")
_LOGICAL |= dict.fromkeys(("__or__", "bitwise_or", "logical_or"), "LogicalOr")
_LOGICAL |= dict.fromkeys(("bitwise_not", "logical_not"), "LogicalNot")
_REASONS = {"scaled_dot_product_attention": "torch_npu runs its fused attention, which is not built ahead"}
_TABLE: dict[str, _Translate] = dict(cube_operators.TABLE)


def translate(op: Op, family: str) -> list[Kernel]:
    """Empty for an operator that needs no kernel. Raises `NoKernel` for one that has none."""
    name = _name(op)
    if name in _FREE or (name == "dropout" and not (op.get("train") and op.get("p"))):
        return []
    if name not in _TABLE or not op.results:
        raise NoKernel(_REASONS.get(name, "no CANN operator is known for it"))
    if any(isinstance(leaf, Complex) for leaf in op.leaves()):
        raise NoKernel("this chip's AI cores do not compute with complex numbers")
    emitter = Emitter(family)
    has_no_terms = name != "cat" and any(0 in value.shape for value in op.inputs)
    _TABLE["full" if has_no_terms else name](emitter, op)
    return emitter.kernels


def _translates(*names: str) -> Callable[[_Translate], _Translate]:
    def register(function: _Translate) -> _Translate:
        _TABLE.update(dict.fromkeys(names, function))
        return function

    return register


def _name(op: Op) -> str:
    """An operator that works in place runs the same kernels."""
    name = op.kind.removeprefix("aten.")
    return name if name in _TABLE else name.removesuffix("_")


def _shape(value: Value) -> Any:
    return value.shape


@_translates(*_UNARY)
def _unary(out: Emitter, op: Op) -> None:
    result = tensor_of(op.results[0])
    out.emit(_UNARY[_name(op)], [out.operand(op.inputs[0], result.dtype)], result)


@_translates("gelu")
def _gelu(out: Emitter, op: Op) -> None:
    x = tensor_of(op.inputs[0])
    if op.get("approximate") == "tanh":  # which is what CANN's Gelu computes
        out.emit("Gelu", [x], x)
    else:
        out.emit("GeluV2", [x], x, approximate="none")


@_translates(*_BINARY)
def _binary(out: Emitter, op: Op) -> None:
    if op.get("rounding_mode"):
        raise NoKernel("no CANN operator is known for a division that rounds")
    result, given = tensor_of(op.results[0]), list(op.args.values())[:2]
    left, right = given[::-1] if _name(op) == "rsub" else given
    first, second = out.operand(left, result.dtype), out.operand(right, result.dtype)
    if op.get("alpha", 1) != 1 and isinstance(right, Value):
        out.emit("Mul", [second, tensor_of((), result.dtype)], second)
    out.emit(_BINARY[_name(op)], [first, second], result)


@_translates(*_COMPARISONS)
def _comparison(out: Emitter, op: Op) -> None:
    given = list(op.args.values())[:2]
    examples: Any = [
        torch.empty([0] * each.ndim, dtype=from_name(each.dtype)) if isinstance(each, Value) else each
        for each in given
    ]
    # A constant such as inf stands for a float.
    dtype = name_of(torch.result_type(*(0.0 if isinstance(e, Constant) else e for e in examples)))
    result = tensor_of(op.results[0], "bool")
    out.emit(_COMPARISONS[_name(op)], [out.operand(each, dtype) for each in given], result)


@_translates(*_LOGICAL)
def _logical(out: Emitter, op: Op) -> None:
    if op.results[0].dtype != "bool":
        raise NoKernel("no CANN operator is known for it on integers")
    out.emit(
        _LOGICAL[_name(op)],
        [out.operand(each, "bool") for each in op.args.values()],
        tensor_of(op.results[0]),
    )


@_translates("where")
def _where(out: Emitter, op: Op) -> None:
    if "other" not in op.args:
        raise NoKernel("its sizes depend on a tensor's values")
    result = tensor_of(op.results[0])
    sides = [out.operand(op.args[name], result.dtype) for name in ("self", "other")]
    out.emit("SelectV2", [tensor_of(op.get("condition")), *sides], result)


@_translates("masked_fill")
def _masked_fill(out: Emitter, op: Op) -> None:
    inputs = [tensor_of(op.get("self")), tensor_of(op.get("mask")), tensor_of((), op.results[0].dtype)]
    out.emit("MaskedFill", inputs, tensor_of(op.results[0]))


@_translates("to", "_to_copy", "copy")
def _cast(out: Emitter, op: Op) -> None:
    out.cast(tensor_of(op.get("src", op.inputs[0])), op.results[0].dtype)


@_translates("full", "zeros", "ones", "scalar_tensor", "local.nothing")
def _fill(out: Emitter, op: Op) -> None:
    result = tensor_of(op.results[0])
    out.emit("Fill", [constant("dims", result.shape), tensor_of((), result.dtype)], result)


@_translates("arange")
def _range(out: Emitter, op: Op) -> None:
    bounds = {"start": op.get("start", 0), "limit": op.get("end"), "delta": op.get("step", 1)}
    result = tensor_of(op.results[0])
    out.emit("Range", [constant(name, [n]).replace(dtype=result.dtype) for name, n in bounds.items()], result)


@_translates("expand")
def _expand(out: Emitter, op: Op) -> None:
    x, result = tensor_of(op.inputs[0]), tensor_of(op.results[0])
    if math.prod(x.shape) != math.prod(result.shape):
        out.emit("BroadcastTo", [x, constant("shape", result.shape)], result)


@_translates("permute")
def _permute(out: Emitter, op: Op) -> None:
    x = tensor_of(op.inputs[0])
    order = [dim % len(x.shape) for dim in op.get("dims")]
    if (moved := [dim for dim in order if x.shape[dim] != 1]) != sorted(moved):
        out.emit("Transpose", [x, constant("perm", order)], tensor_of(op.results[0]))


@_translates("slice", "narrow", "select", "split_with_sizes")
def _slice(out: Emitter, op: Op) -> None:
    x = tensor_of(op.inputs[0])
    if op.get("step", 1) != 1 or isinstance(op.get("start"), Value):
        raise NoKernel("no CANN operator is known for such a slice")
    dim = op.get("dim", 0) % len(x.shape)
    start = slice(op.get("start", op.get("index", 0)), None).indices(x.shape[dim])[0]
    for piece in op.results:
        length = 1 if _name(op) == "select" else _shape(piece)[dim]
        size = (*x.shape[:dim], length, *x.shape[dim + 1 :])
        offsets = [start * (each == dim) for each in range(len(size))]
        if 0 < length < x.shape[dim]:
            out.emit(
                "Slice", [x, constant("offsets", offsets), constant("size", size)], tensor_of(size, x.dtype)
            )
        start += length


@_translates("cat")
def _cat(out: Emitter, op: Op) -> None:
    result = tensor_of(op.results[0])
    filled = [out.operand(part, result.dtype) for part in op.inputs if 0 not in part.shape]
    if len(filled) > 1:
        parts = tuple(part.replace(param_type="dynamic") for part in filled)
        out.emit("ConcatD", [parts], result, concat_dim=op.get("dim", 0) % len(result.shape), N=len(parts))


@_translates("embedding", "index_select")
def _gather(out: Emitter, op: Op) -> None:
    table, indices = map(tensor_of, op.inputs)
    axis = constant("axis", [op.get("dim", 0) % len(table.shape)])
    out.emit("GatherV2", [table, indices, axis], tensor_of(op.results[0]))


@_translates("local.lookup")
def _lookup(out: Emitter, op: Op) -> None:
    table, ids = map(tensor_of, op.inputs)
    number, mask, result = tensor_of((), ids.dtype), ids.replace(dtype="bool"), tensor_of(op.results[0])
    out.emit("Sub", [ids, number], ids)
    for operator in ("Less", "GreaterEqual", "GreaterEqual", "Less"):
        out.emit(operator, [ids, number], mask)
    for operator in ("LogicalOr", "LogicalAnd", "LogicalAnd"):
        out.emit(operator, [mask, mask], mask)
    out.emit("MaskedFill", [ids, mask, number], ids)
    out.emit("GatherV2", [table, ids, constant("axis", [0])], result)
    by_row = tensor_of((*result.shape[:-1], 1), "bool")
    out.emit("MaskedFill", [result, by_row, tensor_of((), result.dtype)], result)


def _reduce(operator: str, out: Emitter, op: Op) -> None:
    result = tensor_of(op.results[0])
    x = out.operand(op.inputs[0], result.dtype)
    axes = sorted(dim % len(x.shape) for dim in op.get("dim") or range(len(x.shape)))
    out.emit(operator, [x, constant("axes", axes)], result, keep_dims=op.get("keepdim", False))


_TABLE["sum"], _TABLE["mean"] = (functools.partial(_reduce, name) for name in ("ReduceSum", "ReduceMean"))


@_translates("local.mean_part")
def _mean_part(out: Emitter, op: Op) -> None:
    x, dims, keep_dims, _ = op.args.values()
    wide = op.results[0].dtype if op.results[0].dtype == "float64" else "float32"
    total = Value("", op.results[0].shape, wide)
    _reduce("ReduceSum", out, Op("", {"self": x, "dim": dims, "keepdim": keep_dims}, (total,)))
    out.cast(
        out.emit("RealDiv", [tensor_of(total), tensor_of((), wide)], tensor_of(total)), op.results[0].dtype
    )


@_translates("softmax", "_softmax", "log_softmax", "_log_softmax")
def _softmax(out: Emitter, op: Op) -> None:
    x = out.operand(op.inputs[0], op.results[0].dtype)
    out.emit("LogSoftmaxV2" if "log" in op.kind else "SoftmaxV2", [x], x, axes=[op.get("dim") % len(x.shape)])


@_translates("layer_norm", "rms_norm")
def _norm(out: Emitter, op: Op) -> None:
    x, normalized = tensor_of(op.get("input")), op.get("normalized_shape")
    axis, scale = len(x.shape) - len(normalized), tensor_of(normalized, x.dtype)
    statistic = tensor_of((*x.shape[:axis], *[1] * len(normalized)), x.dtype)
    if _name(op) == "rms_norm":
        epsilon = op.get("eps", torch.finfo(from_name(x.dtype)).eps)
        out.emit("RmsNorm", [x, scale], x, statistic.replace(dtype="float32"), epsilon=float(epsilon))
    else:
        attributes = {
            "begin_norm_axis": axis,
            "begin_params_axis": axis,
            "epsilon": float(op.get("eps", 1e-5)),
        }
        out.emit("LayerNorm", [x, scale, scale], x, statistic, statistic, **attributes)


@_translates("batch_norm")
def _batch_norm(out: Emitter, op: Op) -> None:
    if op.get("training") or op.inputs[0].ndim != 4:
        raise NoKernel("only the batch norm of images, in eval mode, is known")
    x = tensor_of(op.inputs[0], format="NCHW")
    out.emit("BNInfer", [x, *[tensor_of(x.shape[1:2], "float32")] * 4], x, epsilon=float(op.get("eps")))


@_translates("adaptive_avg_pool2d")
def _global_pool(out: Emitter, op: Op) -> None:
    x, result = tensor_of(op.inputs[0]), tensor_of(op.results[0])
    if result.shape[-2:] != (1, 1):
        raise NoKernel("only pooling to one pixel is known")
    out.emit("ReduceMean", [x, constant("axes", range(len(x.shape))[-2:])], result, keep_dims=True)
