"""Matrix products, convolutions and pooling: the operators that work in Ascend's private formats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from meshwright.devices.ascend import layouts
from meshwright.devices.ascend.layouts import FRACTAL_Z, NC1HWC0, NZ
from meshwright.kernels.ascend.emitter import Emitter, NoKernel, stored_as, tensor_of
from meshwright.kernels.descriptor import Tensor
from meshwright.planning.ascend_nz import FACTORS
from meshwright.sharding.op import Op, Value

KEPT_AS_NZ = "kept as NZ"
"""The name that stands for such a weight in an operator that is translated."""


def _product(out: Emitter, op: Op) -> None:
    left, right, bias = (op.get(name) for name in FACTORS[op.kind])
    if (op.get("alpha", 1), op.get("beta", 1)) != (1, 1):
        raise NoKernel("no CANN operator is known for a scaled product")
    is_transposed = op.kind == "aten.linear" and right.ndim == 2
    a = left.shape if left.ndim > 1 else (1, *left.shape)
    b = right.shape if right.ndim > 1 else (*right.shape, 1)
    columns = b[-2] if is_transposed else b[-1]
    if len(b) == 2:
        a = (math.prod(a[:-1]), a[-1])
        operator, flags = "MatMulV2", {"transpose_x1": False, "transpose_x2": is_transposed}
        shape: tuple[int, ...] = (a[0], columns)
    else:
        operator, flags = "BatchMatMulV2", {"adj_x1": False, "adj_x2": False}
        whole: Any = op.results[0].shape
        shape = (*whole[: max(len(a), len(b)) - 2], a[-2], columns)
    x1, x2, result = (tensor_of(each, op.results[0].dtype) for each in (a, b, shape))
    is_fused = bias is not None and bias.shape == (columns,)
    added = _optional(bias) if is_fused else None
    only_nz = result.dtype == "float16" and not out.is_recent
    x1 = out.packed(x1, NZ) if only_nz else x1
    x2 = stored_as(x2, NZ) if right.name == KEPT_AS_NZ else out.packed(x2, NZ) if only_nz else x2
    y = out.emit(operator, [x1, x2, added], stored_as(result, NZ) if only_nz else result, **flags)
    if only_nz:
        out.convert(y, result)
    if bias is not None and not is_fused:
        out.emit("Add", [result, tensor_of(bias)], result)


def _convolution(out: Emitter, op: Op) -> None:
    x, weight, result = (_images(each) for each in (op.get("input"), op.get("weight"), op.results[0]))
    if isinstance(op.get("padding"), str):
        raise NoKernel("only a convolution with explicit padding is known")
    groups, (top, left) = op.get("groups", 1), _pair(op.get("padding", 0))
    packed = out.packed(x, NC1HWC0)
    shape = (
        layouts.grouped_filter_shape(weight.shape, weight.dtype, groups)
        if groups > 1
        else stored_as(weight, FRACTAL_Z).shape
    )
    weight = out.convert(weight, weight.replace(format=FRACTAL_Z, shape=shape), groups)
    y = out.emit(
        "Conv2D",
        [packed, weight, _optional(op.get("bias"))],
        stored_as(result, NC1HWC0),
        strides=[1, 1, *_pair(op.get("stride", 1))],
        pads=[top, top, left, left],
        dilations=[1, 1, *_pair(op.get("dilation", 1))],
        groups=groups,
        data_format="NCHW",
    )
    out.convert(y, result)


def _max_pool(out: Emitter, op: Op) -> None:
    if _pair(op.get("dilation", 1)) != (1, 1):
        raise NoKernel("no CANN operator is known for pooling with dilation")
    x, result = _images(op.inputs[0]), _images(op.results[0])
    window, (top, left) = _pair(op.get("kernel_size")), _pair(op.get("padding", 0))
    y = out.emit(
        "MaxPoolV3",
        [out.packed(x, NC1HWC0)],
        stored_as(result, NC1HWC0),
        ksize=[1, 1, *window],
        strides=[1, 1, *_pair(op.get("stride") or window)],
        padding_mode="CALCULATED",
        pads=[top, top, left, left],
        data_format="NCHW",
        global_pooling=False,
        ceil_mode=op.get("ceil_mode", False),
    )
    out.convert(y, result)


def _images(value: Any) -> Tensor:
    return tensor_of((*[1] * (4 - value.ndim), *value.shape), value.dtype, "NCHW")


def _optional(value: Value | None) -> Tensor | None:
    return None if value is None else tensor_of(value).replace(param_type="optional")


def _pair(sizes: Any) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


TABLE: dict[str, Callable[[Emitter, Op], object]] = {"conv2d": _convolution, "max_pool2d": _max_pool}
TABLE |= {kind.removeprefix("aten."): _product for kind in FACTORS}
