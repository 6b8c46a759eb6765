"""An accelerator's autocast rules, applied to fakes that torch takes for CPU tensors.

The rules are torch's own, or the vendor's: their kernel for an operator is called by hand, and is told
meanwhile that the tensors are on its device.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.device_names import is_known
from meshwright.capture.fake_operators import CPU
from meshwright.capture.patching import replaced
from meshwright.capture.recorder import current_recorder
from meshwright.sharding.op import operator_name, overload_name
from meshwright.torch_compat import TorchDispatchMode, tree_map_only

_LENDER = "xpu"
"""Lends its switch and its rules to a type that torch does not know. They are the lists that torch publishes
for all accelerators, and torch_npu's (csrc/aten/AutoCastOps.cpp) follow them."""

# These have no rule, but are made of operators that do. A graph keeps them whole, so their inputs are cast.
_LOWER_PRECISION = (
    "linalg_matmul linalg_matrix_power matrix_power conv1d conv2d conv3d lstm gru rnn_tanh rnn_relu"
)
_FLOAT32 = (
    "cross_entropy_loss nll_loss_nd square arccos arcsin linalg_norm pairwise_distance trapezoid trapz "
    "special_softmax special_log_softmax special_logsumexp special_expm1 special_log1p special_erfinv "
    "cumulative_trapezoid sum_to_size mvlgamma"
)


class Autocast(TorchDispatchMode):
    def __init__(self, device_type: str, is_on_host: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device_type = switch_of(device_type)
        self._is_on_host = is_on_host
        self._dtype: torch.dtype | None = None

    @contextlib.contextmanager
    def during_call(self, on_host: bool) -> Iterator[None]:
        """Reads the switch, which the dispatcher hides from a mode. The CPU's applies to the host alone."""
        self._dtype = None if on_host else autocast_dtype(self.device_type)
        is_misapplied = not on_host and torch.is_autocast_enabled("cpu")
        try:
            with autocast_state("cpu", None) if is_misapplied else contextlib.nullcontext():
                yield
        finally:
            self._dtype = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._dtype is None or operator is torch.ops.prim.device.default:
            return operator(*args, **kwargs)
        if kernel := torch_compat.autocast_kernel(operator, self.device_type):
            with _OnDevice(torch.device(self.device_type, 0), self._is_on_host):
                return kernel(*args, **kwargs)
        if dtype := self._dtype_of_parts(operator):
            args, kwargs = tree_map_only(torch.Tensor, functools.partial(_cast, dtype), (args, kwargs))
        return operator(*args, **kwargs)

    def _dtype_of_parts(self, operator: Any) -> torch.dtype | None:
        if operator.namespace != "aten" or torch_compat.schema_of(operator).is_mutable:
            return None
        if operator_name(operator) in _LOWER_PRECISION.split():
            return self._dtype
        resizes = overload_name(operator) == "vec" and torch_compat.autocast_kernel(
            operator.overloadpacket.default, self.device_type
        )
        return torch.float32 if resizes or operator_name(operator) in _FLOAT32.split() else None


class _OnDevice(TorchDispatchMode):
    def __init__(self, device: torch.device, is_on_host: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._is_on_host = device, is_on_host

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return CPU if self._is_on_host(args[0]) else self._device
        return operator(*args, **kwargs or {})


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def switch_of(device_type: str) -> str:
    """The type under which torch keeps this one's autocast settings during capture."""
    return device_type if is_known(device_type) else _LENDER


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """None where autocast is off, or does not know the type."""
    with contextlib.suppress(RuntimeError):
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    return None


@contextlib.contextmanager
def autocast_state(device_type: str, dtype: torch.dtype | None) -> Iterator[None]:
    """`torch.autocast` would ask the device what it supports, and stay off without one."""
    if not torch.amp.is_autocast_available(device_type):
        yield
        return
    was_enabled, old_dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    torch.set_autocast_enabled(device_type, dtype is not None)
    torch.set_autocast_dtype(device_type, dtype or old_dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, was_enabled)
        torch.set_autocast_dtype(device_type, old_dtype)


@contextlib.contextmanager
def known_to_autocast(target: str) -> Iterator[None]:
    """Lets the model switch autocast for the target, and ask about it, whether or not one is present."""
    switch, construct = switch_of(target), torch.autocast.__init__

    def is_target(device_type: object) -> bool:
        return device_type == target and current_recorder() is not None

    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if not is_target(device_type):
            construct(self, device_type, dtype, *args, **kwargs)
            return
        construct(self, "cpu", torch.bfloat16, *args, **kwargs)
        self.device, self.fast_dtype = switch, dtype or torch.get_autocast_dtype(switch)

    def lending(function: Callable[..., Any]) -> Callable[..., Any]:
        def lent(*args: Any, **kwargs: Any) -> Any:
            args = tuple(switch if is_target(each) else each for each in args)
            return function(*args, **{name: switch if is_target(v) else v for name, v in kwargs.items()})

        return lent

    asked = (
        (torch, "is_autocast_enabled"),
        (torch, "get_autocast_dtype"),
        (torch.amp, "is_autocast_available"),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(torch.autocast, "__init__", init))
        for owner, name in asked if switch != target else ():
            stack.enter_context(replaced(owner, name, lending(getattr(owner, name))))
        yield
