"""What torch_npu's products do with quantized weights on the A2 and the A3, and what they refuse."""

import torch

_HALVES, _LONGEST = (torch.float16, torch.bfloat16), 65535


def require(condition, name, what):
    if not condition:
        raise RuntimeError(f"call aclnn{name} failed, detail: {what}")


def packed(weight):
    """Eight neighbours in the last dim share an int32, the first in its lowest bits."""
    name = "ConvertWeightToINT4Pack"
    require(weight.dtype == torch.int32 and weight.ndim == 2 and weight.is_contiguous(), name, "the weight")
    require(weight.numel() and weight.shape[1] % 8 == 0, name, "the last dim must be a multiple of 8")
    require(weight.min() >= -8 and weight.max() <= 7, name, "values beyond int4")
    return ((weight.long().unflatten(1, (-1, 8)) & 15) << torch.arange(0, 32, 4)).sum(2).int()


def product(x, weight, scale, offset, group):
    name = "WeightQuantBatchMatmulV2"
    require(x.ndim == weight.ndim == 2, name, "dims")
    require(group == 0 or (32 <= group < len(weight) and group % 32 == 0), name, "antiquant_group_size")
    values = _values(name, x, weight, scale, offset, group or len(weight))
    return (x.float() @ values.float()).to(x.dtype)


def experts(x, weight, scale, offset):
    name = "GroupedMatmulV4"
    require(x.ndim == 2 and weight.ndim == 3 and len(weight) <= 1024, name, "dims, or too many groups")
    if scale.ndim == 2:
        scale, offset = scale[:, None], offset[:, None]
    else:
        require(weight.dtype == torch.int32, name, "int8 has one scale for each channel")
        require(weight.shape[1] % scale.shape[1] == 0, name, "the groups must divide k")
    return _values(name, x, weight, scale, offset, weight.shape[1] // scale.shape[1])


def _values(name, x, weight, scale, offset, group):
    given = [each for each in (scale, offset) if each is not None]
    require(x.dtype in _HALVES and all(each.dtype == x.dtype for each in given), name, "dtypes")
    require(weight.dtype in (torch.int8, torch.int32), name, "the weight's dtype")
    require(
        all(each.numel() and each.is_contiguous() for each in (x, weight, *given)), name, "empty or strided"
    )
    if weight.dtype == torch.int32:
        weight = torch.stack([weight << 28 - shift >> 28 for shift in range(0, 32, 4)], -1).flatten(-2)
    *stack, k, n = weight.shape
    require(x.shape[1] == k and max(k, n) <= _LONGEST, name, "k and n")
    require(all(each.shape == (*stack, -(-k // group), n) for each in given), name, "the scales' shape")
    scale, *offsets = (each.repeat_interleave(group, -2)[..., :k, :] for each in given)
    return sum(offsets, weight.to(x.dtype)) * scale
