"""Where Triton's kernels can run."""

import functools

import torch

_OLDEST_GPU = (8, 0)
"""Triton supports no older one, and none of them has bfloat16."""


@functools.cache
def can_run_triton(device: torch.device) -> bool:
    """CUDA builds of torch bring Triton along on Linux. Its interpreter needs no GPU."""
    try:
        from triton import knobs
    except Exception:  # a broken installation raises all sorts
        return False
    if knobs.runtime.interpret:
        return True
    return torch.cuda.is_available() and torch.cuda.get_device_capability(device) >= _OLDEST_GPU
