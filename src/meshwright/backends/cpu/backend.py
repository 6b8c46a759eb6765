"""The passes for CPUs."""

from meshwright.backends.base import Backend, Context, Pass
from meshwright.backends.common_passes import GROW_CACHE
from meshwright.backends.cpu.library import library
from meshwright.backends.cpu.onednn_pass import with_onednn
from meshwright.backends.cpu.partition import interpreted, suits
from meshwright.backends.cpu.wide_padding import WIDE_PADDING
from meshwright.backends.fusion.torch_operators import fused
from meshwright.distributed.shm_group import SharedGroup
from meshwright.lowering.rank_graph import RankGraph
from meshwright.torch_compat import onednn_is_faster


def _fuse_chains(graph: RankGraph, context: Context) -> RankGraph:
    return fused(graph, reads_numbers=not context.whole.train)


def _interpret_in_c(graph: RankGraph, context: Context) -> RankGraph:
    segments = [each.segment if isinstance(each, SharedGroup) else None for each in context.groups]
    return interpreted(graph, context.whole, segments)


def _multiply_with_onednn(graph: RankGraph, context: Context) -> RankGraph:
    return with_onednn(graph) if onednn_is_faster() else graph


BACKEND = Backend(
    (
        Pass(_fuse_chains),
        GROW_CACHE,
        WIDE_PADDING,
        Pass(_interpret_in_c, suits=lambda graph, _: suits(graph) and library() is not None, is_opaque=True),
        Pass(_multiply_with_onednn),
    )
)
