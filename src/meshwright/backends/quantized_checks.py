"""Makes the kernels of quantized weights fail safe: they are compared with the plain methods after loading.

A kernel runs on a whole weight, so that it takes the path that it will take later. Only the last rows are
compared, and their product is formed on the host, where no setting of the device's can make it less exact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from meshwright.backends.kernel_checks import KernelChecks, raised
from meshwright.backends.kernel_comparison import trial
from meshwright.distributed.world import World
from meshwright.quantization.packed import TILE, Packed, by_expert
from meshwright.quantization.weight import QuantizedWeight
from meshwright.torch_compat import is_in_dual_level, is_observed

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_COMPARED_TILES = 5
_Path: TypeAlias = tuple[str, Callable[[], Tensor], Tensor]
"""Its name, how to get its result, and what that should be."""


def adopt_checked(
    name: str,
    weights: Sequence[QuantizedWeight],
    world: World,
    convert: Callable[[QuantizedWeight], Packed | None],
    counts: Callable[[QuantizedWeight], Sequence[int]],
) -> None:
    """On all ranks or on none. Every rank must call this.

    `convert` gives None for a weight that keeps the plain methods. Inputs with `counts` rows must take every
    path through the kernels.
    """
    checks, passed = KernelChecks(), set[Hashable]()
    for weight in weights:
        if fault := _adopt(weight, convert, counts, passed):
            checks.failures[name] = fault
            break
    checks.agree(world)
    for weight in weights if checks.failures else ():
        weight.packed = weight.packed.plain()


def can_bypass_torch() -> bool:
    """A kernel that torch does not see would drop a tangent, and leave a tracer none the wiser."""
    return not (is_observed() or is_in_dual_level())


def _adopt(
    weight: QuantizedWeight,
    convert: Callable[[QuantizedWeight], Packed | None],
    counts: Callable[[QuantizedWeight], Sequence[int]],
    passed: set[Hashable],
) -> str:
    """What is wrong, if anything. Weights that are alike share one trial."""
    try:
        if (fast := convert(weight)) is None:
            return ""
        shapes = tuple((name, each.shape) for name, each in fast.tensors.items())
        if (kind := (fast.encoding, weight.shape, weight.dtype, shapes)) not in passed:
            for path, run, wanted in _paths(weight, fast, counts(weight)):
                if fault := trial(lambda own, _: [own], lambda _, other: [other], [run().cpu(), wanted]):
                    return f"in {path}, {fault}"
            passed.add(kind)
    except Exception as error:
        return raised(error)
    weight.packed = fast
    return ""


def _paths(weight: QuantizedWeight, fast: Packed, counts: Sequence[int]) -> Iterator[_Path]:
    plain, dtype, last = weight.packed.plain(), weight.dtype, fast.experts - 1
    rows = slice(max(0, -(-plain.rows // TILE) - _COMPARED_TILES) * TILE, plain.rows)
    values = {expert: plain.dequantize(expert, rows, torch.float32).cpu() for expert in {0, last}}
    generator = torch.Generator("cpu").manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    def compared(method: Callable[..., Tensor], *tensors: Tensor) -> Callable[[], Tensor]:
        return lambda: method(*(each.to(fast.device) for each in tensors))[:, rows]

    for each in FLOATS:
        yield "dequantizing", functools.partial(fast.dequantize, last, rows, each), values[last].to(each)
    if weight.ndim == 2:
        ids = torch.arange(rows.start, rows.stop, device=fast.device).flip(0)
        yield "a lookup", functools.partial(fast.lookup, ids, dtype), values[0].flip(0).to(dtype)
    for count in counts:
        x, path = noise(count, plain.columns), f"a product with {count} rows"
        if weight.ndim == 2:
            wanted = x.float() @ values[0].T
            bias = noise(plain.rows) * wanted.abs().mean()  # a larger one would hide the product
            yield path, compared(fast.multiply, x, bias), (wanted + bias[rows]).to(dtype)
        else:
            ends = torch.tensor([count // 3] * last + [count - count // 4], dtype=torch.int32, device="cpu")
            wanted = x.new_zeros(count, len(values[0]))
            for expert, own in by_expert(ends):
                wanted[own] = x[own].float() @ values[expert].T
            yield path, compared(fast.multiply_grouped, x, ends), wanted
