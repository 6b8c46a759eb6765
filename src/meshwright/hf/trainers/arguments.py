"""`TrainingArguments` as a trainer sees them whose ranks together are one process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from transformers.training_args import ParallelMode

from meshwright.distributed.init import current_job

_is_in_trainer = ContextVar("is_in_trainer", default=False)


@contextlib.contextmanager
def in_trainer(is_inside: bool = True) -> Iterator[None]:
    token = _is_in_trainer.set(is_inside)
    try:
        yield
    finally:
        _is_in_trainer.reset(token)


class _PerDevice:
    """The script reads what it has set. The trainer's code reads the size for its one process."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, view: Any, owner: type) -> Any:
        if view is None:
            return self
        return vars(view)[self._name] * (view._parts if _is_in_trainer.get() else 1)

    def __set__(self, view: Any, size: int) -> None:
        vars(view)[self._name] = size


class _OneProcess:
    __slots__ = ("_parts",)
    _parts: int
    world_size, parallel_mode = 1, ParallelMode.NOT_PARALLEL
    per_device_train_batch_size = _PerDevice()
    per_device_eval_batch_size = _PerDevice()

    @property
    def n_gpu(self) -> int:
        return int(self.device.type != "cpu")

    @property
    def device(self) -> Any:
        return current_job().device

    @property
    def train_batch_size(self) -> int:
        return int(vars(self)["per_device_train_batch_size"] * self._parts)

    @property
    def eval_batch_size(self) -> int:
        return int(vars(self)["per_device_eval_batch_size"] * self._parts)

    @property
    def generation_batch_size(self) -> int:
        """TRL's configs work it out from the number of processes."""
        return int(self.train_batch_size * self.steps_per_generation)  # type: ignore[attr-defined]

    def to_dict(self) -> Any:
        with in_trainer(is_inside=False):
            return super().to_dict()  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and files are of the user's own class."""
        return object.__new__, (type(self).__bases__[1],), vars(self)


def of_one_process(arguments: Any, parts: int) -> Any:
    """A view with the same attributes, so that it follows the original, which other trainers may have too.

    A batch has `parts` times the size that the arguments give for a device.
    """
    kind = type(arguments).__bases__[1] if isinstance(arguments, _OneProcess) else type(arguments)
    view = object.__new__(_view_class(kind))
    view.__dict__, view._parts = vars(arguments), parts
    return view


@functools.cache
def _view_class(kind: type) -> Any:
    return type(kind.__name__, (_OneProcess, kind), {"__module__": kind.__module__})
