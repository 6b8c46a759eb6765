"""Finds rotary embeddings that swap the halves of a head, and pairs those of the queries and the keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from meshwright.backends.fusion.chains import FLOATS, Chains
from meshwright.backends.kernel_checks import Kernel
from meshwright.sharding.op import Op, Value, from_name

_ROTATION = ("add.Tensor", ("mul.Tensor", "x", "cos"), ("mul.Tensor", "turned", "sin"))


@dataclass(frozen=True)
class Rotation:
    """Its kernel takes `cos, sin`, the dtype of each result, and one or two `x`.

    Where `x` is wider than `cos`, the rest of it passes through.
    """

    x: Value
    cos: Value
    sin: Value
    result: Value
    ops: list[Op]


def fuse_rotations(chains: Chains, kernel_for: Callable[[Rotation], Kernel | None]) -> None:
    def fuse(kernel: Kernel, members: Sequence[Rotation]) -> bool:
        results = [each.result for each in members]
        dtypes = tuple(from_name(each.dtype) for each in results)
        arguments = (members[0].cos, members[0].sin, dtypes, *(each.x for each in members))
        return chains.fuse(kernel, [op for each in members for op in each.ops], results, arguments)

    alike: dict[tuple[object, ...], list[tuple[Kernel, Rotation]]] = defaultdict(list)
    for op in chains.of_kind("aten.add"):
        if found := _rotation(chains, op.results[0]):
            for each in filter(None, (_of_wider(chains, found), found)):
                result, cast = chains.after_cast(each.result)
                each = replace(each, result=result, ops=each.ops + cast)
                if kernel := kernel_for(each):
                    key = (each.cos, each.sin, each.x.ndim, each.x.shape[-1], op.needs, op.module)
                    alike[key].append((kernel, each))
                    break
    for waiting in alike.values():
        while waiting:
            kernel, first = waiting.pop(0)
            if waiting and _are_independent(first, waiting[0][1]) and fuse(kernel, [first, waiting[0][1]]):
                waiting.pop(0)
            else:
                fuse(kernel, [first])


def _are_independent(first: Rotation, second: Rotation) -> bool:
    return first.x != second.x and not any(second.x in op.results for op in first.ops)


def _rotation(chains: Chains, result: Value) -> Rotation | None:
    for names, ops in chains.matches(result, _ROTATION):
        if not all(isinstance(each, Value) and each.dtype in FLOATS and each.ndim for each in names.values()):
            continue
        x, cos, sin = names["x"], names["cos"], names["sin"]
        is_regular = (cos.shape, cos.dtype) == (sin.shape, sin.dtype) and cos.shape[-1] == x.shape[-1]
        if is_regular and x.shape == result.shape and (turn := _half_turn(chains, x, names["turned"])):
            return Rotation(x, cos, sin, result, ops + turn)
    return None


def _half_turn(chains: Chains, x: Value, turned: Value) -> list[Op]:
    """The operators of `cat((-second, first), -1)` on the equal halves of `x`, if that is `turned`."""
    cat = chains.maker(turned)
    if not (cat and _is_pair_on_last_dim(cat, "aten.cat") and turned.dtype == x.dtype):
        return []
    negation, split = map(chains.maker, cat.inputs)
    if not (negation and negation.kind == "aten.neg" and split):
        return []
    halves = (cat.inputs[1], negation.inputs[0])
    is_swap = _is_pair_on_last_dim(split, "aten.split_with_sizes") and split.tensors == (x, *halves)
    return [cat, negation, split] if is_swap and halves[0].shape == halves[1].shape else []


def _of_wider(chains: Chains, rotation: Rotation) -> Rotation | None:
    """The rotation of the first part of a tensor, to which the rest is joined again."""
    split, cat = chains.maker(rotation.x), chains.only_user(rotation.result)
    if (
        split
        and cat
        and _is_pair_on_last_dim(split, "aten.split_with_sizes")
        and _is_pair_on_last_dim(cat, "aten.cat")
        and (split.results[0], cat.inputs) == (rotation.x, (rotation.result, split.results[1]))
    ):
        return replace(rotation, x=split.inputs[0], result=cat.results[0], ops=[*rotation.ops, split, cat])
    return None


def _is_pair_on_last_dim(op: Op, kind: str) -> bool:
    return (
        (op.kind, len(op.tensors)) == (kind, 3)
        and op.get("dim", 0) in (-1, op.results[0].ndim - 1)
        and all(isinstance(each.shape[-1], int) for each in op.tensors)
    )
