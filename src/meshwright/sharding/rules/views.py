"""Operators that rearrange elements. Their factors reveal the units, such as heads, in which to split."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from meshwright.sharding.cut import Cut
from meshwright.sharding.op import Items, Op
from meshwright.sharding.rule import Factor, Label, Localize, Member, Rule, labelled, trailing
from meshwright.sharding.rules.reductions import along
from meshwright.sharding.rules.registry import rule
from meshwright.sharding.sizes import Shape, Size, common_divisor, product, quotient


def _result_shape_as(argument: str) -> Localize:
    return lambda local, whole, offset: local.with_args(**{argument: Items(local.results[0].shape)})


@rule("reshape")
def reshape(op: Op) -> Rule:
    """Capture spells every view that only regroups dims (flatten, squeeze, ...) as a reshape."""
    source, result = op.inputs[0].shape, op.results[0].shape
    if 0 in source:
        return Rule(op)
    factors = []
    for (a, a_dim), (b, b_dim) in itertools.product(_places(source), _places(result)):
        # Two dims share the factor that lies inside both: after the later start, before the earlier end.
        outer = _multiple(a.outer, b.outer)
        rest_a = outer and quotient(product(a.outer, a.units), outer)
        rest_b = outer and quotient(product(b.outer, b.units), outer)
        if outer and rest_a and rest_b and (size := common_divisor(rest_a, rest_b)) != 1:
            members = [
                Member(slot, dim, Cut(_exact(outer, place.outer), size, (_exact(rest, size),)))
                for slot, dim, place, rest in ((0, a_dim, a, rest_a), (1, b_dim, b, rest_b))
            ]
            factors.append(Factor(tuple(members)))
    return Rule(op, tuple(factors), additive=True, bytes_from=(), localize=_result_shape_as("shape"))


def _places(shape: Shape) -> list[tuple[Cut, int]]:
    """Each dim as a cut of the flattened tensor."""
    return [(Cut(product(*shape[:dim]), size, (1,)), dim) for dim, size in enumerate(shape) if size != 1]


def _multiple(first: Size, second: Size) -> Size | None:
    """Whichever of the two is a multiple of the other."""
    return first if quotient(first, second) else second if quotient(second, first) else None


def _exact(size: Size, divisor: Size) -> Size:
    result = quotient(size, divisor)
    assert result is not None
    return result


@rule("permute")
def permute(op: Op) -> Rule:
    """Capture spells every transposition as a permute."""
    ndim = op.inputs[0].ndim
    order = [dim % ndim for dim in op.get("dims")]
    return labelled(op, [range(ndim), order], additive=True, bytes_from=())


@rule("expand")
def expand(op: Op) -> Rule:
    labels = [trailing(value.ndim) for value in op.tensors]
    return labelled(op, labels, additive=True, bytes_from=(), localize=_result_shape_as("size"))


@rule("repeat")
def repeat(op: Op) -> Rule:
    return _repeated(op, op.get("repeats"), lambda dim: (f"copy{dim}", dim))


@rule("repeat_interleave.self_int")
def repeat_interleave(op: Op) -> Rule:
    ndim = op.inputs[0].ndim
    if op.get("dim") is None or ndim == 0:
        return Rule(op)
    repeats = [op.get("repeats") if dim == op.get("dim") % ndim else 1 for dim in range(ndim)]
    found = _repeated(op, repeats, lambda dim: (dim, f"copy{dim}"))
    return replace(found, localize=lambda local, whole, offset: local.with_args(output_size=None))


def _repeated(op: Op, repeats: Sequence[Size], nesting: Callable[[Label], Label]) -> Rule:
    source, result = trailing(op.inputs[0].ndim), trailing(len(repeats))
    sizes: dict[Label, Size] = {f"copy{dim}": count for dim, count in zip(result, repeats, strict=True)}
    found = labelled(op, [source, [nesting(dim) for dim in result]], sizes=sizes, additive=True)
    # The counts are arguments, so only factors of the source can be split.
    return replace(found, factors=tuple(factor for factor in found.factors if len(factor.members) == 2))


@rule("select.int unbind.int")
def select(op: Op) -> Rule:
    ndim = op.inputs[0].ndim
    kept = [dim for dim in range(ndim) if dim != op.get("dim", 0) % ndim]
    return labelled(op, [range(ndim)] + [kept] * len(op.results), additive=True, bytes_from=())


@rule("stack")
def stack(op: Op) -> Rule:
    ndim = op.results[0].ndim
    dim = op.get("dim", 0) % ndim
    result = [*range(dim), None, *range(dim, ndim - 1)]
    return labelled(op, [range(ndim - 1)] * len(op.inputs) + [result])


@rule("slice.Tensor narrow.default")
def slice_(op: Op) -> Rule:
    source, step = op.inputs[0], op.get("step", 1)
    dim = op.get("dim", 0) % source.ndim
    found = along(op, [dim], additive=True, bytes_from=())
    size, start = op.results[0].shape[dim], op.get("start", 0)
    # Every n-th element picks one of n interleaved tensors, and the cut can fall between the n-tuples.
    if (
        isinstance(step, int)
        and start in range(step)
        and step > 1
        and product(size, step) == source.shape[dim]
    ):
        members = (Member(0, dim, Cut(1, size, (step,))), Member(1, dim, Cut.plain(size)))
        return replace(found, factors=(*found.factors, Factor(members)))
    return found


@rule("split_with_sizes")
def split(op: Op) -> Rule:
    """Capture spells chunks, splits and slices that tile a dim as this."""
    dim = op.get("dim", 0) % op.inputs[0].ndim

    def own_sizes(local: Op, whole: Op, offset: Callable[[int, int], Size]) -> Op:
        return local.with_args(split_sizes=Items(tuple(piece.shape[dim] for piece in local.results)))

    found = along(op, [dim], additive=True, bytes_from=(), localize=own_sizes)
    return _with_pieces(found, dim, 0, range(1, len(op.tensors)))


@rule("tensor_split.indices tensor_split.sections")
def split_at(op: Op) -> Rule:
    return along(op, [op.get("dim", 0)], additive=True, bytes_from=())


@rule("cat")
def cat(op: Op) -> Rule:
    ndim = op.results[0].ndim
    if any(value.ndim != ndim for value in op.inputs):
        return Rule(op)
    dim = op.get("dim", 0) % ndim
    return _with_pieces(along(op, [dim]), dim, len(op.inputs), range(len(op.inputs)))


def _with_pieces(found: Rule, dim: int, joined: int, pieces: Sequence[int]) -> Rule:
    """Add the factor that all pieces of a dim have in common: the heads of a fused Q, K and V."""
    sizes = [size for slot in pieces if isinstance(size := found.op.tensors[slot].shape[dim], int) and size]
    if len(sizes) < len(pieces) or (units := math.gcd(*sizes)) == 1:
        return found
    widths = tuple(size // units for size in sizes)
    members = [Member(slot, dim, Cut(1, units, (width,))) for slot, width in zip(pieces, widths, strict=True)]
    factor = Factor((Member(joined, dim, Cut.of(1, units, widths)), *members))
    return replace(found, factors=(*found.factors, factor))
