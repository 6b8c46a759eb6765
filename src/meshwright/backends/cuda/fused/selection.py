"""Which chains get a Triton kernel.

A Triton launch costs the host about as much as two or three of torch's, and an autograd function written in
Python costs more. So training fuses only chains that are longer than that, or whose tensors are large.
"""

from __future__ import annotations

from torch import Tensor

from meshwright.backends.cuda.fused import gate, loss, norm, rotary, rows
from meshwright.backends.fusion.activations import Gate
from meshwright.backends.fusion.norms import Norm
from meshwright.backends.fusion.passes import Kernels
from meshwright.backends.fusion.rotary import Rotation
from meshwright.backends.kernel_checks import Kernel
from meshwright.sharding.op import Value

FEWEST_ELEMENTS = 1 << 22
"""From here on, the passes over memory that a short chain saves are worth the host's time."""


def kernels_for(train: bool) -> Kernels:
    def for_norm(found: Norm) -> Kernel | None:
        if not _suits(found.x, norm.WIDEST) or (found.is_one_operator and (train or not found.residual)):
            return None
        return _TRAINING_NORM if train else _NORM

    def for_rotation(found: Rotation) -> Kernel | None:
        return (_TRAINING_ROTARY if train else _ROTARY) if _suits(found.x, rotary.WIDEST) else None

    def for_gate(found: Gate) -> Kernel | None:
        return (_TRAINING_GATE if train else _GATE) if _suits(found.gate, gate.WIDEST) else None

    return Kernels(for_norm, for_rotation, for_gate, _LOSS if train else None)


def _suits(x: Value, widest: int) -> bool:
    return x.ndim <= rows.MOST_DIMS and isinstance(width := x.shape[-1], int) and 0 < width <= widest


def _fits(x: Tensor, *_: object) -> bool:
    return rows.fits(x)


def _is_large(x: Tensor, *_: object) -> bool:
    return x.numel() >= FEWEST_ELEMENTS and rows.fits(x)


def _can_rotate(cos: Tensor, sin: Tensor, _: object, *inputs: Tensor) -> bool:
    return all(map(rows.fits, inputs))


def _has_fixed_angles(cos: Tensor, sin: Tensor, _: object, *inputs: Tensor) -> bool:
    return not (cos.requires_grad or sin.requires_grad) and all(map(rows.fits, inputs))


_NORM = Kernel("fused norm", norm.norm, takes_any_values=True, accepts=_fits)
_ROTARY = Kernel("rotary embedding", rotary.rotate, takes_any_values=True, accepts=_can_rotate)
_GATE = Kernel("gated activation", gate.gated, takes_any_values=True, accepts=_fits)
_TRAINING_NORM = Kernel(_NORM.name, norm.differentiable_rms_norm, takes_any_values=True, accepts=_fits)
_TRAINING_ROTARY = Kernel(
    _ROTARY.name, rotary.differentiable_rotate, takes_any_values=True, accepts=_has_fixed_angles
)
_TRAINING_GATE = Kernel(_GATE.name, gate.differentiable_gated, takes_any_values=True, accepts=_is_large)
_LOSS = Kernel("cross entropy", loss.cross_entropy, accepts=_is_large, trial_rows=256)
