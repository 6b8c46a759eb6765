"""Copies between the host and a device."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class Transfers:
    """Plain copies, each of which waits for all that the device has been given."""

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def to_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy of the present values. Calling the result waits for that copy alone."""
        copy = tensor.detach().to("cpu", copy=True)
        return lambda: copy


class NonBlockingTransfers(Transfers):
    """Copies through page-locked memory, which take their turn on the device while the host goes on."""

    def to_device(self, tensor: Tensor, device: torch.device) -> Tensor:
        if not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided:
            return tensor.to(device)
        # Even a pinned tensor is copied first, since its owner may fill it again at once.
        return _page_locked_like(tensor).copy_(tensor).to(device, non_blocking=True)

    def to_host(self, tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.is_cpu:
            return super().to_host(tensor)
        copy = _page_locked_like(tensor).copy_(tensor.detach(), non_blocking=True)
        module = torch.get_device_module(tensor.device)
        copied = module.Event()
        copied.record(module.current_stream(tensor.device))

        def wait() -> Tensor:
            copied.synchronize()
            return copy.clone()  # page-locked memory is scarce, and the caller may keep this

        return wait


def _page_locked_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


BLOCKING, NON_BLOCKING = Transfers(), NonBlockingTransfers()
