"""Computes only the logits that can be chosen.

A small model's last product is a quarter of all that a step reads. A copy of its weight in 8 bits gives each
logit within a proven bound. Those that can be among the largest are then computed from the weight itself, to
the same bits as ever, and the rest are -inf.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from meshwright import devices, torch_compat
from meshwright.backends.cpu import abi
from meshwright.backends.cpu.interpreter import Interpreter
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value, from_name

MOST_WANTED = 256
_MOST_ROWS = 4
"""With more, the product is bound by arithmetic, of which the copy saves none."""
_FEWEST_BYTES = 1 << 22
"""A smaller weight is read from the caches."""
_SPARE_COPIES = 16
"""The copy is in no estimate of memory, so it is made only where there is plenty."""

_current: ContextVar[TopKPruning | None] = ContextVar("pruning", default=None)


class TopKPruning:
    """For a loop that reads only the `wanted` largest logits of each row."""

    def __init__(self, wanted: int) -> None:
        assert 0 < wanted <= MOST_WANTED
        self.wanted = wanted
        self.copies: dict[str, _Coarse | None] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


@contextlib.contextmanager
def without_pruning() -> Iterator[None]:
    """For programs whose results are not the model's."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def head_of(graph: RankGraph, logits: Value) -> Op | None:
    """The product with a large weight from which only `logits` comes, with each element unchanged."""
    makers = {value: op for op in graph.ops for value in op.results}
    value, users = logits, 0
    while (op := makers.get(value)) and sum(value in each.inputs for each in graph.ops) == users:
        if (value in graph.outputs) != (value == logits):
            break
        if op.kind == "aten.linear":
            has_weights = not any(each in makers or each in graph.inputs for each in op.inputs[1:])
            rows, columns = op.inputs[1].shape if op.inputs[1].ndim == 2 else (0, 0)
            is_large = (
                isinstance(rows, int) and isinstance(columns, int) and 4 * rows * columns >= _FEWEST_BYTES
            )
            return op if has_weights and is_large else None
        keeps_rows = op.kind == "aten.reshape" and op.inputs[0].shape[-1:] == value.shape[-1:]
        if not (keeps_rows or op.kind == "group.gather" or (op.kind, value.dtype) == ("aten.to", "float32")):
            break
        value, users = op.inputs[0], 1
    return None


class Head:
    """Stands in for the product that `head_of` found."""

    def __init__(self, op: Op, whole: Interpreter) -> None:
        self._name, self._dtype, self._whole = op.inputs[1].name, from_name(op.results[0].dtype), whole

    def __call__(
        self, body: Callable[..., Any], tensors: Sequence[torch.Tensor], given: Sequence[int]
    ) -> Any:
        pruning, (x, *weights) = _current.get(), tensors
        if pruning is not None and 0 < x.shape[:-1].numel() <= _MOST_ROWS:
            if self._name not in pruning.copies:
                pruning.copies[self._name] = (
                    _Coarse(self._whole.library, *weights) if _pays(weights[0]) else None
                )
            if (coarse := pruning.copies[self._name]) and coarse.serves(x, weights):
                logits, computed = coarse.product(x, pruning.wanted)
                if 4 * computed > logits.numel():  # the bounds are too wide for this model
                    pruning.copies[self._name] = None
                return [logits.to(self._dtype)]
        return self._whole(body, tensors, given)


def _pays(weight: torch.Tensor) -> bool:
    is_plain = abi.has_memory(weight) and weight.is_contiguous()
    has_room = devices.host_memory_available() > _SPARE_COPIES * weight.numel()
    return is_plain and has_room and weight.dtype in abi.FLOATS


def _stamps(weights: Sequence[torch.Tensor]) -> list[object]:
    """They change with the values, but for a write through `.data`, of which torch keeps no count."""
    return [(each.data_ptr(), each.stride(), torch_compat.version_of(each)) for each in weights]


class _Coarse:
    def __init__(self, library: Any, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self._library, (n, k) = library, weight.shape
        self._weights = [each.detach() for each in (weight, bias) if each is not None]
        self._stamps = _stamps([weight] if bias is None else [weight, bias])
        self._held = [
            None if bias is None else bias.float().expand(n).contiguous(),
            weight.new_empty((n, k), dtype=torch.int8),
            weight.new_empty(n, dtype=torch.float32),
            weight.new_empty(n, dtype=torch.float32),
        ]
        addresses = (None if each is None else each.data_ptr() for each in self._held)
        self.layout = abi.Coarse(weight.data_ptr(), abi.DTYPES[weight.dtype], n, k, k, *addresses)
        self._library.mw_coarsen(ctypes.byref(self.layout), torch.get_num_threads())

    def serves(self, x: torch.Tensor, weights: Sequence[torch.Tensor]) -> bool:
        """A callback of the loop may have changed the weights."""
        return x.shape[-1] == self.layout.k and _stamps(weights) == self._stamps

    def product(self, x: torch.Tensor, wanted: int) -> tuple[torch.Tensor, int]:
        """In float32. Also how many of its elements had to be computed."""
        rows = x.float().contiguous()
        logits = rows.new_empty((*x.shape[:-1], self.layout.n))
        arguments = (rows.data_ptr(), logits.data_ptr(), rows.numel() // self.layout.k, wanted)
        computed = self._library.mw_topk(ctypes.byref(self.layout), *arguments, torch.get_num_threads())
        return logits, computed
