"""Norms from torch's own operator, for a device that has no kernels of ours."""

from __future__ import annotations

import torch
from torch import Tensor

from meshwright.backends.fusion.norms import Norm, NormForm
from meshwright.backends.fusion.passes import Kernels
from meshwright.backends.kernel_checks import Kernel


def _rms_norm(x: Tensor, _: None, weight: Tensor | None, __: None, form: NormForm) -> list[Tensor]:
    wide = x.to(torch.promote_types(x.dtype, form.normed))
    result = torch.rms_norm(wide, x.shape[-1:], None, form.eps).to(form.normed)
    if weight is not None:
        result = (result * (weight.float() + form.offset if form.offset else weight)).to(form.scaled)
    return [result.to(form.result)]


_RMS_NORM = Kernel("RMS norm", _rms_norm, accepts=lambda x, *_: x.numel() > 0)


def _norm(norm: Norm) -> Kernel | None:
    return None if norm.residual or norm.is_one_operator else _RMS_NORM


KERNELS = Kernels(_norm)
