"""Compares a kernel with the plain operators, on one rank, and leaves the inputs as they were."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Function: TypeAlias = Callable[..., Sequence[Tensor]]

_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
"""Of a result's norm: a few roundings of the narrowest dtype, or in float32 a long sum in another order."""
_WORST_ELEMENT = 4
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def trial(
    fused: Function,
    plain: Function,
    tensors: Sequence[Tensor],
    writes: Sequence[int] = (),
    tolerance: float = 0.0,
    on_noise_too: bool = False,
) -> str:
    """How the two differ, if they do: in results, in what they write, or in the gradients that are needed."""
    needs_grad = [torch.is_grad_enabled() and each.requires_grad for each in tensors]
    # Whoever hooks saved tensors, as regathering does, must not see those of a trial.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        fault = _compare(fused, plain, tensors, needs_grad, writes, tolerance)
        if on_noise_too and not fault:
            noise = [_noise(t, salt) if t.is_floating_point() else t for salt, t in enumerate(tensors)]
            fault = _compare(fused, plain, noise, needs_grad, writes, tolerance)
    return fault


def _compare(
    fused: Function,
    plain: Function,
    tensors: Sequence[Tensor],
    needs_grad: Sequence[bool],
    writes: Sequence[int],
    tolerance: float,
) -> str:
    wanted, found = (_outcome(function, tensors, needs_grad, writes) for function in (plain, fused))
    if wanted.keys() != found.keys():
        return f"it differs from the plain operators in having a {min(wanted.keys() ^ found.keys())}"
    dtypes = {each.dtype for each in (*tensors, *wanted.values())}
    tolerance = max(tolerance, *(_TOLERANCES.get(dtype, 1e-9) for dtype in dtypes))
    for what, reference in wanted.items():
        own = found[what]
        if (own.shape, own.dtype) != (reference.shape, reference.dtype):
            return (
                f"its {what} is {own.dtype} {list(own.shape)}, not {reference.dtype} {list(reference.shape)}"
            )
        if what.startswith("write") or not own.is_floating_point():
            bits = _BITS[own.element_size()]
            if not torch.equal(own.view(bits), reference.view(bits)):
                return f"its {what} differs from that of the plain operators"
        elif own.numel() and not (error := _relative_error(own, reference)) <= tolerance:
            return f"its {what} is off by {error:.2g} of its size, where {tolerance:.2g} is allowed"
    return ""


def _outcome(
    function: Function, tensors: Sequence[Tensor], needs_grad: Sequence[bool], writes: Sequence[int]
) -> dict[str, Tensor]:
    inputs = [each.clone() if at in writes else each for at, each in enumerate(tensors)]
    inputs = [
        each.detach().requires_grad_() if flag else each
        for each, flag in zip(inputs, needs_grad, strict=True)
    ]
    results = function(*inputs)
    outcome = {f"result {at}": each.detach() for at, each in enumerate(results)}
    outcome |= {f"write to input {at}": inputs[at] for at in writes}
    grad_inputs = [at for at, flag in enumerate(needs_grad) if flag]
    if grad_inputs and (ends := {at: each for at, each in enumerate(results) if each.requires_grad}):
        seeds = [_uniform(each, each.numel(), -1 - at).view(each.shape) for at, each in ends.items()]
        gradients = torch.autograd.grad(
            [*ends.values()], [inputs[at] for at in grad_inputs], seeds, allow_unused=True
        )
        outcome |= {
            f"gradient for input {at}": g
            for at, g in zip(grad_inputs, gradients, strict=True)
            if g is not None
        }
    return outcome


def _relative_error(own: Tensor, reference: Tensor) -> float:
    """Where the plain operators overflow, a kernel may do anything."""
    wide, ignored = torch.promote_types(own.dtype, torch.float32), ~reference.isfinite()
    reference = reference.to(wide).masked_fill(ignored, 0)
    error = (own.to(wide) - reference).masked_fill_(ignored, 0)
    largest = reference.abs().max().clamp(min=torch.finfo(own.dtype).tiny)
    error, reference = error.div_(largest), reference.div_(largest)
    overall = error.norm() / reference.norm().clamp(min=1)
    return float(torch.maximum(overall, error.abs().max() / _WORST_ELEMENT))


def _noise(like: Tensor, salt: int) -> Tensor:
    """With the same strides."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    return _uniform(like, extent, salt).as_strided(like.shape, like.stride())


def _uniform(like: Tensor, count: int, salt: int) -> Tensor:
    """Spread over (-1, 1) by a hash, which leaves the random generators alone."""
    steps = torch.arange(count, dtype=torch.float32, device=like.device)
    return steps.sin_().mul_(4375.85 + 137.3 * salt).add_(0.37).frac_().to(like.dtype)
