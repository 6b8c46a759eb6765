"""Removes the operators whose results are already there, or are never used."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from meshwright.sharding.op import Op, Value


def without_repeats(ops: Iterable[Op], written: Collection[str], distinct: Collection[str]) -> list[Op]:
    """Drops views that change nothing and operators that have been run before.

    The values named in `distinct` leave the graph, so they keep their names and their own memory.
    """
    replaced: dict[str, Value] = {}
    earlier: dict[bytes, Op] = {}
    reshaped: dict[str, Value] = {}
    kept = []
    for op in ops:
        if any(value.name in replaced for value in op.inputs):
            op = op.map_inputs(lambda value: replaced.get(value.name, value))
        is_pure = not (
            op.has_side_effects
            or op.draws
            or op.binds
            or op.annotation
            or any(v.name in written for v in op.inputs)
        )
        if is_pure and op.kind == "aten.reshape":
            op = op.with_args(self=reshaped.get(op.inputs[0].name, op.inputs[0]))
            if op.results[0].name not in distinct:
                reshaped[op.results[0].name] = op.inputs[0]
        if is_pure and len(op.results) == len(op.outputs) and not any(v.name in distinct for v in op.results):
            if _changes_nothing(op):
                replaced[op.results[0].name] = op.inputs[0]
                continue
            first = earlier.setdefault(msgspec.msgpack.encode((op.target, op.args, op.chunk, op.owners)), op)
            if first is not op:
                replaced.update(
                    (value.name, same) for value, same in zip(op.results, first.results, strict=False)
                )
                continue
        kept.append(op)
    return kept


def _changes_nothing(op: Op) -> bool:
    if op.kind == "aten.permute":
        return bool(op.get("dims") == tuple(range(op.inputs[0].ndim)))
    return (
        op.kind in ("aten.reshape", "aten.expand", "aten.slice") and op.inputs[0].shape == op.results[0].shape
    )


def without_unused(ops: list[Op], outputs: Iterable[Any]) -> list[Op]:
    used = {output.name for output in outputs if isinstance(output, Value)}
    kept = []
    for op in reversed(ops):
        if op.has_side_effects or op.gives_size or any(value.name in used for value in op.results):
            used.update(value.name for value in op.inputs)
            kept.append(op)
    return kept[::-1]
