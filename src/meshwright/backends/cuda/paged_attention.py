"""Sends paged attention to its Triton kernels."""

from __future__ import annotations

import functools
from typing import Any

from meshwright.backends.base import Context
from meshwright.backends.kernel_checks import Kernel
from meshwright.backends.paged_attention import TARGET
from meshwright.backends.paged_checks import checked_kernel
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op

_WIDEST_HEAD = 256
"""A wider one's block of keys would not fit in shared memory."""


def with_paged_kernels(graph: RankGraph, context: Context) -> RankGraph:
    def rewritten(op: Op) -> Op:
        if op.target != TARGET or op.results[0].dtype == "float64":
            return op
        widths: Any = [op.get(name).shape[2] for name in ("key", "value")]
        if max(widths) > _WIDEST_HEAD:
            return op
        pages = [op.get("key_pages"), op.get("value_pages")]
        return context.checks.delegate(_kernel(), [op], op.results, list(op.args.values()), pages)

    return RankGraph(graph.inputs, [rewritten(op) for op in graph.ops], graph.outputs)


@functools.cache
def _kernel() -> Kernel:
    def run(*args: Any) -> Any:
        from meshwright.backends.cuda.paged_kernels import paged_attention  # Triton is slow to import

        return paged_attention(*args)

    return checked_kernel(run)
