"""Operators that pick elements by index."""

from collections.abc import Callable
from typing import Any

from meshwright.sharding.op import Op, Value
from meshwright.sharding.rule import Label, Rule, from_equation, labelled, trailing
from meshwright.sharding.rules.registry import rule
from meshwright.sharding.sizes import Size


@rule("embedding")
def embedding(op: Op) -> Rule:
    """A lookup is a product with one-hot rows, so the vocabulary is a summed factor."""
    if op.inputs[0].ndim != 2 or op.get("scale_grad_by_freq"):
        return Rule(op)
    facts: dict[str, Any] = {"multiply_adds": 0, "bytes_from": [2], "localize": _own_rows}
    if op.get("sparse"):  # its gradient stays sparse only where no sum over the ranks is needed
        ids = [None] * op.inputs[1].ndim
        return labelled(op, [[None, "d"], ids, [*ids, "d"]], **facts)
    return from_equation(op, "v d, ... -> ... d", summed="v", contiguous_sum=True, **facts)


def _own_rows(local: Op, whole: Op, offset: Callable[[int, int], Size]) -> Op:
    table, ids = local.inputs
    rows = whole.inputs[0].shape[0]
    if table.shape[0] == rows:
        return local
    args = {"table": table, "ids": ids, "start": offset(0, 0), "rows": rows}
    return local.replace(target="local.lookup", args=args | {"padding": local.get("padding_idx", -1)})


@rule("index_select")
def index_select(op: Op) -> Rule:
    source, index = op.inputs
    if source.ndim == 0 or index.ndim == 0:
        return Rule(op)
    dim = op.get("dim") % source.ndim
    before, after = list(range(dim)), list(range(dim + 1, source.ndim))
    return labelled(op, [[*before, None, *after], ["i"], [*before, "i", *after]], bytes_from=[2])


@rule("index.Tensor")
def index(op: Op) -> Rule:
    source, *indices = op.inputs
    dims = [dim for dim, entry in enumerate(op.get("indices")) if isinstance(entry, Value)]
    if any(entry.dtype in ("bool", "uint8") for entry in indices):
        return Rule(op)
    labels: list[Label] = [None if dim in dims else dim for dim in range(source.ndim)]
    result = _picked(labels, dims, trailing(max(entry.ndim for entry in indices)))
    rows = [labels, *(trailing(entry.ndim) for entry in indices), result]
    return labelled(op, rows, bytes_from=[len(op.inputs)])


@rule("gather")
def gather(op: Op) -> Rule:
    source, index = op.inputs
    if source.ndim == 0 or index.ndim != source.ndim:
        return Rule(op)
    dim = op.get("dim") % source.ndim
    # Gather does not broadcast: where the index is shorter, it reads the source's first elements.
    same = [each if source.shape[each] == index.shape[each] else None for each in range(source.ndim)]
    picked: list[Label] = [*same[:dim], "i", *same[dim + 1 :]]
    return labelled(op, [[*same[:dim], None, *same[dim + 1 :]], picked, picked], bytes_from=[2])


@rule("index_copy index_add index_fill")
def index_write(op: Op) -> Rule:
    target = op.inputs[0]
    if target.ndim == 0 or any(value.ndim not in (0, target.ndim) for value in op.inputs[2:]):
        return Rule(op)
    dims: list[Label] = [None if dim == op.get("dim") % target.ndim else dim for dim in range(target.ndim)]
    rows: list[list[Label]] = [dims, [None] * op.inputs[1].ndim]
    rows += [dims[: value.ndim] for value in op.tensors[2:]]
    return labelled(op, rows, bytes_from=_written_part(op))


@rule("scatter scatter_add scatter_reduce")
def scatter(op: Op) -> Rule:
    target = op.inputs[0]
    if target.ndim == 0 or any(value.ndim != target.ndim for value in op.inputs):
        return Rule(op)
    # Like gather, it does not broadcast.
    dims = [
        dim if dim != op.get("dim") % target.ndim and all(v.shape[dim] == size for v in op.inputs) else None
        for dim, size in enumerate(target.shape)
    ]
    return labelled(op, [dims] * len(op.tensors), bytes_from=_written_part(op))


@rule("index_put")
def index_put(op: Op) -> Rule:
    target, *indices, values = op.inputs
    dims = [dim for dim, entry in enumerate(op.get("indices")) if isinstance(entry, Value)]
    labels: list[Label] = list(range(target.ndim))
    if any(entry.dtype in ("bool", "uint8") for entry in indices):
        if len(indices) > 1 or values.ndim:
            return Rule(op)
        return labelled(op, [labels, labels[dims[0] : dims[0] + indices[0].ndim], [], labels])
    labels = [None if dim in dims else dim for dim in range(target.ndim)]
    picked = _picked(labels, dims, [None] * max((entry.ndim for entry in indices), default=0))
    if values.ndim > len(picked):
        return Rule(op)
    whole: list[list[Label]] = [[None] * entry.ndim for entry in indices]
    rows = [labels, *whole, picked[len(picked) - values.ndim :], labels]
    return labelled(op, rows, bytes_from=_written_part(op))


def _picked(labels: list[Label], dims: list[int], indices: list[Label]) -> list[Label]:
    """The indices' dims replace the indexed ones if those are adjacent, and come first otherwise."""
    kept = [label for label in labels if label is not None]
    at = dims[0] if dims and dims[-1] - dims[0] == len(dims) - 1 else 0
    return [*kept[:at], *indices, *kept[at:]]


def _written_part(op: Op) -> range | None:
    """In place, it touches no more of its target than it is given."""
    return range(1, len(op.inputs)) if op.writes else None
