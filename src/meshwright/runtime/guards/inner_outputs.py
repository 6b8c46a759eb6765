"""Outputs from which the model has computed other outputs, such as hidden states beside a loss.

The caller gets a gathered copy of such a tensor. The gradient of the later outputs goes through the shards
and passes the copy by, so asking the copy for it is refused.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.backends.tensor_types import PLAIN_TYPES
from meshwright.capture.object_kinds import INTERNAL
from meshwright.errors import ShardingError
from meshwright.torch_compat import tree_leaves

_STATE = f"{INTERNAL}_inner"


@dataclass
class _State:
    later: list[Any]
    """The nodes of the outputs that were computed from it."""
    watchers: list[object]
    """Those nodes share it. If they held all of this, they would hold themselves."""


class _InnerOutput(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (cls, torch.Tensor) for kind in types):
            return NotImplemented
        with torch_compat.without_subclass_overrides():
            if function in (torch.Tensor.register_hook, torch.Tensor.retain_grad):
                vars(args[0])[_STATE].watchers.append(function)
            elif function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
                inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
                for each in tree_leaves(inputs):
                    if isinstance(each, cls) and _passes(tree_leaves(args[0]), vars(each)[_STATE].later):
                        raise _refusal()
            return function(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.as_subclass(torch.Tensor), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)


PLAIN_TYPES.add(_InnerOutput)


def guard_inner_outputs(outputs: Sequence[Any], inner: Mapping[int, Sequence[int]]) -> None:
    """`inner` is as in `Graph`, for the outputs that are copies."""
    for index, later in inner.items():
        nodes = [outputs[each].grad_fn for each in later if outputs[each].grad_fn]
        if type(tensor := outputs[index]) is torch.Tensor and nodes:
            vars(tensor)[_STATE] = state = _State(nodes, [])
            tensor.__class__ = _InnerOutput
            for node in nodes:
                node.register_prehook(partial(_refuse_if_watched, state.watchers))


def _refuse_if_watched(watchers: list[object], gradients: Sequence[Any]) -> None:
    if watchers and any(each is not None for each in gradients):
        raise _refusal()


def _passes(results: Sequence[Any], nodes: Sequence[Any]) -> bool:
    """Whether the backward pass from `results` comes to one of the nodes."""
    pending = [each.grad_fn for each in results if isinstance(each, torch.Tensor)]
    visited = set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [each for each, _ in node.next_functions]
    return not visited.isdisjoint(nodes)


def _refusal() -> ShardingError:
    return ShardingError(
        "The gradient of one output of a split model was asked for with respect to another, or a hook waits "
        "for it, but the caller has only a copy of that tensor. Take the tensor in a forward hook on the "
        "layer that makes it: the model then runs in pieces, and the gradient passes through that tensor."
    )
