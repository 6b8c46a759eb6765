"""Makes fused kernels fail safe: each is compared with the operators that it replaces, on first use.

A comparison is local and has no collectives, so a failure on one rank leaves no other waiting. The ranks
exchange their failures afterwards, on the host.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from meshwright.backends.kernel_comparison import Function, trial
from meshwright.distributed.world import World
from meshwright.lowering.rank_graph import nested
from meshwright.sharding.op import Items, Op, Value

_UNCHECKED, _VALUES, _GRADIENTS = 0, 1, 2


@dataclass(frozen=True)
class Kernel:
    name: str
    """For the warning. Kernels of one name are switched off together."""
    run: Callable[..., Sequence[Tensor]]
    takes_any_values: bool = False
    """It is also tried on noise, since weights of 1 or angles of 0 would hide a fault."""
    tolerance: float = 0.0
    """The relative error to allow, where that is more than a few roundings."""
    accepts: Callable[..., bool] | None = None
    """Given the same arguments as `run`, says whether this call is within the kernel's limits."""
    trial_rows: int | None = None
    """It is tried on only so many rows of each input, where a trial on all would take much memory."""


class KernelChecks:
    """What one rank knows about the kernels of one model."""

    def __init__(self) -> None:
        self.passed: set[Hashable] = set()
        self.failures: dict[str, str] = {}
        """The reason, for each kernel that is switched off."""
        self._reported: set[str] = set()

    def delegate(
        self,
        kernel: Kernel,
        ops: list[Op],
        results: Sequence[Value],
        arguments: Sequence[Any],
        writes: Sequence[Value] = (),
    ) -> Op:
        """An operator that gets `results` from `kernel.run(*arguments)`, or from `ops` if that fails.

        `ops` have no collectives and draw nothing. An argument is one of their inputs, or a constant.
        `writes` are the inputs that both write to, with the same bits.
        """
        op = nested("local.delegated", ops, results)
        inputs = op.get("tensors")
        slots = [(inputs.index(each), None) if isinstance(each, Value) else (-1, each) for each in arguments]
        form = (tuple(each.target for each in ops), repr(slots))
        call: Any = CheckedKernel(self, kernel, slots, [inputs.index(each) for each in writes], form)
        return op.with_args(given=Items(()), to=call)

    @property
    def has_unreported(self) -> bool:
        """Whether a kernel has failed here since the last `agree`."""
        return len(self.failures) > len(self._reported)

    def agree(self, world: World) -> None:
        """Switches off everywhere what has failed anywhere. Every rank must call this."""
        own = {name: reason for name, reason in self.failures.items() if name not in self._reported}
        found: dict[str, str] = {}
        for rank, report in enumerate(world.exchange(msgspec.json.encode(own) if own else b"")):
            for name, reason in msgspec.json.decode(report or b"{}", type=dict[str, str]).items():
                found.setdefault(name, f"on rank {rank}, {reason}")
        self.failures |= found
        self._reported |= found.keys()
        for name, reason in found.items():
            warnings.warn(
                f"The {name} kernel is switched off: {reason}. The plain operators take its place, so the "
                "results are right but come more slowly.",
                stacklevel=1,
            )


class CheckedKernel:
    """One place in a program where a kernel is called."""

    def __init__(
        self,
        checks: KernelChecks,
        kernel: Kernel,
        slots: Sequence[tuple[int, Any]],
        writes: Sequence[int],
        form: Hashable,
    ) -> None:
        self.kernel, self._checks, self._slots, self._writes, self._form = kernel, checks, slots, writes, form
        self._checked = _UNCHECKED

    def __call__(self, plain: Function, tensors: Sequence[Tensor], _: Sequence[int]) -> Sequence[Tensor]:
        kernel, arguments = self.kernel, self._arguments(tensors)
        if kernel.name in self._checks.failures or (kernel.accepts and not kernel.accepts(*arguments)):
            return plain(*tensors)
        is_checked = self._checked > torch.is_grad_enabled()
        if not (is_checked or all(each.numel() for each in tensors)):
            return plain(*tensors)
        try:
            fault = "" if is_checked else self._first_use(plain, tensors)
            if not fault:
                return kernel.run(*arguments)
        except Exception as error:
            if is_checked and isinstance(error, torch.OutOfMemoryError):
                raise
            fault = raised(error)
        results = plain(*tensors)  # if this raises too, the inputs are at fault and not the kernel
        self._checks.failures[kernel.name] = fault
        return results

    def _arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [constant if at < 0 else tensors[at] for at, constant in self._slots]

    def _first_use(self, plain: Function, tensors: Sequence[Tensor]) -> str:
        """What is wrong with the kernel, if anything. Layers that are alike share one trial."""
        kernel, needs_grad = self.kernel, torch.is_grad_enabled()
        shapes = tuple((t.dtype, t.shape, t.stride(), needs_grad and t.requires_grad) for t in tensors)
        case = (kernel.name, self._form, shapes)

        def fused(*inputs: Tensor) -> Sequence[Tensor]:
            return kernel.run(*self._arguments(inputs))

        if case not in self._checks.passed:
            sample = [each[: kernel.trial_rows] for each in tensors] if kernel.trial_rows else tensors
            if fault := trial(fused, plain, sample, self._writes, kernel.tolerance, kernel.takes_any_values):
                return fault
            self._checks.passed.add(case)
        self._checked = _GRADIENTS if needs_grad else _VALUES
        return ""


def raised(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"
