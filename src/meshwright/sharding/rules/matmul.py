"""Matrix products."""

from dataclasses import replace

from meshwright.sharding.op import Op, from_name
from meshwright.sharding.rule import Label, Rule, from_equation, labelled, trailing
from meshwright.sharding.rules.registry import rule
from meshwright.sharding.sizes import product


@rule("linear")
def linear(op: Op) -> Rule:
    if op.inputs[1].ndim != 2 or any(bias.ndim != 1 for bias in op.inputs[2:]):
        return Rule(op)
    return from_equation(op, "... k, n k, n -> ... n", summed="k", added=range(2, len(op.inputs)))


@rule("mm.default bmm.default matmul mv dot")
def matmul(op: Op) -> Rule:
    rows, columns = ("... m" if op.inputs[0].ndim > 1 else ""), ("n" if op.inputs[1].ndim > 1 else "")
    right = "... k n" if columns else "k"
    result = f"{rows or ('...' if columns else '')} {columns}"
    return from_equation(op, f"{rows} k, {right} -> {result}", summed="k")


@rule("addmm.default baddbmm.default")
def addmm(op: Op) -> Rule:
    result = ["b", "m", "n"][-op.results[0].ndim :]
    batch, bias = result[:-2], result[len(result) - op.inputs[0].ndim :]
    return labelled(op, [bias, [*batch, "m", "k"], [*batch, "k", "n"], result], summed=["k"], added=[0])


@rule("linalg_solve_triangular.default")
def solve_triangular(op: Op) -> Rule:
    size = op.inputs[0].shape[-1]
    return from_equation(op, "... _ _, ... _ _ -> ... _ _", multiply_adds=product(*op.results[0].shape, size))


@rule("einsum")
def einsum(op: Op) -> Rule:
    equation = op.get("equation").replace(" ", "")
    if "->" not in equation:
        return Rule(op)
    labels: list[list[Label]] = []
    for term, value in zip(equation.replace("->", ",").split(","), op.tensors, strict=False):
        before, dots, after = term.partition("...")
        labels.append([*before, *(trailing(value.ndim - len(before + after)) if dots else ()), *after])
    summed = [
        label for label in dict.fromkeys(each for row in labels for each in row) if label not in labels[-1]
    ]
    return labelled(op, labels, summed=summed)


def is_grouped_matmul(op: Op) -> bool:
    """Of rows, a matrix for each expert, and the offsets."""
    is_grouped = op.kind in ("aten._grouped_mm", "transformers.grouped_mm_fallback")
    return is_grouped and [value.ndim for value in op.inputs] == [2, 3, 1]


@rule("_grouped_mm transformers::grouped_mm_fallback")
def grouped_matmul(op: Op) -> Rule:
    """Rows sorted by expert, times each expert's matrix. Row offsets tie the rows and the experts."""
    if [value.ndim for value in op.inputs] != [2, 3, 1]:
        return Rule(op)
    # The kernel needs rows that are a multiple of 16 bytes long, so that is the unit.
    unit = 16 // from_name(op.inputs[1].dtype).itemsize
    found = from_equation(
        op, "_ (k a), _ (k a) (n b), _ -> _ (n b)", summed="k", sizes={"a": unit, "b": unit}
    )
    factors = tuple(factor for factor in found.factors if factor.members[0].within.outer == 1)
    return replace(found, factors=factors, multiply_adds=product(*op.inputs[0].shape, op.results[0].shape[1]))
