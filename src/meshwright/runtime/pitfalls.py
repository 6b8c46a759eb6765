"""Habits from one device that would be silently wrong on shards. Each is refused, with the right call.

None of these passes through the model, so they are caught where torch lets us: in its hooks around every
optimizer's step, and in the function that its clipping calls for the norm.
"""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from meshwright.errors import ShardingError

_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD SparseAdam"
_SCALER_DEPTH = 12
_STEPPED = "_meshwright_stepped"

_shards: Any = WeakIdKeyDictionary()
"""The name of each parameter that is not whole on every rank."""
_copies: Any = WeakIdKeyDictionary()
"""For each parameter of an original model, the split copies of that model."""
_elementwise: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
"""The number of groups that each had when it was tried."""


def guard(shards: Iterable[tuple[str, Tensor]]) -> None:
    _install()
    _shards.update({parameter: name for name, parameter in shards})


def guard_original(original: torch.nn.Module, copy: torch.nn.Module) -> None:
    for parameter in original.parameters():
        _copies.setdefault(parameter, WeakSet()).add(copy)


class RefusedTo:
    """An attribute that is absent, and is an error when a certain module asks for it."""

    def __init__(self, asker: str, title: str) -> None:
        self._asker, self._title = asker, title

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        if sys._getframe(1).f_globals.get("__name__") != self._asker:
            raise AttributeError
        raise ShardingError(
            f"{self._title} would take this rank's shards for a whole model. Write the loop with "
            "meshwright.forward_backward, meshwright.clip_grad_norm_ and meshwright.save; to split the "
            "batch, use strategy='data'."
        )


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # The script may have imported the function by now, so what it wraps is replaced, and not its name.
    wrapper: Any = clip_grad._get_total_norm
    total_norm = wrapper.__wrapped__

    @functools.wraps(total_norm)
    def checked(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        given = set(map(id, tensors))
        for each, name in list(_shards.items()):
            if id(each) in given or id(each.grad) in given:
                raise ShardingError(
                    f"torch's norm would count only this rank's shard of {name}. Use "
                    "meshwright.clip_grad_norm_(model, max_norm)."
                )
        return total_norm(tensors, *args, **kwargs)

    next(cell for cell in wrapper.__closure__ if cell.cell_contents is total_norm).cell_contents = checked


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """The original may be trained beside its copy. It then has new gradients at each step."""
    originals = [each for group in optimizer.param_groups for each in group["params"] if each in _copies]
    gradients: list[Any] = [each.grad for each in originals if each.grad is not None]
    is_new = any(getattr(each, _STEPPED, None) != each._version and bool(each.any()) for each in gradients)
    for gradient in gradients:
        setattr(gradient, _STEPPED, gradient._version)
    copies = () if is_new else {copy for each in originals for copy in _copies[each]}
    if any(each.grad is not None for copy in copies for each in copy.parameters()):
        raise ShardingError(
            "This optimizer holds the original model's parameters, and the gradients went to the split "
            "model, which is a copy. Build the optimizer after parallelize, from the parameters of what it "
            "returned."
        )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    groups = [group for group in optimizer.param_groups if any(each in _shards for each in group["params"])]
    if not groups:
        return
    for _, (frame, _) in zip(range(_SCALER_DEPTH), traceback.walk_stack(None)):
        is_scaler = frame.f_globals.get("__name__", "").endswith(".grad_scaler")
        if is_scaler and frame.f_locals["self"].is_enabled():
            raise ShardingError(
                "GradScaler sees only this rank's shards, so one rank could skip a step that the others "
                "take. Use torch.autocast with bfloat16 and no scaler, or a fixed "
                "meshwright.forward_backward(model, ..., loss_scale=)."
            )
    if _elementwise.get(optimizer) != len(groups):
        if not all(_is_elementwise(optimizer, group) for group in groups):
            raise ShardingError(
                f"{type(optimizer).__name__} does not update each element on its own, so on shards it would "
                "differ from one device. Use one that does, such as torch.optim.AdamW, or keep the weights "
                "whole with strategy='data'."
            )
        _elementwise[optimizer] = len(groups)


def _is_elementwise(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Of an unknown optimizer, new ones with the same settings update a small matrix and its quarters."""
    kind: Any = type(optimizer)
    if any(kind is getattr(torch.optim, name) for name in _ELEMENTWISE.split()):
        return True
    if any(isinstance(each, Optimizer) for each in vars(optimizer).values()):  # the inner one is checked
        return True
    settings = {name: each for name, each in group.items() if name not in ("params", "param_names")}
    settings |= {"lr": 0.1} if settings.get("lr") is not None else {}
    accepted = {name: settings[name] for name in inspect.signature(kind).parameters if name in settings}
    random = torch.Generator().manual_seed(0)
    values = torch.randn(4, 6, 8, generator=random, dtype=torch.float32, device="cpu").to(
        group["params"][0].device
    )

    def updated(rows: slice, columns: slice) -> Any:
        start, *gradients = values[:, rows, columns]
        parameter = torch.nn.Parameter(start.clone())
        trial = kind([{**settings, "params": [parameter]}], **accepted)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            trial.step()
        return parameter.detach() - start

    try:
        whole = updated(slice(None), slice(None))
        quarters = [(r, c) for r in (slice(2), slice(2, None)) for c in (slice(3), slice(3, None))]
        limit = 1e-4 * float(whole.abs().max())
        return all(torch.allclose(updated(*each), whole[each], rtol=0, atol=limit) for each in quarters)
    except Exception:  # it cannot be tried, so it cannot be trusted
        return False
