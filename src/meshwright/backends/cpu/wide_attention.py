"""Trains attention in float32 on a processor without arithmetic for the model's dtype.

torch's backward pass takes five times as long in such a dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from meshwright.backends.base import Pass
from meshwright.backends.cpu.products import has_arithmetic
from meshwright.backends.rewriting import delegated, each_replaced
from meshwright.capture.graph import Graph
from meshwright.sharding.op import Op, from_name


def _is_narrow_attention(op: Op) -> bool:
    return op.kind == "aten.scaled_dot_product_attention" and not (
        op.is_random or has_arithmetic(from_name(op.results[0].dtype))
    )


def _suits(graph: Graph, _: torch.device) -> bool:
    return graph.train and any(map(_is_narrow_attention, graph.ops))


def _in_float32(
    body: Callable[..., Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor], _: object
) -> list[torch.Tensor]:
    results = body(*(each.float() if each.is_floating_point() else each for each in tensors))
    return [each.to(tensors[0].dtype) for each in results]


def _widened(op: Op) -> list[Op]:
    return [delegated(op, _in_float32) if _is_narrow_attention(op) else op]


WIDE_ATTENTION = Pass(lambda graph, _: each_replaced(graph, _widened), suits=_suits)
