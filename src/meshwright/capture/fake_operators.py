"""Operators on fake tensors.

Working out a result's symbolic shape is what costs time, so it is done once for each distinct call: every
layer after the first is a lookup.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.operators import as_list, fake_result
from meshwright.capture.symbolic import SYMBOLIC, Symbols
from meshwright.torch_compat import FakeTensor, FakeTensorMode

CPU = torch.device("cpu")


class Fakes:
    def __init__(self, symbols: Symbols) -> None:
        _keep_cuda_stand_in_alive()
        self.mode = FakeTensorMode(shape_env=symbols.env, allow_non_fake_inputs=True)
        # `_known` does that job, and keys with symbolic sizes make torch's own cache cost more than it saves.
        self.mode.cache_enabled = False
        self._symbols = symbols
        self._known: dict[Hashable, tuple[Any, list[int | None]]] = {}

    def empty(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        with torch_compat.without_dispatch_modes():
            return FakeTensor(self.mode, torch.empty(shape, dtype=dtype, device="meta"), CPU)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch_compat.without_dispatch_modes():
            return FakeTensor(self.mode, _meta_like(tensor), CPU)

    def run(
        self, operator: Any, named: dict[str, Any], positional: int, inputs: list[Any]
    ) -> tuple[Any, Any]:
        """The result, and for each of its tensors which of `inputs` it shares memory with."""
        key = (operator, *((name, _key(arg)) for name, arg in named.items()))
        if key in self._known:
            shapes, aliases = self._known[key]
            with torch_compat.without_torch_dispatch():
                fresh = [
                    inputs[m] if isinstance(m, int) else FakeTensor(self.mode, m, CPU)
                    for m in as_list(shapes)
                ]
            return (fresh if isinstance(shapes, list) else fresh[0]), aliases
        result = fake_result(operator, named, positional)
        outputs = as_list(result)
        aliases = [_shared_with(output, inputs) for output in outputs]
        is_repeatable = outputs and torch.Tag.inplace_view not in operator.tags
        if is_repeatable and all(map(self._is_settled, outputs)):
            same = [next((i for i, each in enumerate(inputs) if each is output), None) for output in outputs]
            shapes = [_meta_like(output) if i is None else i for output, i in zip(outputs, same, strict=True)]
            self._known[key] = (shapes if isinstance(result, list | tuple) else shapes[0], aliases)
        return result, aliases

    def _is_settled(self, output: Any) -> bool:
        return isinstance(output, torch.Tensor) and not any(map(self._symbols.unnamed, output.shape))


@functools.cache
def _keep_cuda_stand_in_alive() -> None:
    """With no GPU, a CUDA build gives the whole process a stand-in for CUDA when a fake mode is first used.

    Older releases free it with the thread that did so, and the next use is a segmentation fault. So that
    thread has to be one that never ends.
    """
    if torch.__version__ >= "2.13" or not torch.backends.cuda.is_built() or torch.cuda.is_available():
        return
    installed = threading.Event()

    def hold() -> None:
        try:
            torch_compat.install_cuda_device_guard()
        finally:
            installed.set()
        threading.Event().wait()

    threading.Thread(target=hold, name="meshwright-cuda-stand-in", daemon=True).start()
    installed.wait()


def _key(arg: Any) -> tuple[Any, ...]:
    if isinstance(arg, torch.Tensor):
        return (_key(arg.shape), _key(arg.stride()), arg.dtype)
    if isinstance(arg, list | tuple):
        return tuple(map(_key, arg))
    return (type(arg), torch_compat.expression_of(arg) if isinstance(arg, SYMBOLIC) else arg)


def _meta_like(fake: torch.Tensor) -> torch.Tensor:
    with torch_compat.without_dispatch_modes():
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")


def _shared_with(output: Any, fakes: list[torch.Tensor]) -> int | None:
    if not isinstance(output, torch.Tensor):
        return None
    storage = output.untyped_storage()
    return next((index for index, fake in enumerate(fakes) if fake.untyped_storage() is storage), None)
