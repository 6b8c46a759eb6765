"""`TrainingArguments` as a trainer sees them whose ranks together are one process."""

from __future__ import annotations

import functools
from typing import Any

from transformers.training_args import ParallelMode

from meshwright.distributed.init import current_job


class _OneProcess:
    __slots__ = ("_accelerator",)
    _accelerator: Any
    world_size, parallel_mode = 1, ParallelMode.NOT_PARALLEL

    @property
    def n_gpu(self) -> int:
        return int(self.device.type != "cpu")

    @property
    def device(self) -> Any:
        return current_job().device

    @property
    def train_batch_size(self) -> int:
        return int(vars(self)["per_device_train_batch_size"] * self._accelerator.batch_parts)

    @property
    def eval_batch_size(self) -> int:
        return int(vars(self)["per_device_eval_batch_size"] * self._accelerator.batch_parts)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and files are of the user's own class."""
        return object.__new__, (type(self).__bases__[1],), vars(self)


def of_one_process(arguments: Any, accelerator: Any) -> Any:
    """A view with the same attributes, so that it follows the original, which other trainers may have too."""
    kind = type(arguments).__bases__[1] if isinstance(arguments, _OneProcess) else type(arguments)
    view = object.__new__(_view_class(kind))
    view.__dict__, view._accelerator = vars(arguments), accelerator
    return view


@functools.cache
def _view_class(kind: type) -> Any:
    return type(kind.__name__, (_OneProcess, kind), {"__module__": kind.__module__})
