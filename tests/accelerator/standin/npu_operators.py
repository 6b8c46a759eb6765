"""torch_npu's own operators. Each is a function of CPU tensors, and one launch on the device."""

import itertools

import torch

from tests.accelerator.standin import npu_quantized
from tests.accelerator.standin.launching import launch
from tests.accelerator.standin.memory import KEY
from tests.accelerator.standin.npu_quantized import require as _require

_library = torch.library.Library("npu", "FRAGMENT")
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def operator(schema):
    """Defines `torch.ops.npu.<name>` and `torch_npu.<name>`. Give the function the schema's defaults."""

    def define(function):
        name = _library.define(schema)
        _library.impl(name, lambda *args, **kwargs: launch(name, function, args, kwargs), KEY)
        _library.impl(name, function, "Meta")
        return function

    return define


def _backward(name, tensors):
    """Registers a function of the first result's gradient and the operator's arguments, as one launch."""

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:tensors])
        ctx.rest = inputs[tensors:]
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[1:])

    def register(function):
        def compute(rest, *narrow):
            found = function(*(each.float() for each in narrow), *rest)
            return [each.to(like.dtype).contiguous() for each, like in zip(found, narrow[1:], strict=True)]

        def backward(ctx, gradient, *_):
            found = launch(f"{name}_backward", compute, (ctx.rest, gradient, *ctx.saved_tensors))
            return *found, *[None] * (len(ctx.needs_input_grad) - tensors)

        torch.library.register_autograd(f"npu::{name}", backward, setup_context=save, lib=_library)

    return register


def _turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def _normed(x, gamma, epsilon):
    factor = torch.rsqrt(x.float().pow(2).mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon)
    return (x * factor * gamma).to(x.dtype).contiguous(), factor


