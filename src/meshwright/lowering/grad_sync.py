"""Whole tensors go into split work. That is free, but each rank then has only a term of their gradients.

The sum takes two nodes of autograd's graph. The backward of `sync_in_backward` starts it and that of
`await_sums` finishes it. Autograd runs nodes in the reverse of their order, so what the program does
between the two calls overlaps with the sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.lowering.autograd_collectives import first_order_only
from meshwright.lowering.group import Group, Partition


def await_sums(origins: Sequence[Tensor]) -> Tensor:
    """A ticket for `sync_in_backward`. The summed gradients go to `origins`."""
    ticket: Tensor = _Await.apply(*origins)  # type: ignore[no-untyped-call]
    return ticket


def sync_in_backward(
    ticket: Tensor, tensors: Sequence[Tensor], partitions: Sequence[Partition], groups: Sequence[Group]
) -> Sequence[Tensor]:
    """A single tensor may have been gathered from its origin along the first groups, as `partitions` say."""
    if not ticket.requires_grad:
        return tensors
    results: Sequence[Tensor] = _SyncInBackward.apply(ticket, list(tensors), partitions, groups)  # type: ignore[no-untyped-call]
    return results


class _Await(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *origins: Tensor) -> Any:
        context.set_materialize_grads(False)
        context.count, context.finish = len(origins), None
        return origins[0].new_empty(0)

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        finish, context.finish = context.finish, None
        sums = finish() if finish else {}
        return tuple(sums.get(index) for index in range(context.count))


class _SyncInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ticket: Tensor, tensors: list[Tensor], partitions: Any, groups: Any) -> Any:
        context.set_materialize_grads(False)
        context.waiter, context.partitions, context.groups = ticket.grad_fn, partitions, groups
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    @first_order_only
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        if terms := {index: each.to_dense() for index, each in enumerate(gradients) if each is not None}:
            finish, indices = _start(list(terms.values()), context.partitions, context.groups), list(terms)
            context.waiter.finish = lambda: dict(zip(indices, finish(), strict=True))
        return None, None, None, None


def _start(
    terms: list[Tensor], partitions: Sequence[Partition], groups: Sequence[Group]
) -> Callable[[], list[Tensor]]:
    """Only the last collective runs in the background: ranks may differ in where they wait for it."""
    if partitions:
        scattered = groups[0].start_reduce_scatter(terms[0], partitions[0])
        first: Callable[[], list[Tensor]] = lambda: [scattered()]  # noqa: E731
    else:
        first = groups[0].start_sums(terms)
    return _start(first(), partitions[1:], groups[1:]) if groups[1:] else first
