"""The `forward` that a module was written with, also after it has been split."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from meshwright.capture.object_kinds import INTERNAL

OWN_FORWARD = f"{INTERNAL}_forward"
"""On a module whose `forward` we have replaced: the one that the instance had, or None for its class's."""
OWN_CLASS = f"{INTERNAL}_class"
"""On the class of a split model: the one that it derives from."""


def own_forward(module: torch.nn.Module) -> Callable[..., Any]:
    if OWN_FORWARD not in vars(module):
        return module.forward
    kind = getattr(type(module), OWN_CLASS, type(module))
    forward: Callable[..., Any] | None = vars(module)[OWN_FORWARD]
    return types.MethodType(kind.forward, module) if forward is None else forward