@operator("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x, gamma, epsilon=1e-6):
    _require(2 <= x.ndim <= 8 and x.shape[-gamma.ndim :] == gamma.shape, "RmsNorm", "shapes")
    _require(x.dtype in _FLOATS and gamma.dtype in (x.dtype, torch.float32), "RmsNorm", "dtypes")
    return _normed(x, gamma, epsilon)


@operator(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    """It has no backward."""
    _require(x1.numel() and x1.ndim <= 8, "AddRmsNorm", "an empty tensor, or too many dims")
    _require(x1.shape == x2.shape and x1.shape[-gamma.ndim :] == gamma.shape, "AddRmsNorm", "shapes")
    _require(x1.dtype == x2.dtype == gamma.dtype in _FLOATS, "AddRmsNorm", "dtypes")
    return *_normed(x1 + x2, gamma, epsilon), (x1 + x2).contiguous()


@operator("npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor")
def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    """Angles of another dtype are rounded to that of `x`."""
    name = "RotaryPositionEmbedding"
    _require(rotary_mode == "half" and x.ndim == r1.ndim == 4 and r1.shape == r2.shape, name, "mode or dims")
    _require(x.dtype in _FLOATS and x.shape[3] < 896 and x.shape[3] % 2 == 0, name, "dtype or head size")

    def is_layout(batch, heads):
        """The angles may be shared by the heads, or by the heads and the batch."""
        shared = {dim for dim in range(4) if r1.shape[dim] != x.shape[dim]}
        is_broadcast = shared <= {batch, heads} and all(r1.shape[dim] == 1 for dim in shared)
        is_listed = batch not in shared or r1.shape[heads] == 1
        return is_broadcast and is_listed and x.shape[batch] < 1000 and x.shape[heads] < 1000

    _require(is_layout(0, 1) or is_layout(0, 2) or is_layout(1, 2), name, "not BNSD, BSND or SBND")
    result = x.float() * r1.to(x.dtype) + _turned(x.float()) * r2.to(x.dtype)
    return result.to(x.dtype).contiguous()


@operator("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def npu_swiglu(x, dim=-1):
    _require(x.numel() and x.is_contiguous(), "SwiGlu", "an empty or strided tensor")
    _require(x.dtype in _FLOATS and x.ndim <= 8 and x.shape[dim] % 2 == 0, "SwiGlu", "dtype or shape")
    gate, up = x.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


@operator("npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor")
def npu_convert_weight_to_int4pack(weight, inner_k_tiles=0):
    return npu_quantized.packed(weight)


@operator(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
    "Tensor? antiquant_offset=None, *, int antiquant_group_size=0) -> Tensor"
)
def npu_weight_quant_batchmatmul(x, weight, scale, offset=None, *, antiquant_group_size=0):
    return npu_quantized.product(x, weight, scale, offset, antiquant_group_size)


@operator(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? antiquant_scale=None, "
    "Tensor[]? antiquant_offset=None, Tensor? group_list=None, int? split_item=0, int? group_type=None, "
    "int? group_list_type=0) -> Tensor[]"
)
def npu_grouped_matmul(
    x,
    weight,
    *,
    antiquant_scale=None,
    antiquant_offset=None,
    group_list=None,
    split_item=0,
    group_type=None,
    group_list_type=0,
):
    is_known = split_item in (2, 3) and group_type in (0, 2) and group_list.dtype == torch.int64
    _require(is_known, "GroupedMatmulV4", "one result, groups along m or k, and an int64 group_list")
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    spans = [slice(*each) for each in itertools.pairwise([0, *ends])]
    if antiquant_scale:
        _require(group_type == 0 and antiquant_offset, "GroupedMatmulV4", "groups along m, and offsets")
        # While a graph is recorded, every operand is zero.
        _require(ends[-1] in (0, len(x[0])), "GroupedMatmulV4", "the last group must end with x")
        weight = [npu_quantized.experts(x[0], weight[0], antiquant_scale[0], antiquant_offset[0])]
    if group_type == 0:
        result = x[0].new_full((len(x[0]), weight[0].shape[2]), torch.nan)
        for span, matrix in zip(spans, weight[0], strict=True):
            result[span] = x[0][span] @ matrix
        return [result]
    _require(x[0].T.is_contiguous(), "GroupedMatmulV4", "x must be transposed when k is grouped")
    return [torch.stack([x[0][:, span] @ weight[0][span] for span in spans])]


@operator(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, *, str? cache_mode='PA_NZ') -> ()"
)
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    name, tensors = "ScatterPaKvCache", (key, value, key_cache, value_cache)
    _require(cache_mode in (None, "Norm"), name, "PA_NZ needs caches in the NZ format")
    _require(all(each.is_contiguous() for each in (*tensors, slot_mapping)), name, "a strided tensor")
    _require(len({each.dtype for each in tensors}) == 1, name, "dtypes")
    _require(
        [each.ndim for each in tensors] == [3, 3, 4, 4] and key.shape[:2] == value.shape[:2], name, "shapes"
    )
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.flatten(0, 1)[slot_mapping] = new


@operator(
    "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None, "
    "int[]? actual_seq_lengths_kv=None, Tensor? block_table=None, int num_heads=1, float scale=1.0, "
    "str input_layout='BSH', int num_key_value_heads=0, int block_size=0) -> (Tensor, Tensor)"
)
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
    block_size=0,
):
    """Only one new token for each request, over pages."""
    name, kv_heads = "FusedInferAttentionScore", num_key_value_heads or num_heads
    _require(input_layout == "BSH" and query.shape[1] == 1, name, "the stand-in has only BSH decoding")
    _require(query.dtype == key.dtype == value.dtype in _FLOATS[1:], name, "dtypes")
    _require(num_heads % kv_heads == 0 and num_heads // kv_heads <= 64, name, "heads")
    _require(block_table.dtype == torch.int32 and block_table.ndim == 2, name, "block_table")
    _require(block_size == key.shape[1] <= 512 and block_size % 16 == 0, name, "block_size")
    _require(actual_seq_lengths_kv is not None, name, "pages need actual_seq_lengths_kv")
    places = torch.arange(block_table.shape[1] * block_size, device=query.device)
    hidden = (places >= torch.tensor(actual_seq_lengths_kv, device=query.device)[:, None])[:, None, None]
    if atten_mask is not None:
        _require(atten_mask.is_contiguous() and atten_mask.shape[-1] >= len(places), name, "atten_mask")
        hidden = hidden | atten_mask[..., : len(places)]
    keys, values = (
        pages[block_table].flatten(1, 2).unflatten(2, (kv_heads, -1)).transpose(1, 2).float()
        for pages in (key, value)
    )
    rows = query.reshape(len(query), kv_heads, num_heads // kv_heads, -1).float()
    attended = (rows @ keys.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ values
    return attended.reshape(query.shape).to(query.dtype), query.new_zeros(1, dtype=torch.float32)


@operator("npu_fusion_attention(Tensor query, Tensor key, Tensor value) -> Tensor")
def npu_fusion_attention(query, key, value):
    raise NotImplementedError("transformers imports this, and the stand-in has no more than its name")


@_backward("npu_rms_norm", 2)
def _(gradient, x, gamma, epsilon):
    normed, factor = _normed(x, torch.ones_like(gamma), epsilon)
    scaled = gradient * gamma
    along = (scaled * normed).mean(tuple(range(-gamma.ndim, 0)), keepdim=True)
    return factor * (scaled - normed * along), (gradient * normed).sum_to_size(gamma.shape)


@_backward("npu_rotary_mul", 3)
def _(gradient, x, r1, r2, _):
    of_angles = ((gradient * each).sum_to_size(r1.shape) for each in (x, _turned(x)))
    return gradient * r1 - _turned(gradient * r2), *of_angles
