"""Operators that work along some dims and treat the others as a batch."""

from collections.abc import Callable, Iterable
from typing import Any

from meshwright.sharding.op import Items, Op
from meshwright.sharding.rule import Label, Rule, labelled, trailing
from meshwright.sharding.rules.registry import rule
from meshwright.sharding.sizes import Size, product


def along(op: Op, dims: Iterable[int], **facts: Any) -> Rule:
    """`dims` stay whole. Every tensor has the dims of the first input, or its last ones."""
    ndim = op.inputs[0].ndim
    whole = {dim % ndim - ndim for dim in dims} if ndim else set()
    labels = [[None if label in whole else label for label in trailing(value.ndim)] for value in op.tensors]
    return labelled(op, labels, **facts)


@rule(
    "softmax.int log_softmax.int _softmax _log_softmax cumsum cumprod logcumsumexp topk sort argsort glu diff"
)
def along_one_dim(op: Op) -> Rule:
    return along(op, [op.get("dim", -1)])


@rule("flip roll")
def along_listed_dims(op: Op) -> Rule:
    return along(op, op.get("dims")) if op.get("dims") else Rule(op)


@rule("tril triu")
def triangle(op: Op) -> Rule:
    return along(op, [-2, -1])


@rule("layer_norm rms_norm")
def norm(op: Op) -> Rule:
    return along(op, range(-len(op.get("normalized_shape")), 0))


@rule("_weight_norm")
def weight_norm(op: Op) -> Rule:
    """Each slice along `dim` is scaled to its own norm. With -1, the whole tensor has one."""
    if op.get("dim", 0) < 0 or op.inputs[1].ndim != op.inputs[0].ndim:
        return Rule(op)
    return along(op, (dim for dim in range(op.inputs[0].ndim) if dim != op.get("dim", 0)))


@rule("pad constant_pad_nd")
def pad(op: Op) -> Rule:
    return along(op, range(-len(op.get("pad")) // 2, 0))


@rule(
    "sum.default sum.dim_IntList mean.default mean.dim amax amin max.dim min.dim argmax argmin any all "
    "prod.dim_int logsumexp var.dim var.correction std.dim std.correction linalg_vector_norm"
)
def reduction(op: Op) -> Rule:
    source = op.inputs[0]
    if source.ndim == 0:
        return Rule(op)
    dims = op.get("dim", ())
    reduced = {
        dim % source.ndim for dim in ((dims,) if isinstance(dims, int) else dims or range(source.ndim))
    }
    labels: list[Label] = list(range(source.ndim))
    if op.results[0].ndim == source.ndim:
        result = [None if dim in reduced else dim for dim in labels]
    else:
        result = [dim for dim in labels if dim not in reduced]
    rows = [labels] + [result] * len(op.results)
    if op.kind not in ("aten.sum", "aten.mean") or not op.results[0].dtype == source.dtype != "bool":
        return labelled(op, rows)

    def own_term(local: Op, whole: Op, offset: Callable[[int, int], Size]) -> Op:
        count, own = (product(*(value.shape[dim] for dim in reduced)) for value in (source, local.inputs[0]))
        if op.kind == "aten.sum" or own == count:
            return local
        args = {
            "tensor": local.inputs[0],
            "dims": Items(tuple(reduced)),
            "keepdim": len(result) == source.ndim,
        }
        return local.replace(target="local.mean_part", args=args | {"count": count})

    return labelled(op, rows, summed=sorted(reduced), additive=True, multiply_adds=0, localize=own_term)
