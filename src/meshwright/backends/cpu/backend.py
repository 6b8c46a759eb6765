"""The passes for CPUs."""

from meshwright import products
from meshwright.backends.base import Backend, Context, Pass
from meshwright.backends.common import GROW_CACHE
from meshwright.backends.cpu.library import library
from meshwright.backends.cpu.onednn import with_onednn
from meshwright.backends.cpu.runs import suits, taped
from meshwright.backends.fuse import fused
from meshwright.distributed.shm_group import SharedGroup
from meshwright.lowering.rank_graph import RankGraph


def _fuse_chains(graph: RankGraph, context: Context) -> RankGraph:
    return fused(graph, reads_numbers=not context.whole.train)


def _play_in_c(graph: RankGraph, context: Context) -> RankGraph:
    segments = [each.segment if isinstance(each, SharedGroup) else None for each in context.groups]
    return taped(graph, context.whole, segments)


def _multiply_with_onednn(graph: RankGraph, context: Context) -> RankGraph:
    return with_onednn(graph) if products.onednn_is_faster() else graph


BACKEND = Backend(
    (
        Pass(_fuse_chains),
        GROW_CACHE,
        Pass(_play_in_c, suits=lambda graph, _: suits(graph) and library() is not None, is_opaque=True),
        Pass(_multiply_with_onednn),
    )
)
