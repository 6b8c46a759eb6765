"""What a graph would get wrong, found while capturing. Such a module runs as written, around its parts."""

from __future__ import annotations

import linecache
import re
import sys
import traceback
import types
from collections.abc import Mapping, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from meshwright import torch_compat
from meshwright.capture.frames import is_users, location
from meshwright.capture.object_kinds import is_constant, is_foundation
from meshwright.capture.tied_weights import overlap
from meshwright.errors import CaptureError, MeshwrightError

NEEDS_VALUES = (
    "needs a tensor's values to decide what to do. To capture it, use torch.where or a mask, pass the "
    "decision in as an argument, or wrap that part in a custom operator (torch.library.custom_op)"
)
_NEEDING_VALUES = (GuardOnDataDependentSymNode, *torch_compat.DATA_DEPENDENT_ERRORS)
_OF_FAKES = (TypeError, RuntimeError, AssertionError, ValueError)
_UNSUPPORTED = re.compile(r"(?i)\b(fake|meta\b|symbolic|Unsupported\w+Exception|NotImplementedError)")


class ModelFailure(CaptureError):
    """The model has raised an error that it would raise on one device too."""


class Stop(BaseException):
    """Ends the model's `forward`, past its `except Exception`."""


class GraphBreaks:
    def __init__(self, module_paths: Mapping[int, str], part: str, is_lenient: bool) -> None:
        """With `is_lenient` the model goes on wherever it can, and its graph is only a sketch."""
        self.is_lenient = is_lenient
        self.found: list[tuple[str, CaptureError]] = []
        """Each with the path of the module in whose `forward` it is."""
        self._module_paths, self._part = module_paths, part

    def refuse(self, what: str, may_go_on: bool = False, cause: BaseException | None = None) -> None:
        """`what` is said of the line that is running. With a `cause`, fixed sizes are worth a try."""
        self._note(sys._getframe(1), what, cause)
        if not (self.is_lenient and may_go_on):
            raise Stop

    def add(self, path: str, error: CaptureError) -> None:
        self.found.append((path, error))

    def raise_first(self) -> None:
        if self.found and not self.is_lenient:
            raise self.found[0][1]

    def weigh(self, caught: Sequence[tuple[BaseException, bool]], failure: BaseException | None) -> None:
        """Of the errors that passed through the model's code, and the one that ended it.

        The model may have caught one that real tensors would not have raised, and taken another way.
        """
        errors = {id(error): (error, is_own) for error, is_own in [*caught, (failure, False)][::-1] if error}
        for error, is_own in reversed(errors.values()):
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            if isinstance(error, Stop) or not frames:
                continue
            is_operators = any(frame.f_code.co_name == "__torch_dispatch__" for frame in frames)
            saw_no_fake = not is_operators and _works_on_constants(frames[-1])
            may_be_about_fakes = not saw_no_fake and isinstance(error, _OF_FAKES)
            if isinstance(error, CaptureError):
                self.add(self._module_of(frames[-1]), error)
            elif isinstance(error, MeshwrightError):
                raise error
            elif isinstance(error, _NEEDING_VALUES):
                self._note_error(error, NEEDS_VALUES, None)
            elif not saw_no_fake and _is_about_fakes(error, is_operators):
                self._note_error(error, f"cannot run without values ({_summary(error)})", error)
            elif error is failure and not self.found:
                raise ModelFailure(f"{_where(error)} failed during capture with {_summary(error)}") from error
            elif error is not failure and (is_operators or (is_own and may_be_about_fakes)):
                self._note_error(error, f"raises an error that the model catches ({_summary(error)})", error)

    def _note(self, frame: types.FrameType, what: str, cause: BaseException | None) -> None:
        lines = (each for each in traceback.walk_stack(frame) if is_users(each[0].f_code.co_filename))
        where = next((_quoted(*each) for each in lines), "The model")
        self.add(self._module_of(frame), _caused(CaptureError(f"{where} {what}."), cause))

    def _note_error(self, error: BaseException, what: str, cause: BaseException | None) -> None:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        self.add(self._module_of(frame), _caused(CaptureError(f"{_where(error)} {what}."), cause))

    def _module_of(self, frame: types.FrameType) -> str:
        return location(self._module_paths, frame)[0] or self._part


def _caused(error: CaptureError, cause: BaseException | None) -> CaptureError:
    error.__cause__ = cause
    return error


def _is_about_fakes(error: BaseException, is_operators: bool) -> bool:
    """An operator's own checks are those of one device, and so is any `raise` outside of it."""
    if is_operators:
        return bool(_UNSUPPORTED.search(_summary(error)))
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_raised = (last.line or "").startswith("raise") and not torch_compat.is_functorch_file(last.filename)
    return isinstance(error, RuntimeError) and (not is_raised or bool(_UNSUPPORTED.search(str(error))))


def _works_on_constants(frame: types.FrameType) -> bool:
    """Of a frame of torch's. It fails on one device too, as when it asks a driver that is not installed."""
    is_torchs = is_foundation(module := frame.f_globals.get("__name__", "")) and module.startswith("torch")
    return is_torchs and all(is_constant(type(each)) for each in frame.f_locals.values())


def _where(error: BaseException) -> str:
    lines = [each for each in traceback.walk_tb(error.__traceback__) if is_users(each[0].f_code.co_filename)]
    return _quoted(*lines[-1]) if lines else "The model"


def _quoted(frame: types.FrameType, number: int) -> str:
    filename = frame.f_code.co_filename
    return f"{filename}:{number}: `{linecache.getline(filename, number).strip()}`"


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def backward_hooks(module: torch.nn.Module, path: str) -> list[tuple[str, CaptureError]]:
    """A module's own hooks run when it is called, so they stand in the way of its parent's graph."""
    is_global = torch_compat.global_hooks().in_backward
    return [
        (
            name.rpartition(".")[0],
            CaptureError(f"{name} has a hook for the backward pass, which a graph would drop."),
        )
        for name, part in module.named_modules(prefix=path)
        if part is not module and (is_global or torch_compat.hooks_of(part).in_backward)
    ]


def side_effect(path: str) -> CaptureError:
    return CaptureError(
        f"forward changes `{path}`, and a graph would not. To capture it, return the value instead, or keep "
        "it in a registered buffer and update that in place, as in `self.state.copy_(new)`."
    )


def fault_in_written(tensors: Mapping[str, torch.Tensor], written: frozenset[str]) -> str:
    """A graph takes each tensor to be contiguous and unshared, which matters once it is written."""
    for name in sorted(written & tensors.keys()):
        tensor = tensors[name]
        twin = next((n for n, each in tensors.items() if n != name and overlap(tensor, each)), None)
        if twin or not tensor.is_contiguous():
            fault = f"shares memory with {twin}" if twin else "is not contiguous"
            return f"forward works in the memory of {name}, which {fault}. To capture it, pass a copy."
    return ""
