"""Linear layers that share an input become one product, over weights that lie side by side in one buffer.

Weights are laid out once, while they are loaded, so nothing that holds their addresses goes stale. Each call
looks whether they are still side by side, and multiplies them one by one if they are not.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.base import Context
from meshwright.backends.fusion.chains import FLOATS, Chains, is_view, with_chains_replaced
from meshwright.backends.kernel_checks import Kernel
from meshwright.capture.graph import Graph
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value

_ALIGNMENT = 16
"""In bytes. Attention kernels need it of their inputs' strides, so aligned results stay among themselves."""
_READS_MEMORY_ORDER = ("aten.as_strided", "aten.view", "aten.view_as_complex", "aten._reshape_alias")


def lay_side_by_side(graph: Graph, shards: MutableMapping[str, Tensor]) -> None:
    """Replaces shards by views of common buffers, one group at a time, so only one group is held twice."""
    placed: set[str] = set()
    linears = (op for op in _past_annotations(graph.ops, shards) if op.kind == "aten.linear")
    for group in _groups(linears, graph, shards):
        rows = [[value.name for value in each] for each in zip(*(op.inputs[1:] for op in group), strict=True)]
        names = [name for row in rows for name in row]
        if placed.isdisjoint(names) and len(set(names)) == len(names):
            placed.update(names)
            for row in rows:
                parts = torch.cat([shards[name] for name in row]).split([len(shards[name]) for name in row])
                shards.update(zip(row, (part.detach() for part in parts), strict=True))


def with_merged_linears(graph: RankGraph, context: Context) -> RankGraph:
    """Training has rows enough to fill the device, and would have to copy the gradients side by side."""
    if context.whole.train:
        return graph
    return with_chains_replaced(
        replace(graph, ops=_past_annotations(graph.ops, context.weights)), context, _merge
    )


def _past_annotations(ops: Sequence[Op], weights: Collection[str]) -> list[Op]:
    """An annotation leaves an alias of a weight. Linear layers get the weight itself."""
    aliases = {
        op.results[0].name: op.inputs[0] for op in ops if op.annotation and op.inputs[0].name in weights
    }
    return [op.map_inputs(lambda v: aliases.get(v.name, v)) if op.kind == "aten.linear" else op for op in ops]


def _merge(chains: Chains) -> None:
    context = chains.context
    linears = (op for op in chains.of_kind("aten.linear") if _may_be_strided(chains, op.results[0]))
    for group in _groups(linears, context.whole, context.weights):
        runs = [group[:1]]
        for earlier, later in itertools.pairwise(group):
            pairs = zip(earlier.inputs[1:], later.inputs[1:], strict=True)
            if not all(_are_adjacent([context.weights[each.name] for each in pair]) for pair in pairs):
                runs.append([])
            runs[-1].append(later)
        for run in runs:
            if len(run) > 1:
                weights, *biases = zip(*(op.inputs[1:] for op in run), strict=True)
                widths = tuple(each.shape[0] for each in weights)
                arguments = (run[0].inputs[0], widths, *weights, *itertools.chain(*biases))
                chains.fuse(_MERGED, run, [op.results[0] for op in run], arguments, at_first=True)


def _groups(linears: Iterable[Op], whole: Graph, shards: Mapping[str, Tensor]) -> list[list[Op]]:
    """Whole weights are not merged with split ones, since replicas must multiply alike to get equal bits."""
    shapes = {value.name: value.shape for value in whole.parameters}
    groups: dict[object, list[Op]] = defaultdict(list)
    for op in linears:
        x, weight, *bias = op.inputs
        if not all(each.name in shapes and each.name in shards for each in op.inputs[1:]):
            continue
        own = shards[weight.name]
        is_regular = own.ndim == 2 and all(shards[each.name].shape == own.shape[:1] for each in bias)
        if is_regular and own.numel() and weight.dtype in FLOATS and not op.has_side_effects:
            is_whole, is_aligned = own.shape == shapes[weight.name], len(own) * own.itemsize % _ALIGNMENT == 0
            groups[x.name, op.needs, own.shape[1], own.dtype, len(bias), is_whole, is_aligned].append(op)
    return [group for group in groups.values() if len(group) > 1]


def _may_be_strided(chains: Chains, value: Value) -> bool:
    """The caller and other libraries' operators may count on a product's result being contiguous."""
    return not chains.is_output(value) and all(
        op.target.startswith(("aten.", "meshwright.", "local.delegated"))
        and op.kind not in _READS_MEMORY_ORDER
        and not (is_view(op) and not all(_may_be_strided(chains, each) for each in op.results))
        for op in chains.users(value)
    )


def _are_adjacent(tensors: Sequence[Tensor]) -> bool:
    memory, offset = tensors[0].untyped_storage(), tensors[0].storage_offset()
    for each in tensors:
        if (
            each.storage_offset() != offset
            or each.untyped_storage() is not memory
            or not each.is_contiguous()
        ):
            return False
        offset += each.numel()
    return True


def _accepts(x: Tensor, widths: tuple[int, ...], *tensors: Any) -> bool:
    weights, biases = tensors[: len(widths)], tensors[len(widths) :]
    return x.numel() > 0 and _are_adjacent(weights) and (not biases or _are_adjacent(biases))


def _multiply(x: Tensor, widths: tuple[int, ...], first: Tensor, *others: Tensor) -> Sequence[Tensor]:
    rows, columns = sum(widths), first.shape[1]
    bias = others[len(widths) - 1].as_strided((rows,), (1,)) if len(others) >= len(widths) else None
    return F.linear(x, first.as_strided((rows, columns), (columns, 1)), bias).split_with_sizes(widths, -1)


# The library may use TF32 for one shape and not for another.
_MERGED = Kernel("merged product", _multiply, tolerance=4e-3, accepts=_accepts)
