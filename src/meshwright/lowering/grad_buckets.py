"""Groups the gradient sums of weights into buckets, and lets each overlap with the backward pass."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from meshwright.lowering.rank_graph import Segment
from meshwright.sharding.op import Items, Op, Value, from_name

ENTER = "pending.enter"
BUCKET_BYTES = 25 << 20
_MOVABLE = ("aten.to", "aten._to_copy", "aten.permute", "aten.reshape", "aten.alias")


@dataclass
class _Bucket:
    position: int
    members: list[Op] = field(default_factory=list)
    size: int = 0


def bucketed(segments: list[Segment], parameters: Collection[str]) -> list[Segment]:
    """Replaces each `ENTER`. A bucket's sum is awaited when the next one's has been started.

    The ranks that sum together hold tensors of equal sizes, so they form the same buckets.
    """
    buckets, movable = _filled(segments, parameters)
    hoisted: dict[int, list[Op]] = defaultdict(list)
    replaced: dict[int, list[Op]] = {}
    moved: set[str] = set()

    def makers(value: Value, position: int) -> Iterator[Op]:
        op = movable.get(value.name)
        if op is not None and value.name not in moved and where[id(op)] >= position:
            moved.add(value.name)
            replaced[id(op)] = []
            yield from (*makers(op.inputs[0], position), op)

    where = {id(op): position for position, segment in enumerate(segments) for op in segment.ops}
    pairs = [_pair(bucket.members) for bucket in buckets]
    for earlier, (waiting, _) in zip([*buckets[:1], *buckets], pairs, strict=False):
        ready = [op for origin in waiting.inputs for op in makers(origin, earlier.position)]
        hoisted[earlier.position] += [*ready, waiting]
    for bucket, (_, syncing) in zip(buckets, pairs, strict=True):
        replaced |= {id(op): [] for op in bucket.members}
        if syncing.get("partitions"):  # its tensor is gathered only just before
            replaced[id(bucket.members[0])] = [syncing]
        else:
            hoisted[bucket.position].append(syncing)

    def rewritten(op: Op) -> list[Op]:
        return replaced.get(id(op), list(_pair([op])) if op.target == ENTER else [op])

    return [
        each
        for position, segment in enumerate(segments)
        for each in (
            Segment(hoisted[position]),
            Segment([new for op in segment.ops for new in rewritten(op)], segment.is_recomputed),
        )
    ]


def _filled(segments: list[Segment], parameters: Collection[str]) -> tuple[list[_Bucket], dict[str, Op]]:
    """Also the casts and views of parameters, which can be computed early for a bucket that needs them."""
    movable: dict[str, Op] = {}
    buckets: list[_Bucket] = []
    filling: dict[object, _Bucket] = {}
    for position, segment in enumerate(segments):
        for op in segment.ops:
            origin: Any = op.get("origin") if op.target == ENTER else next(iter(op.inputs), None)
            is_early = origin and (origin.name in parameters or origin.name in movable)
            if is_early and op.kind in _MOVABLE and not (op.has_side_effects or segment.is_recomputed):
                movable |= {value.name: op for value in op.results if _is_fixed(value)}
            if op.target != ENTER or not is_early or (op.get("partitions") and segment.is_recomputed):
                continue
            size = math.prod(origin.shape) * from_name(origin.dtype).itemsize
            key = id(op) if op.get("partitions") else (op.get("axes"), origin.dtype)
            if key not in filling or filling[key].size + size > BUCKET_BYTES:
                filling[key] = _Bucket(position)
                buckets.append(filling[key])
            filling[key].members.append(op)
            filling[key].size += size
    return buckets, movable


def _pair(members: list[Op]) -> tuple[Op, Op]:
    first = members[0]
    ticket = Value(f"sums:{first.results[0].name}", (0,), first.results[0].dtype)
    origins, tensors = (Items(tuple(op.get(name) for op in members)) for name in ("origin", "tensor"))
    args: dict[str, Any] = {"ticket": ticket, "tensors": tensors}
    args |= {name: first.args[name] for name in ("partitions", "axes")}
    return (
        Op("local.await_sums", {"origins": origins}, (ticket,)),
        Op("local.enter", args, tuple(op.results[0] for op in members)),
    )


def _is_fixed(value: Value) -> bool:
    return all(isinstance(size, int) for size in value.shape)
