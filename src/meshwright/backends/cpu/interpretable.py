"""What the C interpreter can take: which graphs, and which of their operators."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from meshwright.backends import paged_attention
from meshwright.backends.cpu.abi import DIMS, SharedSegment
from meshwright.backends.cpu.instructions import OPERATORS
from meshwright.backends.cpu.products import PRODUCTS
from meshwright.backends.fusion.chains import FLOATS, is_view
from meshwright.capture.graph import Graph
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value

_WITH_EMPTY_PARTS = ("aten.split_with_sizes", "aten.slice", "aten.cat")
"""As in a rotary embedding that could leave a part of each head out, but does not."""
_INDICES = ("bool", "int32", "int64")

Segments = Sequence[SharedSegment | None]
"""An entry for each axis whose ranks share memory."""


def suits(graph: Graph) -> bool:
    """Whether it is inference that consists mainly of products with a matrix."""
    products = [op for op in graph.ops if op.target in PRODUCTS and OPERATORS[op.target].accepts(op)]
    convolutions = sum(op.kind.startswith("aten.conv") for op in graph.ops)
    return len(products) > convolutions and not (graph.train or graph.asks_strides)


def left_to_torch(graph: RankGraph, whole: Graph, segments: Segments) -> set[int]:
    """The ids of its operators that cannot be interpreted. A returned view is to share its base's memory."""
    written, left = written_in(graph, whole.written), set()
    returned = {
        each.name for at, each in enumerate(graph.outputs) if isinstance(each, Value) and at not in whole.kept
    }
    for op in reversed(graph.ops):
        if any(value.name in returned for value in op.results) and is_view(op):
            returned.add(op.inputs[0].name)
            left.add(id(op))
        elif not _has_instructions(op, segments, written):
            left.add(id(op))
    return left


def written_in(graph: RankGraph, known: Collection[str]) -> set[str]:
    """The values whose memory may be written in place."""
    written = set(known)
    for op in graph.ops:
        if op.target == paged_attention.TARGET:
            written.update(op.get(name).name for name in ("key_pages", "value_pages"))
        elif op.is_torchs and op.has_side_effects:
            written.update(value.name for value in op.tensors)
        elif (is_view(op) or not op.is_torchs) and any(value.name in written for value in op.inputs):
            written.update(value.name for value in op.results)
    return written


def _has_instructions(op: Op, segments: Segments, written: Collection[str]) -> bool:
    native = OPERATORS.get(op.target)
    if native is None or op.needs or op.gives_size:
        return False
    if op.target == "group.all_reduce" and segments[op.get("axis")] is None:
        return False
    is_paged = op.target == paged_attention.TARGET
    if op.is_torchs and op.has_side_effects and not is_paged:
        return False
    own = [op.get("key_pages"), op.get("value_pages")] if is_paged else []
    indices = [op.get(name) for name in native.indices]
    return bool(
        all(
            value.ndim <= DIMS and (0 not in value.shape or op.kind in _WITH_EMPTY_PARTS)
            for value in op.tensors
        )
        and all(each.dtype in FLOATS or (each.dtype in _INDICES and each in indices) for each in op.tensors)
        and all(value.name not in written or value in own for value in op.tensors)
        and native.accepts(op)
    )
