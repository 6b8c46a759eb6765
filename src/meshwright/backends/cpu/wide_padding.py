"""Pads the input of a convolution beforehand, where its padding may be much wider than the input.

With torch 2.13, the backward pass of such a convolution writes outside its memory if it has only one group.
A model with several groups is safe on one device, but a rank may be left with one of them.
"""

from __future__ import annotations

from meshwright.backends.base import Pass
from meshwright.backends.rewriting import each_replaced
from meshwright.sharding.op import Items, Op, Value
from meshwright.sharding.sizes import apply

_CONVOLUTIONS = ("aten.conv1d.default", "aten.conv2d.default", "aten.conv3d.default")
_MOST_PADDING = 4


def _padded_first(op: Op) -> list[Op]:
    if op.target not in _CONVOLUTIONS or op.get("groups", 1) != 1:
        return [op]
    image, dims, given = op.inputs[0], op.inputs[1].ndim - 2, tuple(op.get("padding", (0,)))
    if not any(isinstance(each, int) and each > _MOST_PADDING for each in given):
        return [op]
    padding = given * (dims // len(given))
    sizes = (apply("add", size, each, each) for size, each in zip(image.shape[-dims:], padding, strict=True))
    padded = Value(f"{op.results[0].name}:padded", (*image.shape[:-dims], *sizes), image.dtype)
    sides = Items(tuple(each for each in reversed(padding) for _ in range(2)))
    return [
        op.replace(
            target="aten.constant_pad_nd.default",
            args={"self": image, "pad": sides},
            outputs=(padded,),
            needs=(),
        ),
        op.with_args(input=padded, padding=Items((0,) * dims)),
    ]


WIDE_PADDING = Pass(
    lambda graph, _: each_replaced(graph, _padded_first),
    suits=lambda graph, _: graph.train,
    serves_inductor=True,
)
