"""Which weights the private format mode keeps in Ascend's FRACTAL_NZ."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from meshwright.devices.ascend.formats import NZ_DTYPES
from meshwright.sharding.op import Op, Value

FACTORS = {
    "aten.linear": ("input", "weight", "bias"),
    "aten.addmm": ("mat1", "mat2", "self"),
    "aten.mm": ("self", "mat2", ""),
    "aten.bmm": ("self", "mat2", ""),
    "aten.matmul": ("self", "other", ""),
}
"""The names of a matrix product's left factor, its right one, and its bias."""


def kept_as_nz(ops: Iterable[Op], parameters: Collection[str]) -> frozenset[str]:
    """The matrices that only ever multiply from the right. Any other use would convert them on each call."""
    origins = {name: name for name in parameters}
    factors, others = set[str](), set[str]()
    for op in ops:
        if op.annotation:
            if op.inputs[0].name in origins:
                origins[op.results[0].name] = origins[op.inputs[0].name]
            continue
        right = FACTORS[op.kind][1] if op.kind in FACTORS else ""
        weight = op.get(right)
        is_matrix = isinstance(weight, Value) and weight.ndim == 2 and weight.dtype in NZ_DTYPES
        if is_matrix and weight.name in origins:
            factors.add(origins[weight.name])
            op = op.with_args(**{right: None})
        others.update(origins[value.name] for value in op.inputs if value.name in origins)
    return frozenset(factors - others)
