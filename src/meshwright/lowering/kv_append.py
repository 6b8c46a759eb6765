"""State that grows at its end, such as a KV cache, gets spare room, so a step copies only what is new."""

from __future__ import annotations

from collections.abc import Collection
from typing import TypedDict

import torch

from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value

_FEWEST_BYTES = 1 << 16
"""Below this, one `cat` is quicker than the three calls that appending takes."""
_ROOM = "_meshwright_room"


def growing(graph: RankGraph, kept: Collection[int]) -> RankGraph:
    """`kept` says which outputs are state."""
    state = {
        output.name
        for index, output in enumerate(graph.outputs)
        if index in kept and isinstance(output, Value)
    }
    # A sliding window keeps the end of what has grown.
    state |= {
        op.inputs[0].name for op in graph.ops if op.kind == "aten.slice" and op.results[0].name in state
    }

    def rewritten(op: Op) -> Op:
        is_pair = op.kind == "aten.cat" and len(op.inputs) == 2 and not (op.has_side_effects or op.needs)
        if not (is_pair and op.inputs[0] in graph.inputs and op.results[0].name in state):
            return op
        if len({(value.dtype, value.ndim) for value in op.tensors}) > 1:
            return op
        return op.replace(
            target="local.append", args={"old": op.inputs[0], "new": op.inputs[1], "dim": op.get("dim", 0)}
        )

    return RankGraph(graph.inputs, [rewritten(op) for op in graph.ops], graph.outputs)


class _Room(TypedDict):
    """It is saved with its tensor, and `torch.load` refuses a class that it does not know."""

    memory: torch.Tensor
    used: int


def append(old: torch.Tensor, new: torch.Tensor, dim: int) -> torch.Tensor:
    """`cat((old, new), dim)`."""
    if old.nbytes < _FEWEST_BYTES:
        return torch.cat((old, new), dim)
    result = extended(old, new.shape[dim], dim)
    result.narrow(dim, old.shape[dim], new.shape[dim]).copy_(new)
    return result


def extended(old: torch.Tensor, count: int, dim: int) -> torch.Tensor:
    """`old` with `count` more places to fill. Only the latest result grows in place, so earlier ones stay."""
    start, room = old.shape[dim], getattr(old, _ROOM, None)
    end = start + count
    if (
        room is None
        or room["used"] != start
        or room["memory"].shape[dim] < end
        or room["memory"].data_ptr() != old.data_ptr()
    ):
        shape = list(old.shape)
        shape[dim] = end + max(16, end // 16)
        room = _Room(memory=old.new_empty(shape), used=start)
        room["memory"].narrow(dim, 0, start).copy_(old)
    room["used"], result = end, room["memory"].narrow(dim, 0, end)
    setattr(result, _ROOM, room)
    return result
