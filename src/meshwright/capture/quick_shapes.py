"""The results of the commonest operators, in the cases that need no reasoning about symbolic sizes.

torch takes about ten milliseconds for each of these, mostly to prove what is plain from how the sizes are
spelled. Any other case is left to torch, which also reports the errors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from meshwright import torch_compat
from meshwright.capture.known_shapes import Form, Outcome

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default)
_NORMS = (aten.layer_norm.default, aten.group_norm.default, aten.batch_norm.default)
_Values = Mapping[sympy.Symbol, int]


def quick_outcome(operator: Any, args: Mapping[str, Any], values: _Values) -> Outcome | None:
    """`args` has a form for each tensor and an expression for each size. `values` are the symbols'."""
    if operator in _RESHAPES:
        form, alias = _reshaped(*args.values()), 0
    elif operator is aten.linear.default:
        form, alias = _linear(*args.values()), None
    elif operator in _NORMS:
        form, alias = _normalized(args), None
    elif _is_pointwise(operator):
        form, alias = _pointwise(operator, args, values), None
    else:
        return None
    return form and Outcome((form,), [alias], is_list=False)


def _reshaped(source: Form, shape: Sequence[Any]) -> Form | None:
    if not _is_contiguous(source) or 0 in source.shape or 0 in shape or list(shape).count(-1) > 1:
        return None
    rest = sympy.sympify(math.prod(source.shape)) / math.prod(size for size in shape if size != -1)
    is_whole = sympy.denom(rest) == 1 and rest.is_integer
    if rest != 1 and not (-1 in shape and is_whole):
        return None
    sizes = tuple(_plain(rest) if size == -1 else size for size in shape)
    if sizes == source.shape or not all(map(_is_positive, sizes)):
        return None
    return Form(sizes, _dense(sizes, range(len(sizes))), source.offset, source.dtype)


def _linear(source: Form, weight: Form, bias: Form | None = None) -> Form | None:
    fits = len(weight.shape) == 2 and source.shape[-1:] == weight.shape[1:] and source.dtype == weight.dtype
    if not fits or (bias and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype)):
        return None
    shape = (*source.shape[:-1], weight.shape[0])
    return Form(shape, _dense(shape, range(len(shape))), 0, source.dtype) if 0 not in shape else None


def _normalized(args: Mapping[str, Any]) -> Form | None:
    source, *weights = (each for each in args.values() if isinstance(each, Form))
    last = tuple(args.get("normalized_shape", ()))
    features = source.shape[-len(last) :] if last else source.shape[1:2]
    if args.get("training") or not features or any(type(size) is not int for size in features):
        return None
    groups = args.get("num_groups", 1)
    fits = (last or features) == features and groups > 0 and features[0] % groups == 0
    if (
        not fits
        or not weights
        or any((each.shape, each.dtype) != (features, source.dtype) for each in weights)
    ):
        return None
    is_plain = source.dtype.is_floating_point and _is_contiguous(source) and 0 not in source.shape
    return (
        Form(source.shape, _dense(source.shape, range(len(source.shape))), 0, source.dtype)
        if is_plain
        else None
    )


@functools.cache
def _is_pointwise(operator: Any) -> bool:
    schema = torch_compat.schema_of(operator)
    is_new = len(schema.returns) == 1 and not any(each.alias_info for each in schema.arguments)
    is_draw = torch.Tag.nondeterministic_seeded in operator.tags
    return operator.namespace == "aten" and torch.Tag.pointwise in operator.tags and is_new and not is_draw


def _pointwise(operator: Any, args: Mapping[str, Any], values: _Values) -> Form | None:
    """The operator itself tells the dtype and the order of the dims, on tensors of two elements a side."""
    forms = [each for each in args.values() if isinstance(each, Form)]
    if not forms or any(isinstance(each, sympy.Basic | list) for each in args.values()):
        return None
    shape = []
    for dim in range(-max(len(form.shape) for form in forms), 0):
        sizes = {form.shape[dim] for form in forms if len(form.shape) >= -dim} - {1}
        if len(sizes) > 1 or any(_value(size, values) < 2 for size in sizes):
            return None
        shape.append(sizes.pop() if sizes else 1)
    try:
        with torch_compat.without_dispatch_modes():
            samples = {
                name: _sample(each, values) if isinstance(each, Form) else each for name, each in args.items()
            }
            result = operator(**samples)
    except (RuntimeError, TypeError):
        return None
    if not isinstance(result, torch.Tensor) or list(result.shape) != [
        1 if size == 1 else 2 for size in shape
    ]:
        return None
    if any(result is each for each in samples.values()):
        return None
    order = sorted(range(len(shape)), key=lambda dim: (-result.stride()[dim], shape[dim] == 1))
    return Form(tuple(shape), _dense(shape, order), 0, result.dtype)


def _sample(form: Form, values: _Values) -> torch.Tensor:
    """Its strides are in the order of the form's."""
    strides = [_value(each, values) for each in form.strides]
    ranks = sorted({0, *strides})
    small = [2 ** ranks.index(each) if each else 0 for each in strides]
    memory = torch.ones(sum(small) + 1, dtype=form.dtype, device="cpu")
    return memory.as_strided([1 if size == 1 else 2 for size in form.shape], small)


def _dense(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """The strides of a tensor without gaps whose outermost dim comes first in `order`."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _is_contiguous(form: Form) -> bool:
    dense = _dense(form.shape, range(len(form.shape)))
    return all(size == 1 or a == b for size, a, b in zip(form.shape, form.strides, dense, strict=True))


def _is_positive(size: Any) -> bool:
    return size > 0 if type(size) is int else bool(size.is_positive)


def _plain(size: sympy.Basic) -> Any:
    return int(size) if size.is_Integer else size


def _value(size: Any, values: _Values) -> int:
    return size if type(size) is int else int(size.xreplace(values))
