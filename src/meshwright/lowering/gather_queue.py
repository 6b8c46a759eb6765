"""The gathers that one call of a program has started ahead of their use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from meshwright.lowering.autograd_collectives import Unchanged
from meshwright.lowering.group import Group, Partition

Slot: TypeAlias = tuple[int, int]
"""The number of a queue, and a place in it."""


class Gather(NamedTuple):
    partition: Partition
    depth: int
    """The last gather of its pass that is started before this one is used."""
    weight: int | None
    """The position of the parameter that is gathered. None where the forward pass lends a shard."""
    casts: tuple[torch.dtype, ...] = ()


class Queue:
    """Of one pass along one axis. All ranks of the group take the same gathers, and so start the same."""

    def __init__(self, gathers: Sequence[Gather], weights: Sequence[Unchanged], group: Group) -> None:
        self._gathers, self.group = gathers, group
        self.shards = {i: weights[each.weight] for i, each in enumerate(gathers) if each.weight is not None}
        self._started: dict[int, Callable[[], Tensor]] = {}

    def take(self, index: int) -> Tensor:
        self.shards[index]()  # raises if it has been written to since the forward pass
        depth = self._gathers[index].depth
        # The backward pass skips what no gradient reaches, and may be run more than once.
        for passed in [each for each in self._started if not index <= each <= depth]:
            self._started.pop(passed)()
        for each in range(index, depth + 1):
            if each not in self._started and each in self.shards:
                partition, _, _, casts = self._gathers[each]
                shard = functools.reduce(Tensor.to, casts, self.shards[each].tensor).to_dense()
                self._started[each] = self.group.start_gather(shard, partition)
        return self._started.pop(index)()


@dataclass(frozen=True, eq=False)
class Schedule:
    """Called at the start of each call, for its queues."""

    passes: Sequence[tuple[int, Sequence[Gather]]]
    """For each queue, its axis and its gathers in order of use."""

    def __call__(self, weights: Sequence[Tensor], groups: Sequence[Group]) -> list[Queue]:
        kept = [Unchanged(each) for each in weights]
        return [Queue(gathers, kept, groups[axis]) for axis, gathers in self.passes]


def open_queues(schedule: Schedule, weights: Sequence[Tensor], groups: Sequence[Group]) -> list[Queue]:
    return schedule(weights, groups)


def prefetched(
    queues: Sequence[Queue], shard: Tensor, partition: Partition, slot: Slot, again: Slot | None
) -> Tensor:
    """`gather(shard, partition)`. `again` is its slot in the backward pass, if it is recomputed."""
    number, index = again if again and torch.is_grad_enabled() else slot
    return queues[number].group.finish_gather(shard, partition, lambda: queues[number].take(index))
