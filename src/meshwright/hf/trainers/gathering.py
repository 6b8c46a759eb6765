"""Accelerate's free functions that gather and reduce, which scripts and TRL call past their accelerator.

Every rank has the whole batch already, so these would count each row once for every rank. They act as in one
process for as long as the accelerator that was made or used last is ours. Broadcasts stay as they are.
"""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import accelerate
from accelerate.utils import operations

_GATHERING = ("gather", "gather_object", "_reduce_across_processes")
_ALONE = types.SimpleNamespace(distributed_type=accelerate.DistributedType.NO)
_is_latest_ours = False


def note_latest(accelerator: Any) -> None:
    global _is_latest_ours
    _install()
    _is_latest_ours = hasattr(accelerator, "_meshwright_knows_shards")


@functools.cache
def _install() -> None:
    state, prepare = operations.PartialState, accelerate.Accelerator.prepare

    def state_for_caller(*args: Any, **kwargs: Any) -> Any:
        is_alone = _is_latest_ours and sys._getframe(1).f_code.co_name in _GATHERING
        return _ALONE if is_alone else state(*args, **kwargs)

    @functools.wraps(prepare)
    def noting(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        note_latest(accelerator)
        return prepare(accelerator, *args, **kwargs)

    operations.PartialState, accelerate.Accelerator.prepare = state_for_caller, noting
