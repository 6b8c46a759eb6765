"""What a graph would get wrong, found while capturing and refused with the way round it."""

from __future__ import annotations

import contextlib
import logging
import random
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves

from meshwright.capture.frames import is_users
from meshwright.capture.patching import replaced
from meshwright.capture.recorder import Recorder
from meshwright.capture.snapshot import Snapshot
from meshwright.errors import CaptureError, MeshwrightError

_NEEDS_VALUES = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Names the user's line. An error that fixed sizes might avoid keeps its cause."""
    logger = logging.getLogger(fake_tensor.__name__)  # it logs a traceback for each error that it raises
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    except MeshwrightError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        where = f"{frames[-1].filename}:{frames[-1].lineno}: `{frames[-1].line}`" if frames else "The model"
        if isinstance(error, _NEEDS_VALUES):
            raise CaptureError(
                f"{where} needs a tensor's values to decide what to do, so it cannot be captured. Use "
                "torch.where or a mask, pass the decision in as an argument, or wrap that part in a "
                "custom operator (torch.library.custom_op)."
            ) from None
        reason = str(error).strip().partition("\n")[0]
        raise CaptureError(f"{where} failed during capture with {type(error).__name__}: {reason}") from error
    finally:
        logger.disabled = was_disabled


@contextlib.contextmanager
def watching_unrecorded_work(recorder: Recorder) -> Iterator[None]:
    """Assigning to `.data`, tensors' hooks, and Python's and NumPy's random numbers, pass no operator."""

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> NoReturn:
        raise CaptureError(
            f"{recorder.line()}: a graph would drop an assignment to `.data`. Use `.copy_(value)`."
        )

    def requires_grad(tensor: torch.Tensor) -> bool:
        """What the model's code would see. To torch itself, no fake tensor needs a gradient."""
        is_asked = is_users(sys._getframe(1).f_code.co_filename) and recorder.knows(tensor)
        return is_asked and recorder.tensor(tensor).learns

    def hook(*_: Any) -> NoReturn:
        raise _lost_hook(f"{recorder.line()}: a tensor")

    def random_states() -> object:
        numpy_state: Any = np.random.get_state()
        return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]

    before = random_states()
    members: dict[str, Any] = {"data": property(torch.Tensor.detach, assign)}
    if recorder.train:
        members |= {"requires_grad": property(requires_grad, cast(Any, torch.Tensor.requires_grad_))}
        members |= {"register_hook": hook, "retain_grad": hook}
    with contextlib.ExitStack() as stack:
        for name, member in members.items():
            stack.enter_context(replaced(fake_tensor.FakeTensor, name, member))
        yield
    if random_states() != before:
        raise CaptureError(
            "forward draws from Python's or NumPy's random numbers, and a graph would repeat one draw for "
            "ever. Use torch.rand, or pass the numbers in as an argument."
        )


def refuse_backward_hooks(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if path and (part._backward_hooks or part._backward_pre_hooks):
            raise _lost_hook(path)


def _lost_hook(what: str) -> CaptureError:
    return CaptureError(
        f"{what} has a hook for the backward pass, which a graph would drop. Remove it, or put that work in "
        "a custom operator (torch.library.custom_op and register_autograd)."
    )


def undo_tensor_assignments(state: Snapshot, recorder: Recorder) -> list[str]:
    """Returns the paths of the other assignments, which stay.

    Keeping a tensor that derives from parameters and constants alone is harmless, unless the one that it
    replaces was read: the graph computes it on each call.
    """
    changed = []
    for path, old, new, undo in list(state.changes()):
        is_derived = isinstance(new, torch.Tensor) and recorder.tensor(new).sources <= {"parameter"}
        if is_derived and not recorder.knows(old):
            undo()
        elif any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(new)):
            raise side_effect(path)
        else:
            changed.append(path)
    return changed


def side_effect(path: str) -> CaptureError:
    return CaptureError(
        f"forward changes `{path}`, and a captured graph would not. Return the value instead, or keep it "
        "in a registered buffer and update that in place, as in `self.count += 1` or `self.state.copy_(new)`."
    )


def check_written(tensors: Mapping[str, torch.Tensor], written: frozenset[str]) -> None:
    """A graph takes each tensor to be contiguous and unshared, which matters once it is written."""
    for name in written & tensors.keys():
        tensor = tensors[name]
        if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.numel():
            continue
        memory = tensor.untyped_storage().data_ptr()
        twin = next(
            (n for n, each in tensors.items() if n != name and each.untyped_storage().data_ptr() == memory),
            None,
        )
        if twin or not tensor.is_contiguous():
            fault = f"shares memory with {twin}" if twin else "is not contiguous"
            raise CaptureError(
                f"forward writes in place to {name}, which {fault}. Give it a contiguous copy."
            )
