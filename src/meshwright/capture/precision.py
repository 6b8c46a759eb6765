"""`precision="bf16-mixed"`: autocast, and embeddings that are looked up in bfloat16 too.

Autocast alone would leave the embeddings, and with them every residual sum, in float32.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshwright.capture.autocast import autocast_dtype, switch_of
from meshwright.errors import PlanError

MIXED = "bf16-mixed"


class NarrowEmbeddings(TorchFunctionMode):
    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._switch = switch_of(device_type)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not torch.nn.functional.embedding or args[1].dtype != torch.float32:
            return function(*args, **kwargs)
        dtype = autocast_dtype(self._switch) or torch.float32
        if kwargs.get("sparse") or kwargs.get("max_norm") is not None:  # these need the table itself
            return function(*args, **kwargs).to(dtype)
        return function(args[0], args[1].to(dtype), *args[2:], **kwargs)


@contextlib.contextmanager
def on_one_device(precision: str | None) -> Iterator[None]:
    """Gives a model that is not split, on the CPU, that precision."""
    with contextlib.ExitStack() as stack:
        if precision:
            stack.enter_context(torch.autocast("cpu", torch.bfloat16))
            stack.enter_context(NarrowEmbeddings("cpu"))
        yield


def require_float32(module: torch.nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise PlanError(
                f"precision={MIXED!r} trains float32 weights, and {name} is {parameter.dtype}. Call "
                "model.float() first, or leave out dtype=."
            )
