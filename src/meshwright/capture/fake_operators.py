"""Operators on fake tensors.

Working out a result's symbolic shape is what costs time, so it is done once for each distinct call: every
layer after the first is a lookup, and so is most of a later capture.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Hashable
from typing import Any

import sympy
import torch

from meshwright import torch_compat
from meshwright.capture import known_shapes
from meshwright.capture.known_shapes import Assumptions, Form, Outcome
from meshwright.capture.operators import as_list, fake_result
from meshwright.capture.quick_shapes import quick_outcome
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
        self._known: dict[Hashable, Outcome] = {}
        self._assumptions = Assumptions(symbols.env, symbols.of_arguments)
        self._metas: dict[Form, torch.Tensor] = {}

    def empty(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        with torch_compat.without_dispatch_modes():
            return FakeTensor(self.mode, torch.empty(shape, dtype=dtype, device="meta"), CPU)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch_compat.without_dispatch_modes():
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            return FakeTensor(self.mode, meta, CPU)

    def run(
        self, operator: Any, named: dict[str, Any], positional: int, inputs: list[Any]
    ) -> tuple[Any, Any]:
        """The result, and for each of its tensors which of `inputs` it shares memory with."""
        repeats = tuple(next(i for i, other in enumerate(inputs) if other is each) for each in inputs)
        key = (operator, repeats, *((name, self._key(arg)) for name, arg in named.items()))
        if outcome := self._known.get(key):
            return self._results(outcome, inputs), outcome.aliases
        facts = self._assumptions.about(_symbols_in(key)) if operator.namespace == "aten" else None
        shared_key = None if facts is None else (key, facts, known_shapes.settings())
        if shared_key and (outcome := known_shapes.recall(shared_key) or self._quick(operator, named)):
            self._known[key] = outcome
            known_shapes.remember(shared_key, outcome)
            return self._results(outcome, inputs), outcome.aliases
        assumed = self._assumptions.stamp()
        result = fake_result(operator, named, positional)
        outputs = as_list(result)
        aliases = [_shared_with(output, index, inputs) for index, output in enumerate(outputs)]
        is_repeatable = outputs and torch.Tag.inplace_view not in operator.tags
        if is_repeatable and all(map(self._is_settled, outputs)):
            same = [next((i for i, each in enumerate(inputs) if each is output), None) for output in outputs]
            results = (
                self._form(output) if i is None else i for output, i in zip(outputs, same, strict=True)
            )
            self._known[key] = Outcome(tuple(results), aliases, isinstance(result, list | tuple))
            # A call that adds a condition on the sizes has to add it to each capture.
            if shared_key and assumed == self._assumptions.stamp():
                known_shapes.remember(shared_key, self._known[key])
        return result, aliases

    def _quick(self, operator: Any, named: dict[str, Any]) -> Outcome | None:
        def plain(arg: Any) -> Any:
            if isinstance(arg, list):
                return [plain(each) for each in arg]
            if isinstance(arg, torch.Tensor):
                return self._form(arg)
            return self._symbols.plain(arg) if isinstance(arg, SYMBOLIC) else arg

        args = {name: plain(arg) for name, arg in named.items()}
        return quick_outcome(operator, args, self._symbols.of_arguments)

    def _results(self, outcome: Outcome, inputs: list[Any]) -> Any:
        with torch_compat.without_torch_dispatch():
            results = [
                inputs[each] if isinstance(each, int) else FakeTensor(self.mode, self._meta(each), CPU)
                for each in outcome.results
            ]
        return results if outcome.is_list else results[0]

    def _meta(self, form: Form) -> torch.Tensor:
        if form not in self._metas:
            shape, strides = ([*map(self._symbols.size_of, each)] for each in (form.shape, form.strides))
            meta = torch.empty_strided(shape, strides, dtype=form.dtype, device="meta")
            if form.offset != 0:
                meta = meta.as_strided(shape, strides, self._symbols.size_of(form.offset))
            self._metas[form] = meta
        return self._metas[form]

    def _form(self, tensor: torch.Tensor) -> Form:
        plain = self._symbols.plain
        shape, strides, offset = (
            tensor.shape,
            torch.Tensor.stride(tensor),
            torch.Tensor.storage_offset(tensor),
        )
        return Form(tuple(map(plain, shape)), tuple(map(plain, strides)), plain(offset), tensor.dtype)

    def _key(self, arg: Any) -> tuple[Any, ...]:
        if isinstance(arg, torch.Tensor):
            return self._form(arg)
        if isinstance(arg, list | tuple):
            return tuple(map(self._key, arg))
        return (type(arg), torch_compat.expression_of(arg) if isinstance(arg, SYMBOLIC) else arg)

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


def _symbols_in(key: tuple[Any, ...]) -> set[sympy.Symbol]:
    found: set[sympy.Symbol] = set()
    for each in key:
        if isinstance(each, tuple):
            found |= _symbols_in(each)
        elif isinstance(each, sympy.Basic):
            found |= _free_symbols(each)
    return found


@functools.lru_cache(maxsize=1 << 12)
def _free_symbols(expr: sympy.Basic) -> frozenset[sympy.Symbol]:
    return frozenset(expr.free_symbols)


def _shared_with(output: Any, position: int, fakes: list[torch.Tensor]) -> int | None:
    """Fakes of one form may have one storage. A view is then of that at its position, or the first."""
    if not isinstance(output, torch.Tensor):
        return None
    storage = output.untyped_storage()
    sharing = [index for index, fake in enumerate(fakes) if fake.untyped_storage() is storage]
    itself = [index for index in sharing if fakes[index] is output]
    return next(iter(itself or ([position] if position in sharing else sharing)), None)
