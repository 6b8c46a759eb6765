"""Gives quantized weights their kernels, if every rank can run Triton."""

from __future__ import annotations

from collections.abc import Sequence

from meshwright.backends.cuda.support import can_run_triton
from meshwright.backends.quantized_checks import FLOATS, adopt_checked
from meshwright.distributed.world import World
from meshwright.quantization.packed import Packed
from meshwright.quantization.weight import QuantizedWeight


def adopt(weights: Sequence[QuantizedWeight], world: World) -> None:
    if not all(vote for (vote,) in world.numbers(can_run_triton(world.device))):
        return
    # Triton is slow to import.
    from meshwright.backends.cuda.quantized.packed import TritonPacked, counts_for_each_kernel

    def convert(weight: QuantizedWeight) -> Packed | None:
        if weight.dtype not in FLOATS:
            return None
        return weight.packed.as_kind(TritonPacked, dtype=weight.dtype, is_stack=weight.ndim == 3)

    def counts(weight: QuantizedWeight) -> Sequence[int]:
        return counts_for_each_kernel(weight.packed.experts, weight.ndim == 3)

    adopt_checked("quantized product", weights, world, convert, counts)
