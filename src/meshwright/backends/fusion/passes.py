"""The passes that fuse, for a backend's list."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from meshwright.backends.base import Pass
from meshwright.backends.fusion.activations import Gate, fuse_gates, fuse_gelus
from meshwright.backends.fusion.chains import Chains, with_chains_replaced
from meshwright.backends.fusion.losses import fuse_cross_entropies
from meshwright.backends.fusion.merge_linears import lay_side_by_side, with_merged_linears
from meshwright.backends.fusion.norms import Norm, fuse_norms
from meshwright.backends.fusion.residuals import adding_after_sums
from meshwright.backends.fusion.rotary import Rotation, fuse_rotations
from meshwright.backends.kernel_checks import Kernel


@dataclass(frozen=True)
class Kernels:
    """What a device has for each kind of chain. None leaves a chain as it is."""

    norm: Callable[[Norm], Kernel | None]
    rotation: Callable[[Rotation], Kernel | None] = lambda _: None
    gate: Callable[[Gate], Kernel | None] = lambda _: None
    cross_entropy: Kernel | None = None


def fusing(
    kernels_for: Callable[[bool], Kernels], suits: Callable[[torch.device], bool] | None = None
) -> Pass:
    """`kernels_for` is told whether the program trains."""

    def find(chains: Chains) -> None:
        kernels = kernels_for(chains.context.whole.train)
        fuse_norms(chains, kernels.norm)
        fuse_rotations(chains, kernels.rotation)
        fuse_gates(chains, kernels.gate)
        fuse_gelus(chains)
        if kernels.cross_entropy:
            fuse_cross_entropies(chains, kernels.cross_entropy)

    return Pass(
        lambda graph, context: with_chains_replaced(graph, context, find),
        suits=(lambda _, device: suits(device)) if suits else None,
        is_opaque=True,
        is_checked=True,
    )


MERGE_LINEARS = Pass(with_merged_linears, is_opaque=True, is_checked=True, arrange_weights=lay_side_by_side)
ADD_AFTER_SUMS = Pass(
    lambda graph, context: graph if context.whole.train else adding_after_sums(graph, context.whole.written)
)
