"""Whether a function gives, on each rank's shard, that rank's part of what it gives on the whole tensor."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshwright.weights.shard import Shard


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SAME_PLACES = _names(
    """data detach clone contiguous to type type_as cpu cuda npu xpu pin_memory share_memory requires_grad
    float double half bfloat16 bool int long short char byte cfloat cdouble real imag conj
    resolve_conj resolve_neg to_dense to_sparse coalesce view_as zeros_like ones_like empty_like
    full_like copy fill zero constant masked_fill where isclose isfinite isreal positive rsub rdiv
    rtruediv rpow truediv floordiv rfloordiv mod rmod radd rmul iadd isub imul idiv itruediv ipow
    and or xor invert iand ior ixor absolute negative multiply divide subtract floor_divide greater
    less greater_equal less_equal not_equal fix softplus gelu leaky_relu
    amp_foreach_non_finite_check_and_unscale fused_adam fused_adamw fused_sgd fused_adagrad"""
)
_RESHAPING = _names(
    """view reshape flatten unflatten ravel squeeze unsqueeze t T mT H mH transpose swapaxes permute
    movedim expand expand_as reshape_as cat concat concatenate stack view_as_real view_as_complex
    values flatten_dense_tensors"""
)
_DIM_IS_SECOND = """sum nansum mean nanmean prod amax amin max min argmax argmin any all std var
    median logsumexp count_nonzero cumsum cumprod softmax log_softmax sort argsort flip unbind select narrow
    index_select gather index_fill index_copy index_add std_mean var_mean"""
_DIM_IS_THIRD = "norm linalg_norm linalg_vector_norm normalize topk chunk split tensor_split"
_POSITION_OF_DIM = dict.fromkeys(_DIM_IS_SECOND.split(), 1) | dict.fromkeys(_DIM_IS_THIRD.split(), 2)
_READING_VALUES = frozenset(
    {"item", "bool", "float", "int", "equal", "allclose", "is_nonzero", "contains", "array"}
)


class CrossesShards(Exception):
    """It needs what other ranks hold, or tells positions apart."""


def shard_of_result(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], source: torch.Tensor, shard: Shard, result: Any
) -> Shard | None:
    """For a result of the function `name`, of whose arguments `source` is the first shard."""
    name = name.strip("_").removeprefix("foreach_")
    if name in ("getitem", "setitem") and args[0] is source:
        return _indexed(args[1], source, shard, result)
    if not isinstance(result, torch.Tensor):
        if name in _READING_VALUES:
            raise CrossesShards
        return None
    is_pairwise = name in ("max", "min") and len(args) > 1 and isinstance(args[1], torch.Tensor)
    if is_pairwise or (name not in _POSITION_OF_DIM and _is_elementwise(name)):
        return shard if result.shape == source.shape else shard.cut_along(shard.cuts)
    if name in _RESHAPING:
        return shard.cut_along(frozenset(range(-result.ndim, 0)))
    if name.startswith("new"):
        return None
    position = _POSITION_OF_DIM.get(name)
    dims = kwargs.get(
        "dim", kwargs.get("axis", args[position] if position and position < len(args) else None)
    )
    dims = [dims] if type(dims) is int else dims
    if not (position and args and args[0] is source and isinstance(dims, list | tuple) and dims):
        raise CrossesShards
    reduced = {dim % source.ndim - source.ndim for dim in dims}
    if reduced & shard.cuts:
        raise CrossesShards
    if result.ndim == source.ndim:
        return shard if result.shape == source.shape else shard.cut_along(shard.cuts)
    return shard.cut_along(frozenset(cut + sum(dim > cut for dim in reduced) for cut in shard.cuts))


@functools.cache
def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if callable(packet) else []
    return name in _SAME_PLACES or any(torch.Tag.pointwise in each.tags for each in overloads)


def _indexed(index: Any, source: torch.Tensor, shard: Shard, result: Any) -> Shard | None:
    entries = [each for each in (index if isinstance(index, tuple) else (index,)) if each is not None]
    is_mask = len(entries) == 1 and getattr(entries[0], "dtype", None) == torch.bool
    if is_mask and entries[0].shape == source.shape:  # as in `p[p < 0] = 0`
        return None if result is None else shard.cut_along(frozenset({-1}))
    gap = next((place for place, each in enumerate(entries) if each is Ellipsis), len(entries))
    by_dim = dict(enumerate(entries[:gap], -source.ndim)) | dict(
        enumerate(entries[gap + 1 :], gap + 1 - len(entries))
    )
    if not all(
        isinstance(each := by_dim.get(cut, slice(None)), slice) and each == slice(None) for cut in shard.cuts
    ):
        raise CrossesShards
    if result is None or result.shape == source.shape:
        return None if result is None else shard
    return shard.cut_along(shard.cuts if result.ndim == source.ndim else frozenset(range(-result.ndim, 0)))
