"""Shows a model the device that it will run on, without that device.

To torch every fake stays a CPU tensor, so capture needs no driver or vendor package, starts no device, and is
the same on a laptop as in a job. Only the model's own code is told otherwise, when it asks a tensor where it
is; the devices that it then names are turned back into the CPU.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshwright import torch_compat
from meshwright.capture.autocast import Autocast, autocast_state, known_to_autocast
from meshwright.capture.device_names import AbsentDevice, device_of_type, type_of
from meshwright.capture.fake_operators import CPU
from meshwright.capture.frames import is_users
from meshwright.capture.host_operators import HostWork
from meshwright.capture.patching import replaced
from meshwright.capture.recorder import Recorder, Tensor, current_recorder
from meshwright.torch_compat import FakeTensor, tree_leaves

_AMP = inspect.getfile(torch.autocast)
"""`custom_fwd` casts the tensors that are on its device."""


class Target(TorchFunctionMode):
    """The device that one capture is for, and which tensors the model keeps on the host instead."""

    def __init__(self, device_type: str, recorder: Recorder) -> None:
        super().__init__()
        self.device = device_of_type(device_type)
        self._recorder = recorder
        self._on_host: set[Tensor] = set()
        self._autocast = Autocast(device_type, self.is_on_host)
        self._host_work = HostWork(recorder.spreads_batch)

    @contextlib.contextmanager
    def shown(self, autocast: torch.dtype | None) -> Iterator[None]:
        """Enter this inside the recorder. Autocast's casts become operators of the graph."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(autocast_state("cpu", None))
            stack.enter_context(autocast_state(self._autocast.device_type, autocast))
            if self.device != CPU:
                stack.enter_context(torch_compat.with_torch_function())
                stack.enter_context(known_to_autocast(self.device.type))
                for name, member in self._members().items():
                    stack.enter_context(replaced(FakeTensor, name, member))
                for mode in (self._host_work, self._autocast, self):
                    stack.enter_context(mode)
            yield

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        """Whether it is on the CPU although the model is not."""
        if self.device == CPU:
            return False
        if isinstance(tensor, FakeTensor):
            return bool(self._on_host) and self._root(tensor) in self._on_host
        is_weight = self._recorder.knows(tensor) and self._recorder.tensor(tensor).sources
        return tensor.is_cpu and not is_weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.__name__ == "__get__" or current_recorder() is not self._recorder:
            return func(*args, **kwargs)
        if func is torch.device:
            is_absent = (
                isinstance(self.device, AbsentDevice) and args and type_of(args[0]) == self.device.type
            )
            return AbsentDevice(*args, **kwargs) if is_absent else func(*args, **kwargs)
        if func is torch.Tensor.cuda:
            func, args, kwargs = torch.Tensor.to, (args[0], self.device), {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        args, named = self._destination(func, args, kwargs)
        if named is not None:
            on_host = named
        elif tensors:
            on_host = all(map(self.is_on_host, tensors))
        else:
            on_host = type_of(torch_compat.default_device() or CPU) == "cpu"
        with self._autocast.during_call(on_host), self._host_work.during_call(on_host):
            result = func(*args, **kwargs)
        return self._placed(result, tensors, on_host=on_host, is_named=named is not None)

    def _destination(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool | None]:
        """Puts the CPU for the device that a call names, and says whether that was the host."""
        if func is torch.Tensor.cpu:
            return args, True
        if func in (torch.Tensor.to, torch.Tensor.type_as) and len(args) > 1:
            if isinstance(args[1], torch.Tensor):
                return args, self.is_on_host(args[1])
            if isinstance(args[1], torch.device | str | int):
                return (args[0], CPU, *args[2:]), type_of(args[1]) == "cpu"
        if (device := kwargs.get("device")) is None:
            return args, None
        kwargs["device"] = CPU
        return args, type_of(device) == "cpu"

    def _placed(self, result: Any, tensors: list[torch.Tensor], on_host: bool, is_named: bool) -> Any:
        """Notes where new tensors are. A view, or what was written in place, is where its memory is."""
        given = {self._root(each): self.is_on_host(each) for each in tensors}
        self._on_host.update(root for root, is_host in given.items() if root and is_host)
        if is_named and (root := self._root(result)) and given.get(root, on_host) != on_host:
            result = result.clone()  # to torch it did not move, but a move makes a copy
        if on_host:
            made = map(self._root, tree_leaves(result))
            self._on_host.update(root for root in made if root and root not in given)
        return result

    def _root(self, item: Any) -> Tensor | None:
        return self._recorder.tensor(item).root if self._recorder.knows(item) else None

    def _members(self) -> dict[str, Any]:
        """What the class of fake tensors has meanwhile."""
        kind = self.device.type

        def told(name: str, answer: Callable[[bool], Any]) -> property:
            own = inspect.getattr_static(FakeTensor, name, None)

            def get(tensor: torch.Tensor) -> Any:
                if current_recorder() is self._recorder:
                    caller = sys._getframe(1).f_code.co_filename
                    if is_users(caller) or caller == _AMP:
                        return answer(self.is_on_host(tensor))
                if own is None:
                    raise AttributeError(name)
                return own.__get__(tensor, type(tensor))

            return property(get)

        def move(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            return tensor.to(self.device)

        members: dict[str, Any] = {
            "device": told("device", lambda on_host: CPU if on_host else self.device),
            "is_cpu": told("is_cpu", lambda on_host: on_host),
            f"is_{kind}": told(f"is_{kind}", lambda on_host: not on_host),
            "get_device": told("get_device", lambda on_host: lambda: -1 if on_host else self.device.index),
        }
        return members if kind == "cuda" else members | {kind: move}
