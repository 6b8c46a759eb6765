"""Gathers the weights of the next block while this one computes, in the forward and the backward pass.

No operator moves. Each gather takes its result from a queue, which starts the following ones first. The ranks
of a group have the same gathers along its axis, and all that decides here is equal among them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch

from meshwright.capture.graph import Graph
from meshwright.lowering.gather_queue import Gather, Schedule, Slot
from meshwright.lowering.group import Group, Partition, extents
from meshwright.lowering.rank_graph import RankGraph
from meshwright.planning.prefetch import block_bytes, is_cast, prefetch_depths
from meshwright.sharding.op import Items, Op, Value, from_name

_QUEUES = Value("gathers:queues", (), "bool")
"""Not a tensor: the list that `open_queues` returns."""
_Slots: TypeAlias = dict[int, dict[tuple[bool, int], Slot]]
"""By an operator's id, then by whether it is for the backward pass and by the weight's position."""


class _Use(NamedTuple):
    op: Op
    position: int
    """Among the weights that the operator gathers again."""
    axis: int
    partition: Partition
    size: int
    parameter: Value | None = None
    casts: tuple[torch.dtype, ...] = ()


def prefetching(own: RankGraph, whole: Graph, groups: Sequence[Group]) -> RankGraph:
    axes = {axis for axis, group in enumerate(groups) if group.overlaps}
    if not axes:
        return own
    makers = {value.name: op for outer in own.ops for op in _inside(outer) for value in op.results}
    parameters = {value.name for value in whole.parameters} - whole.written
    forward: list[_Use] = []
    backward: list[_Use] = []
    for outer in own.ops:
        found = (_gather_of(op, makers, parameters) for op in _inside(outer) if op.target == "group.gather")
        uses = [use for use in found if use and use.axis in axes]
        forward += uses
        if outer.target == "local.recomputed":
            backward[:0] = uses
        elif outer.target == "local.regathering":
            backward[:0] = [use for use in _regathers_of(outer) if use.axis in axes]
    if not forward:
        return own

    weights = list(dict.fromkeys(use.parameter for use in forward if use.parameter))
    places: dict[Value | None, int] = {value: place for place, value in enumerate(weights)}
    passes: list[tuple[int, Sequence[Gather]]] = []
    slots: _Slots = defaultdict(dict)
    for axis in sorted({use.axis for use in forward}):
        budget = block_bytes({u.parameter.name: u.size for u in forward if u.parameter and u.axis == axis})
        for is_backward, every in ((False, forward), (True, backward)):
            uses = [use for use in every if use.axis == axis]
            gathers = []
            for index, (use, depth) in enumerate(
                zip(uses, prefetch_depths([use.size for use in uses], budget), strict=True)
            ):
                slots[id(use.op)][is_backward, use.position] = (len(passes), index)
                gathers.append(Gather(use.partition, depth, places.get(use.parameter), use.casts))
            passes.append((axis, gathers))

    ops = [_rewritten(op, slots) for op in own.ops]
    args: dict[str, Any] = {"schedule": Schedule(passes), "weights": Items(tuple(weights))}
    args["axes"] = Items(tuple(range(len(groups))))
    first = next(index for index, op in enumerate(ops) if _QUEUES in op.inputs)
    ops.insert(first, Op("local.open_queues", args, (_QUEUES,), has_side_effects=True))
    return replace(own, ops=ops)


def _inside(op: Op) -> Sequence[Op]:
    return op.get("body").ops if op.target == "local.recomputed" else [op]


def _gather_of(op: Op, makers: dict[str, Op], parameters: set[str]) -> _Use | None:
    """If it gathers a parameter, as it is stored or after casts, which the queue can do ahead too."""
    shard, partition = op.inputs[0], op.get("partition0")
    source, casts = shard, list[torch.dtype]()
    while (maker := makers.get(source.name)) and is_cast(maker):
        casts.insert(0, from_name(source.dtype))
        source = maker.inputs[0]
    size = _gathered_bytes(shard, partition)
    # A rank with an empty shard skips the casts, so it could not tell where its operand comes from.
    if size is None or source.name not in parameters or (casts and 0 in partition[3]):
        return None
    return _Use(op, 0, op.get("axis"), partition, size, source, tuple(casts))


def _regathers_of(op: Op) -> Iterator[_Use]:
    """Of a route along several axes, only the first gather can start ahead."""
    for position, (shard, ((axis, partition), *_)) in enumerate(
        zip(op.get("shards"), op.get("routes"), strict=True)
    ):
        if (size := _gathered_bytes(shard, partition)) is not None:
            yield _Use(op, position, axis, partition, size)


def _gathered_bytes(shard: Value, partition: Partition) -> int | None:
    """None if that depends on the call."""
    dim, outer, widths, shares = partition
    others: Any = [*shard.shape[:dim], *shard.shape[dim + 1 :]]
    if not all(isinstance(size, int) for size in (*others, outer, *widths, *shares)):
        return None
    return int(math.prod(others) * sum(extents(partition)) * from_name(shard.dtype).itemsize)


def _rewritten(op: Op, slots: _Slots) -> Op:
    args: dict[str, Any]
    own = slots.get(id(op))
    if op.target == "local.recomputed" and any(id(each) in slots for each in _inside(op)):
        body = op.get("body")
        body = replace(
            body, inputs=(*body.inputs, _QUEUES), ops=[_rewritten(each, slots) for each in body.ops]
        )
        return op.with_args(body=body, queues=_QUEUES)
    if own is None:
        return op
    if op.target == "group.gather":
        args = {"queues": _QUEUES, "shard": op.inputs[0], "partition": op.get("partition0")}
        args |= {"slot": own[False, 0], "again": own.get((True, 0))}
        return op.replace(target="local.prefetched", args=args)
    args = {"queues": _QUEUES, "slots": [own.get((True, each)) for each in range(len(op.get("shards")))]}
    return op.with_args(**args)
