"""Operators for which only accelerators have a kernel: fused attention, RMS norm and grouped products."""

import functools
import math

import torch

from tests.accelerator.standin import timeline
from tests.accelerator.standin.kernels import aten, library
from tests.accelerator.standin.launching import drawing_from, generators, launch
from tests.accelerator.standin.memory import KEY, TYPE


def register():
    kernels = {
        "_fused_rms_norm": lambda *args: launch("rms_norm", _rms_norm, args),
        "_fused_rms_norm_backward": lambda *args: launch("rms_norm_backward", _rms_norm_backward, args),
        "_grouped_mm": _grouped_mm,
    }
    if TYPE == "cuda":
        kernels |= {
            "_scaled_dot_product_flash_attention": _flash,
            "_scaled_dot_product_flash_attention_backward": _flash_backward,
            "_scaled_dot_product_efficient_attention": _efficient,
            "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        }
    else:
        kernels |= {
            "_scaled_dot_product_fused_attention_overrideable": _vendors,
            "_scaled_dot_product_fused_attention_overrideable_backward": _vendors_backward,
        }
    for name, kernel in kernels.items():
        library.impl(name, kernel, KEY)


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rms_norm(x, shape, weight, eps):
    wide, dims = _wide(x), tuple(range(-len(shape), 0))
    factor = torch.rsqrt(
        wide.pow(2).mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)
    )
    normed = wide * factor if weight is None else wide * factor * weight
    return normed.to(x.dtype).contiguous(), factor


def _rms_norm_backward(grad, x, shape, factor, weight, wanted):
    normed, grad, dims = _wide(x) * factor, _wide(grad), tuple(range(-len(shape), 0))
    scaled = grad if weight is None else grad * weight
    for_x = factor * (scaled - normed * (scaled * normed).mean(dims, keepdim=True))
    for_weight = (grad * normed).reshape(-1, *shape).sum(0).to(x.dtype) if wanted[1] else None
    return for_x.to(x.dtype) if wanted[0] else None, for_weight


def _grouped_mm(left, *args):
    if TYPE != "cuda":
        raise NotImplementedError("Could not run 'aten::_grouped_mm' with arguments from the 'npu' backend.")
    if left.dtype != torch.bfloat16:
        timeline.wait("_grouped_mm")  # without a kernel for the dtype, torch reads the offsets on the host
    return launch("_grouped_mm", aten._grouped_mm.default, (left, *args))


def _probabilities(query, key, bias, dropout, is_causal, scale, seed):
    """Those of the softmax, and the factors by which dropout multiplies them."""
    scores = _wide(query) @ _for_each_head(key, query).mT * scale
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    kept = 1.0
    if dropout:
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
        kept = (draws >= dropout) / (1 - dropout)
    return aten._safe_softmax(scores, -1), kept


def _for_each_head(tensor, query):
    return _wide(tensor).repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _heads_inside(tensor, dtype):
    return tensor.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attend(generator, query, key, value, bias, dropout, is_causal, scale):
    seed = torch.zeros((), dtype=torch.long)
    if dropout:
        with drawing_from(generator):
            seed.random_()
    weights, kept = _probabilities(query, key, bias, dropout, is_causal, scale, seed)
    output = (weights * kept) @ _for_each_head(value, query)
    return _heads_inside(output, query.dtype), torch.full(query.shape[:3], math.nan), seed


def _attend_backward(grad, query, key, value, bias, dropout, is_causal, scale, seed, for_bias):
    weights, kept = _probabilities(query, key, bias, dropout, is_causal, scale, seed)
    for_weights = _wide(grad) @ _for_each_head(value, query).mT * kept
    for_scores = weights * (for_weights - (for_weights * weights).sum(-1, keepdim=True))
    grads = (
        for_scores @ _for_each_head(key, query) * scale,
        (for_scores.mT @ _wide(query) * scale).unflatten(1, (key.shape[1], -1)).sum(2),
        ((weights * kept).mT @ _wide(grad)).unflatten(1, (value.shape[1], -1)).sum(2),
    )
    return *(_heads_inside(each, query.dtype) for each in grads), for_scores.to(
        bias.dtype
    ) if for_bias else None


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _forward(kernel, query, key, value, bias, dropout, is_causal, scale):
    attend = functools.partial(_attend, generators[query.device.index])
    return launch(
        f"attention:{kernel}", attend, (query, key, value, bias, dropout, is_causal, _scale(query, scale))
    )


def _backward(kernel, tensors, bias, dropout, is_causal, scale, seed, for_bias=False):
    args = (*tensors, bias, dropout, is_causal, _scale(tensors[1], scale), seed, for_bias)
    return launch(f"attention_backward:{kernel}", _attend_backward, args)


def _like_flash(query, key, output, sums, seed):
    lengths = query.shape[2], key.shape[2]
    return output, sums, None, None, *lengths, seed, seed.new_empty(()), query.new_empty(0)


def _flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    return _like_flash(query, key, *_forward("flash", query, key, value, None, dropout, is_causal, scale))


def _flash_backward(*args, scale=None):
    *_, dropout, is_causal, seed, _ = args
    return _backward("flash", args[:4], None, dropout, is_causal, scale, seed)[:3]


def _efficient(query, key, value, bias, keeps_sums, dropout=0.0, is_causal=False, *, scale=None):
    output, sums, seed = _forward("efficient", query, key, value, bias, dropout, is_causal, scale)
    return output, sums, seed, seed.new_empty(())


def _efficient_backward(*args, scale=None):
    bias, _, _, seed, _, dropout, wanted, *is_causal = args[4:]
    return _backward("efficient", args[:4], bias, dropout, any(is_causal), scale, seed, wanted[3])


def _vendors(query, key, value, bias=None, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    return _like_flash(query, key, *_forward("fused", query, key, value, bias, dropout, is_causal, scale))


def _vendors_backward(*args, scale=None):
    bias, wanted, *_, dropout, is_causal, seed, _ = args[4:]
    return _backward("fused", args[:4], bias, dropout, is_causal, scale, seed, wanted[3])
