"""One spelling for each idea, so that rules and later passes have few operators to know."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

from meshwright.sharding.op import DEVICE, Constant, Items, Op, Value

_RESHAPES = {"view.default", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze", "ravel", "alias"}
_SPLITS = {"split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk"}
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}


def canonical(op: Op) -> Op:
    if op.writes or op.is_random or op.annotation or not op.results:
        return op
    names = {op.kind.removeprefix("aten."), op.target.removeprefix("aten.")}
    result = op.results[0]
    source, dtype = op.args.get("self"), Constant(result.dtype)
    if names & _RESHAPES or (names & {"slice", "narrow"} and op.inputs[0].shape == result.shape):
        return op.replace(target="aten.reshape.default", args={"self": source, "shape": Items(result.shape)})
    if names & {"expand", "expand_as", "broadcast_to"}:
        return op.replace(target="aten.expand.default", args={"self": source, "size": Items(result.shape)})
    if names & _SPLITS:
        return _split(op, op.results, op.get("dim", 0) % result.ndim)
    if (order := _permutation(op, names)) is not None:
        return op.replace(target="aten.permute.default", args={"self": source, "dims": Items(tuple(order))})
    if names & {"cat", "concat", "concatenate"}:
        # `cat` skips tensors of shape [0] whatever the others' shape, and an empty cache holds those.
        parts = tuple(part for part in op.inputs if part.shape != (0,) or part.dtype != result.dtype)
        return op.replace(target="aten.cat.default").with_args(tensors=Items(parts or op.inputs))
    # The remaining ones take a tensor only for its shape or dtype, which must not cost a gather.
    if names & {"type_as", "to.other"}:
        return op.replace(target="aten.to.dtype", args={"self": source, "dtype": dtype})
    for fill, value in _FILLS.items():
        if names & {f"new_{fill}", f"{fill}_like"}:
            args = {"size": Items(result.shape), "fill_value": op.get("fill_value", value)}
            return op.replace(target="aten.full.default", args=args | {"dtype": dtype, "device": DEVICE})
    return op


def _permutation(op: Op, names: set[str]) -> list[int] | None:
    order = list(range(op.results[0].ndim))
    if names & {"t", "numpy_T"}:
        return order[::-1]
    if names & {"transpose", "swapaxes", "swapdims", "mT"} and order:
        first, second = (-2, -1) if "mT" in names else (op.get(name) for name in list(op.args)[1:])
        order[first], order[second] = order[second], order[first]
        return order
    if "movedim.int" in names and order:
        order.insert(op.get("destination") % len(order), order.pop(op.get("source")))
        return order
    return None


def _split(op: Op, pieces: Iterable[Value], dim: int) -> Op:
    outputs = tuple(pieces)
    args = {
        "self": op.inputs[0],
        "split_sizes": Items(tuple(piece.shape[dim] for piece in outputs)),
        "dim": dim,
    }
    return op.replace(target="aten.split_with_sizes.default", args=args, outputs=outputs)


def merge_slices(ops: list[Op]) -> list[Op]:
    """Slices that tile a dim become one split, which shows the parts of a fused weight to the planner."""
    groups: dict[tuple[Value, int], list[tuple[int, int]]] = defaultdict(list)
    for index, op in enumerate(ops):
        if (
            op.target in ("aten.slice.Tensor", "aten.narrow.default")
            and not op.has_side_effects
            and op.get("step", 1) == 1
        ):
            source, start = op.inputs[0], op.get("start", 0)
            dim = op.get("dim", 0) % source.ndim
            size = source.shape[dim]
            if isinstance(size, int) and isinstance(start, int) and isinstance(op.results[0].shape[dim], int):
                groups[source, dim].append((slice(start, None).indices(size)[0], index))
    merged: dict[int, Op | None] = {}
    for (source, dim), members in groups.items():
        starts, indices = zip(*sorted(members), strict=True)
        pieces = [ops[index].results[0] for index in indices]
        edges = list(itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0))
        if len(pieces) > 1 and edges == [*starts, source.shape[dim]]:
            merged |= dict.fromkeys(indices)
            merged[min(indices)] = _split(ops[min(indices)], pieces, dim)
    return [kept for index, op in enumerate(ops) if (kept := merged.get(index, op)) is not None]
