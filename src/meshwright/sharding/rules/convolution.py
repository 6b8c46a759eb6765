"""Convolution, pooling and other operators on (batch, channel, space...) tensors."""

from collections.abc import Callable
from dataclasses import replace

from meshwright.sharding.op import Op
from meshwright.sharding.rule import Label, Rule, from_equation, labelled
from meshwright.sharding.rules.reductions import along
from meshwright.sharding.rules.registry import rule
from meshwright.sharding.sizes import Size, product, quotient


@rule("conv1d conv2d conv3d")
def convolution(op: Op) -> Rule:
    image, weight = op.inputs[:2]
    batch, space = "b" * (image.ndim == weight.ndim), "_ " * (weight.ndim - 2)
    multiply_adds = product(*op.results[0].shape, *weight.shape[1:])
    groups = op.get("groups", 1)
    if groups == 1:
        equation = f"{batch} i {space}, o i {space}, o -> {batch} o {space}"
        return from_equation(
            op, equation, summed="i", added=range(2, len(op.inputs)), multiply_adds=multiply_adds
        )

    def own_groups(local: Op, whole: Op, offset: Callable[[int, int], Size]) -> Op:
        return local.with_args(groups=quotient(local.inputs[0].shape[len(batch)], weight.shape[1]))

    equation = f"{batch} (g i) {space}, (g o) _ {space}, (g o) -> {batch} (g o) {space}"
    return from_equation(op, equation, sizes={"g": groups}, multiply_adds=multiply_adds, localize=own_groups)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(op: Op) -> Rule:
    image, weight = op.inputs[:2]
    batch, space = "b" * (image.ndim == weight.ndim), "_ " * (weight.ndim - 2)
    multiply_adds = product(*image.shape, *weight.shape[1:])
    groups = op.get("groups", 1)
    if groups == 1:
        equation = f"{batch} i {space}, i o {space}, o -> {batch} o {space}"
        return from_equation(
            op, equation, summed="i", added=range(2, len(op.inputs)), multiply_adds=multiply_adds
        )

    def own_groups(local: Op, whole: Op, offset: Callable[[int, int], Size]) -> Op:
        return local.with_args(groups=quotient(local.results[0].shape[len(batch)], weight.shape[1]))

    equation = f"{batch} (g i) {space}, (g i) _ {space}, (g o) -> {batch} (g o) {space}"
    found = from_equation(op, equation, sizes={"g": groups}, multiply_adds=multiply_adds, localize=own_groups)
    # The weight holds a group's outputs in a dim of their own, so only whole groups can be dealt out.
    kept = (each for each in found.factors if each.members[0].slot == 0)
    return replace(found, factors=tuple(kept))


@rule(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def interpolation(op: Op) -> Rule:
    return along(op, range(2, op.inputs[0].ndim))


@rule(" ".join(f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg") for n in (1, 2, 3)))
def pool(op: Op) -> Rule:
    return along(op, range(-int(op.kind[-2]), 0))


@rule("batch_norm")
def batch_norm(op: Op) -> Rule:
    if op.get("training"):
        channels: list[Label] = [None, "c", *[None] * (op.inputs[0].ndim - 2)]
        return labelled(op, [channels, *(["c"] for _ in op.inputs[1:]), channels])
    return from_equation(op, "b c ..., c, c, c, c -> b c ...")


@rule("feature_dropout feature_alpha_dropout")
def channel_dropout(op: Op) -> Rule:
    """One draw decides for a whole channel of a sample."""
    return along(op, range(2, op.inputs[0].ndim))


@rule("group_norm instance_norm")
def sample_norm(op: Op) -> Rule:
    sample = ["b", *[None] * (op.inputs[0].ndim - 1)]
    return labelled(op, [sample, *([None] for _ in op.inputs[1:]), sample])
