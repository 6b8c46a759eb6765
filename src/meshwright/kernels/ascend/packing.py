"""Real tensors into and out of Ascend's private formats. Values keep their bits, and padding is zero."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshwright.devices.ascend import layouts
from meshwright.devices.ascend.layouts import BLOCK, FRACTAL_Z, NZ
from meshwright.errors import MeshwrightError
from meshwright.sharding.op import name_of


def pack(tensor: torch.Tensor, format: str, origin: str | None = None) -> torch.Tensor:
    """A new contiguous tensor of the stored shape. `origin` is the order of the dims, as in "NHWC"."""
    dtype = name_of(tensor.dtype)
    stored, columns = layouts.stored_shape(tensor.shape, dtype, format, origin), layouts.c0(dtype)
    if format == NZ:
        matrices = tensor.reshape(layouts.as_matrices(tensor.shape))
        blocked = _in_blocks(_in_blocks(matrices, -1, columns), -3, BLOCK).movedim(-2, -4)
    else:
        n_c_d_h_w = _as_volumes(tensor, layouts.dim_names(tensor.ndim, format, origin))
        blocked = _in_blocks(n_c_d_h_w, 1, columns).permute(0, 3, 1, 4, 5, 2)  # n d c1 h w c0
        if format == FRACTAL_Z:
            blocked = _in_blocks(blocked.movedim(0, -2), -2, BLOCK)
    return blocked.clone(memory_format=torch.contiguous_format).view(stored)


def unpack(
    packed: torch.Tensor, shape: Sequence[int], format: str, origin: str | None = None
) -> torch.Tensor:
    """The inverse of `pack`, for a tensor that had `shape`."""
    dtype = name_of(packed.dtype)
    stored, columns = layouts.stored_shape(shape, dtype, format, origin), layouts.c0(dtype)
    if tuple(packed.shape) != stored:
        raise MeshwrightError(
            f"A {dtype} tensor of shape {list(shape)} has the shape {list(stored)} in {format}, and this one "
            f"has {list(packed.shape)}. Check the shape, the dtype and the format."
        )
    if format == NZ:
        rows, width = layouts.as_matrices(shape)[-2:]
        plain = packed.movedim(-4, -2).flatten(-2).flatten(-3, -2)[..., :rows, :width]
    else:
        names = layouts.dim_names(len(shape), format, origin)
        n, c, d, h, w = (dict(zip(names, shape, strict=False)).get(name, 1) for name in "NCDHW")
        c1 = layouts.blocks(c, columns)
        if format == FRACTAL_Z:
            packed = packed.flatten(1, 2)[:, :n].movedim(1, 0)
        n_c_d_h_w = packed.reshape(n, d, c1, h, w, columns).permute(0, 2, 5, 1, 3, 4).flatten(1, 2)[:, :c]
        plain = n_c_d_h_w.permute(["NCDHW".index(name) for name in _with_depth(names)])
    return plain.clone(memory_format=torch.contiguous_format).view(tuple(shape))


def _with_depth(names: str) -> str:
    return names if "D" in names else names + "D"


def _as_volumes(tensor: torch.Tensor, names: str) -> torch.Tensor:
    tensor = tensor if "D" in names else tensor.unsqueeze(-1)
    return tensor.permute([_with_depth(names).index(name) for name in "NCDHW"])


def _in_blocks(tensor: torch.Tensor, dim: int, block: int) -> torch.Tensor:
    """Pads a dim to whole blocks, and makes two of it: the block, and the place in it."""
    shape, count = list(tensor.shape), layouts.blocks(tensor.shape[dim], block)
    shape[dim] = count * block - shape[dim]
    padded = torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor
    return torch.unflatten(padded, dim, (count, block))
