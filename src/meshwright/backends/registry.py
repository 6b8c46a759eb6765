"""The backend of each kind of device."""

import functools
import importlib

import torch

from meshwright.backends.base import Backend
from meshwright.backends.common_passes import GROW_CACHE

_HOMES = {"cpu": "cpu", "cuda": "cuda", "npu": "ascend"}
_GENERIC = Backend((GROW_CACHE,))


@functools.cache
def backend_for(device: torch.device, compiles: bool = False) -> Backend:
    """With `compiles`, Inductor takes the place of the device's own passes."""
    backend = _GENERIC
    if device.type in _HOMES:
        backend = importlib.import_module(f"meshwright.backends.{_HOMES[device.type]}.backend").BACKEND
    if compiles:
        from meshwright.backends.inductor.backend import compiling

        return compiling(backend)
    return backend
