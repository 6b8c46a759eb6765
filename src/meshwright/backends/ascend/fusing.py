"""The passes that give Ascend fewer launches, with torch_npu's fused operators within their stated limits."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.fusion.activations import Gate
from meshwright.backends.fusion.norms import Norm, NormForm
from meshwright.backends.fusion.passes import ADD_AFTER_SUMS, MERGE_LINEARS, Kernels, fusing
from meshwright.backends.fusion.rotary import Rotation
from meshwright.backends.kernel_checks import Kernel
from meshwright.devices.ascend.formats import soc_family
from meshwright.sharding.op import name_of

_FAMILIES = ("ascend910b", "ascend910_93")
"""The A2 and the A3. Earlier chips lack some of the operators, and have other limits for the rest."""
_WIDEST_HEAD, _MOST_HEADS, _LARGEST_BATCH = 894, 999, 999


def has_fused_operators(device: torch.device) -> bool:
    try:
        name = _torch_npu().npu.get_device_name(device)
    except (ImportError, AttributeError):
        return False
    return soc_family(name) in _FAMILIES


def _torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def _kernels_for(train: bool) -> Kernels:
    def for_norm(norm: Norm) -> Kernel | None:
        x, form = norm.x, norm.form
        if form.centers or norm.weight is None or not 2 <= x.ndim <= 8:
            return None
        weight = "float32" if form.offset else norm.weight.dtype
        # The operators' results have the dtype of their input.
        if x.dtype not in ("float32", name_of(form.result)) or weight not in ("float32", x.dtype):
            return None
        if norm.residual and (train or not norm.residual.dtype == weight == x.dtype):  # it has no backward
            return None
        return _NORM

    def for_rotation(found: Rotation) -> Kernel | None:
        x, cos = found.x, found.cos
        is_whole_head = isinstance(width := x.shape[-1], int) and cos.shape[-1] == width <= _WIDEST_HEAD
        is_regular = x.ndim == cos.ndim == 4 and cos.dtype in (x.dtype, "float32")
        return (_TRAINING_ROTARY if train else _ROTARY) if is_whole_head and is_regular else None

    def for_gate(found: Gate) -> Kernel | None:
        return _SWIGLU if found.activation == "silu" and found.gate.ndim <= 8 and not train else None

    return Kernels(for_norm, for_rotation, for_gate)


def _rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, _: None, form: NormForm) -> list[Tensor]:
    weight = weight.float() + form.offset if form.offset else weight
    if residual is None:
        return [_torch_npu().npu_rms_norm(x, weight, form.eps)[0].to(form.result)]
    result, _, total = _torch_npu().npu_add_rms_norm(x, residual, weight, form.eps)
    return [result.to(form.result), total]


def _can_rotate(cos: Tensor, sin: Tensor, _: object, *inputs: Tensor) -> bool:
    """The angles must be the same for all heads, which are on dim 1 or 2, and have a row for each token."""
    heads = _heads_dim(cos, inputs[0])
    return (
        not (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
        and sum(x.shape[heads] for x in inputs) <= _MOST_HEADS
        and all(x.numel() and len(x) <= _LARGEST_BATCH for x in inputs)
        and all((cos.shape[heads], cos.shape[3 - heads]) == (1, x.shape[3 - heads]) for x in inputs)
    )


def _heads_dim(cos: Tensor, x: Tensor) -> int:
    return 1 if cos.shape[1] == 1 and cos.shape[2] == x.shape[2] else 2


def _rotate_each(cos: Tensor, sin: Tensor, dtypes: Sequence[torch.dtype], *inputs: Tensor) -> list[Tensor]:
    """Tokens go before heads, as they are in memory. Left alone, torch_npu would round wider angles."""
    heads = _heads_dim(cos, inputs[0])
    cos, sin, *turned = (each.transpose(heads, 2) for each in (cos, sin, *inputs))
    results = (_torch_npu().npu_rotary_mul(x.to(cos.dtype), cos, sin) for x in turned)
    return [each.transpose(heads, 2).to(dtype) for each, dtype in zip(results, dtypes, strict=True)]


def _rotate(cos: Tensor, sin: Tensor, dtypes: Sequence[torch.dtype], *inputs: Tensor) -> Sequence[Tensor]:
    """Queries and keys from one merged product are rotated as one tensor with the heads of both."""
    heads = _heads_dim(cos, inputs[0])
    is_pair = len(inputs) == 2 and dtypes[0] == dtypes[1]
    both = _joined(inputs[0], inputs[1], heads) if is_pair else None
    if both is None:
        return _rotate_each(cos, sin, dtypes, *inputs)
    return _rotate_each(cos, sin, dtypes[:1], both)[0].split_with_sizes(
        [x.shape[heads] for x in inputs], heads
    )


def _swiglu(gate: Tensor, up: Tensor, _: str) -> list[Tensor]:
    return [_torch_npu().npu_swiglu(_joined(gate, up, gate.ndim - 1), -1)]


def _are_halves(gate: Tensor, up: Tensor, _: str) -> bool:
    both = _joined(gate, up, gate.ndim - 1)
    return both is not None and both.is_contiguous()


def _joined(first: Tensor, second: Tensor, dim: int) -> Tensor | None:
    """`cat((first, second), dim)` as a view, if their memory is one. It passes no gradient on to `second`."""
    if not (first.numel() and first.untyped_storage() is second.untyped_storage()):
        return None
    shape, strides = list(first.shape), list(first.stride())
    strides[dim], remainder = divmod(int(second.storage_offset() - first.storage_offset()), shape[dim])
    for x in (first, second):
        shape[dim] = x.shape[dim]
        if list(x.shape) != shape or any(
            n > 1 and a != b for n, a, b in zip(shape, x.stride(), strides, strict=True)
        ):
            return None
    shape[dim] += first.shape[dim]
    return first.as_strided(shape, strides) if strides[dim] > 0 and not remainder else None


_NORM = Kernel("npu_rms_norm", _rms_norm, takes_any_values=True, accepts=lambda x, *_: x.numel() > 0)
_ROTARY = Kernel("npu_rotary_mul", _rotate, takes_any_values=True, accepts=_can_rotate)
_TRAINING_ROTARY = Kernel(_ROTARY.name, _rotate_each, takes_any_values=True, accepts=_can_rotate)
_SWIGLU = Kernel("npu_swiglu", _swiglu, accepts=_are_halves)

FEWER_LAUNCHES = (ADD_AFTER_SUMS, MERGE_LINEARS, fusing(_kernels_for, suits=has_fused_operators))
