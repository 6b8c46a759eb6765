"""What a model can ask of a tensor, or do to it, without an operator. A fake answers truly, or not at all."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from meshwright.capture.fingerprint import is_installed
from meshwright.capture.frames import is_users
from meshwright.capture.object_kinds import INTERNAL
from meshwright.capture.patching import replaced
from meshwright.capture.recorder import Recorder, current_recorder
from meshwright.capture.source_lines import asks_alignment
from meshwright.torch_compat import FakeTensor

LEARNED = f"{INTERNAL}_learned"
"""Set on a parameter that was split for inference, if the original's needed a gradient."""

_UNKNOWN = "grad grad_fn is_leaf retains_grad _version _base is_inference untyped_storage _is_view is_set_to"
_ADDRESS = (
    "takes a tensor's address, as the launch of a kernel does, and a graph would miss that work. To capture "
    "it, wrap it in a custom operator (torch.library.custom_op)"
)
_ABOUT_STRIDES = "is_contiguous stride storage_offset"
_HOOKS = "register_hook retain_grad register_post_accumulate_grad_hook"


def needs_gradient(tensor: torch.Tensor) -> bool:
    """As the model is told."""
    return tensor.requires_grad or LEARNED in vars(tensor)


def was_made_to_learn(fake: torch.Tensor) -> bool:
    """Whether the model has called `requires_grad_` on it."""
    return bool(inspect.getattr_static(torch.Tensor, "requires_grad").__get__(fake))


@contextlib.contextmanager
def patch_tensor_queries(recorder: Recorder, flags: Mapping[str, bool]) -> Iterator[None]:
    """`flags` says of each input and weight whether it needs a gradient. torch's own code is told nothing."""

    def is_asked(tensor: torch.Tensor) -> bool:
        caller = sys._getframe(2).f_code.co_filename
        return is_users(caller) and current_recorder() is recorder and recorder.knows(tensor)

    def flag_of(tensor: torch.Tensor) -> bool | None:
        return flags.get(recorder.tensor(tensor).unmarked_name)

    def requires_grad(tensor: torch.Tensor) -> bool:
        if not is_asked(tensor):
            return False
        return bool(flag_of(tensor) or recorder.tensor(tensor).needs_grad or was_made_to_learn(tensor))

    def requires_grad_(tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        if current_recorder() is recorder and flag_of(tensor) not in (None, requires_grad):
            recorder.graph_breaks.refuse(
                "changes whether an input or a weight needs a gradient", may_go_on=True
            )
        recorder.makes_learners |= requires_grad
        return torch.Tensor.requires_grad_(tensor, requires_grad)

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        recorder.graph_breaks.refuse(
            "assigns to `.data`, which a graph would drop. To capture it, use `copy_`", may_go_on=True
        )

    def hook(*_: Any) -> None:
        recorder.graph_breaks.refuse(
            "has a hook for the backward pass, which a graph would drop", may_go_on=True
        )

    def noticed(name: str, notice: Callable[[], object]) -> property:
        own = inspect.getattr_static(FakeTensor, name)

        def get(tensor: torch.Tensor) -> Any:
            if is_asked(tensor):
                notice()
            return own.__get__(tensor, type(tensor))

        def put(tensor: torch.Tensor, value: Any) -> None:
            if current_recorder() is recorder:
                notice()
            own.__set__(tensor, value)

        return property(get, put)

    def unknown(name: str) -> property:
        what = f"asks a tensor for `{name}`, which is known only when the model runs"
        return noticed(name, lambda: recorder.graph_breaks.refuse(what, may_go_on=True))

    def data_ptr(tensor: torch.Tensor) -> Callable[[], int]:
        if is_asked(tensor):
            if asks_alignment(sys._getframe(1)):  # every allocation is aligned
                return lambda: int(tensor.storage_offset()) * tensor.element_size()
            recorder.graph_breaks.refuse(_ADDRESS)
        return functools.partial(torch.Tensor.data_ptr, tensor)

    def spelling(spell: Callable[[Any], str]) -> Callable[[Any], str]:
        def spelled(size: Any) -> str:
            if (
                not is_installed(sys._getframe(1).f_globals.get("__name__", ""))
                and current_recorder() is recorder
            ):
                recorder.graph_breaks.refuse("turns a size into text", cause=TypeError())
            return spell(size)

        return spelled

    members: dict[str, Any] = {name: unknown(name) for name in _UNKNOWN.split()}
    members |= {
        n: noticed(n, lambda: setattr(recorder, "asks_strides", True)) for n in _ABOUT_STRIDES.split()
    }
    members["data_ptr"] = property(data_ptr)
    members |= dict.fromkeys(_HOOKS.split(), hook)
    members |= {"data": property(torch.Tensor.detach, assign), "requires_grad_": requires_grad_}
    members["requires_grad"] = property(requires_grad, requires_grad_)  # type: ignore[arg-type]
    with contextlib.ExitStack() as stack:
        for name, member in members.items():
            stack.enter_context(replaced(FakeTensor, name, member))
        for kind, name in itertools.product((torch.SymInt, torch.SymFloat), ("__repr__", "__str__")):
            stack.enter_context(replaced(kind, name, spelling(kind.__repr__)))
        yield
