"""Devices by name, also those whose vendor's package is not installed."""

from __future__ import annotations

from typing import Any

import torch


class AbsentDevice(str):
    """Stands for `torch.device("npu", 0)` where torch does not know the type.

    Teaching torch a type cannot be undone. This is a string so that torch's functions accept it as a device.
    """

    type: str
    index: Any

    def __new__(cls, name: str, index: int | None = None) -> AbsentDevice:
        self = super().__new__(cls, name if index is None else f"{name}:{index}")
        self.type, _, number = self.partition(":")
        self.index = int(number) if number else None
        return self


def is_known(device_type: str) -> bool:
    try:
        torch.device(device_type)
    except RuntimeError:
        return False
    return True


def device_of_type(device_type: str) -> Any:
    """The one that this process computes on, or else the first. Asking starts no device."""
    if device_type == "cpu":
        return torch.device("cpu")
    if not is_known(device_type):
        return AbsentDevice(device_type, 0)
    module: Any = getattr(torch, device_type, None)
    is_started = getattr(module, "is_initialized", bool)()
    return torch.device(device_type, module.current_device() if is_started else 0)


def type_of(device: torch.device | str | int) -> str:
    """Empty for a bare index, which means whatever accelerator there is."""
    return "" if isinstance(device, int) else str(device).partition(":")[0]
