"""The shapes in which Ascend's private formats store a tensor: in blocks, padded with zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshwright.errors import MeshwrightError

BLOCK = 16
"""The rows of a block. A cut on a multiple of this adds no padding to a tensor of 16 or more bits."""

NZ, NC1HWC0, FRACTAL_Z, NDC1HWC0 = "FRACTAL_NZ", "NC1HWC0", "FRACTAL_Z", "NDC1HWC0"
PRIVATE_FORMATS = (NZ, NC1HWC0, FRACTAL_Z, NDC1HWC0)

_ORIGINS = {
    NC1HWC0: ("NCHW", "NHWC", "HWCN", "CHWN"),
    FRACTAL_Z: ("NCHW", "NHWC", "HWCN", "CHWN"),
    NDC1HWC0: ("NCDHW", "NDHWC", "DHWCN", "DHWNC", "NCHW", "NHWC", "HWCN"),
}
_WIDE = "float16 bfloat16 float32 float float64 int16 uint16 int32 uint32 int64 uint64 complex64 complex128"
_C0 = dict.fromkeys(_WIDE.split(), 16)
_C0 |= dict.fromkeys(("int8", "uint8", "bool", "float8_e4m3fn", "float8_e5m2"), 32)
_C0 |= {"int4": 64, "int2": 128, "uint2": 128, "uint1": 256}


def c0(dtype: str) -> int:
    """The columns of a block. 32-bit types have 16, as 16-bit ones do."""
    if dtype not in _C0:
        raise MeshwrightError(f"Ascend's private formats do not hold {dtype!r}. They hold {', '.join(_C0)}.")
    return _C0[dtype]


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def stored_shape(shape: Sequence[int], dtype: str, format: str, origin: str | None = None) -> tuple[int, ...]:
    """The shape in `format` of a tensor whose dims are in the order `origin` (by default NCHW or NCDHW)."""
    if any(size < 0 for size in shape):
        raise MeshwrightError(f"The shape {list(shape)} has a negative size. A stored shape needs all sizes.")
    if format == NZ:
        return nz_shape(shape, dtype)
    sizes, columns = dict(zip(dim_names(len(shape), format, origin), shape, strict=False)), c0(dtype)
    n, c1, d, h, w = sizes["N"], blocks(sizes["C"], columns), sizes.get("D", 1), sizes["H"], sizes["W"]
    if format == FRACTAL_Z:
        return (c1 * h * w, blocks(n, BLOCK), BLOCK, columns)
    return (n, c1, h, w, columns) if format == NC1HWC0 else (n, d, c1, h, w, columns)


def grouped_filter_shape(shape: Sequence[int], dtype: str, groups: int) -> tuple[int, ...]:
    """FRACTAL_Z for the NCHW filter of a convolution in groups, several of which may share a block."""
    n, c, h, w = shape
    columns, outputs = c0(dtype), n // groups
    merged = min(groups, math.lcm(columns // math.gcd(c, columns), BLOCK // math.gcd(outputs, BLOCK)))
    rows = blocks(groups, merged) * blocks(merged * c, columns) * h * w
    return (rows, blocks(merged * outputs, BLOCK), BLOCK, columns)


def nz_shape(shape: Sequence[int], dtype: str) -> tuple[int, ...]:
    """A vector counts as one column, as in torch_npu."""
    *batch, rows, columns = as_matrices(shape)
    return (*batch, blocks(columns, c0(dtype)), blocks(rows, BLOCK), BLOCK, c0(dtype))


def nz_elements(shape: Sequence[int], dtype: str) -> int:
    """With the padding."""
    return math.prod(nz_shape(shape, dtype))


def as_matrices(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape, *[1] * (2 - len(shape)))


def dim_names(ndim: int, format: str, origin: str | None) -> str:
    """A letter for each dim of a tensor that goes into one of the formats for convolutions."""
    if format not in _ORIGINS:
        raise MeshwrightError(f"{format!r} is not a private format. Use {', '.join(PRIVATE_FORMATS)}.")
    origin = origin or ("NCDHW" if format == NDC1HWC0 and ndim != 4 else "NCHW")
    if origin not in _ORIGINS[format]:
        raise MeshwrightError(f"{format} is not made from {origin!r}. Use {', '.join(_ORIGINS[format])}.")
    if ndim != len(origin):
        raise MeshwrightError(
            f"{format} is made from {origin}, and this tensor has {ndim} dims. Reshape it to {len(origin)}."
        )
    return origin
