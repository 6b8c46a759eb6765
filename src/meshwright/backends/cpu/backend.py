"""The passes for CPUs."""

import torch

from meshwright.backends.base import Backend, Context, Pass
from meshwright.backends.common_passes import FUSE_CHAINS, GROW_CACHE
from meshwright.backends.cpu.allocator import keep_freed_memory
from meshwright.backends.cpu.interpretable import suits
from meshwright.backends.cpu.library import has_kernels_for, library
from meshwright.backends.cpu.linear import with_own_products
from meshwright.backends.cpu.loss_pass import with_chunked_losses
from meshwright.backends.cpu.partition import interpreted
from meshwright.backends.cpu.products import Multiply, multiply_in_c, multiply_in_torch
from meshwright.backends.cpu.quantized import adopt
from meshwright.backends.cpu.wide_attention import WIDE_ATTENTION
from meshwright.backends.cpu.wide_padding import WIDE_PADDING
from meshwright.backends.fusion.passes import ADD_AFTER_SUMS
from meshwright.capture.graph import Graph
from meshwright.distributed.shm_group import SharedGroup
from meshwright.lowering.rank_graph import RankGraph


def _has_kernels(graph: Graph, _: torch.device) -> bool:
    return has_kernels_for({value.dtype for op in graph.ops for value in op.tensors})


def _interpret_in_c(graph: RankGraph, context: Context) -> RankGraph:
    segments = [each.segment if isinstance(each, SharedGroup) else None for each in context.groups]
    return interpreted(graph, context.whole, segments)


def _multiplying(multiply: Multiply) -> Pass:
    def rewrite(graph: RankGraph, context: Context) -> RankGraph:
        trains = context.whole.train
        graph = with_chunked_losses(graph, context, multiply) if trains else graph
        return with_own_products(graph, multiply, trains)

    return Pass(rewrite, suits=_has_kernels if multiply is multiply_in_c else None, is_opaque=True)


BACKEND = Backend(
    (
        ADD_AFTER_SUMS,
        GROW_CACHE,
        WIDE_PADDING,
        WIDE_ATTENTION,
        Pass(
            _interpret_in_c, suits=lambda graph, on: suits(graph) and _has_kernels(graph, on), is_opaque=True
        ),
        FUSE_CHAINS,
        _multiplying(multiply_in_c),
        _multiplying(multiply_in_torch),  # what is left if a rank has no compiler
    ),
    decodes_on_pages=lambda: library() is not None,
    adopt_quantized=adopt,
    before_training=keep_freed_memory,
)
