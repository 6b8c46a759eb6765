"""Sends paged attention to torch_npu's operators.

Its attention takes the requests' lengths as numbers of the host, which a graph would freeze. So every request
claims all of its pages, and a mask that is made on the device hides the rest.
"""

from __future__ import annotations

import importlib
from typing import Any

from torch import Tensor

from meshwright.backends.base import Context
from meshwright.backends.paged_attention import TARGET, hidden_places
from meshwright.backends.paged_checks import checked_kernel
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import DEVICE, Constant, Items, Op, Value
from meshwright.sharding.sizes import Size, product


def with_paged_operators(graph: RankGraph, context: Context) -> RankGraph:
    ops: list[Op] = []
    masks: dict[tuple[Value, Value, Size], Value] = {}
    for op in graph.ops:
        if op.target == TARGET and _is_served(op):
            capacity = product(op.get("page_table").shape[1], op.get("key_pages").shape[1])
            places = (op.get("starts"), op.get("positions"), capacity)
            if places not in masks:  # the layers share it
                ops += _hiding(op.results[0].name, *places)
                masks[places] = ops[-1].results[0]
            mask, pages = masks[places], [op.get("key_pages"), op.get("value_pages")]
            # Only what the plain operators take is handed to a kernel.
            use = Op("aten.alias.default", {"self": mask}, (Value(f"{mask.name}:use", mask.shape, "bool"),))
            op = context.checks.delegate(_KERNEL, [use, op], op.results, [*op.args.values(), mask], pages)
        ops.append(op)
    return RankGraph(graph.inputs, ops, graph.outputs)


def _is_served(op: Op) -> bool:
    is_plain = all(op.get(name) is None for name in ("requests", "sinks", "softcap"))
    is_half = op.results[0].dtype in ("float16", "bfloat16")
    return (
        is_plain
        and is_half
        and op.get("key").shape == op.get("value").shape
        and op.get("query").shape[1] != 0
    )


def _hiding(name: str, starts: Value, positions: Value, capacity: Size) -> list[Op]:
    """`hidden_places`, as operators."""
    ops: list[Op] = []

    def emit(target: str, shape: tuple[Size, ...], kind: str, /, **args: Any) -> Value:
        ops.append(Op(f"aten.{target}", args, (Value(f"{name}:hidden{len(ops)}", shape, kind),)))
        return ops[-1].results[0]

    column, whole = (starts.shape[0], 1, 1, 1), (starts.shape[0], 1, 1, capacity)
    places = emit(
        "arange.default", (capacity,), starts.dtype, end=capacity, dtype=Constant(starts.dtype), device=DEVICE
    )
    first, last = (
        emit("reshape.default", column, each.dtype, self=each, shape=Items(column))
        for each in (starts, positions)
    )
    before = emit("lt.Tensor", whole, "bool", self=places, other=first)
    after = emit("gt.Tensor", whole, "bool", self=places, other=last)
    emit("logical_or.default", whole, "bool", self=before, other=after)
    return ops


def _attend(
    query: Tensor, key: Tensor, value: Tensor, key_pages: Tensor, value_pages: Tensor, *rest: Any
) -> Tensor:
    page_table, slots, *_, scale, _, hidden = rest
    npu: Any = importlib.import_module("torch_npu")
    npu.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), key_pages, value_pages, slots, cache_mode="Norm"
    )
    attended: Tensor = npu.npu_fused_infer_attention_score(
        query.flatten(1).unsqueeze(1),
        key_pages.flatten(2),
        value_pages.flatten(2),
        atten_mask=hidden,
        actual_seq_lengths_kv=[hidden.shape[-1]] * len(query),
        block_table=page_table,
        block_size=key_pages.shape[1],
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=scale,
        input_layout="BSH",
    )[0]
    return attended.view(query.shape)


def _mask_for(*args: Any) -> tuple[Tensor]:
    key_pages, _, page_table, _, starts, positions = args[3:9]
    return (hidden_places(starts, positions, page_table.shape[1] * key_pages.shape[1]),)


_KERNEL = checked_kernel(_attend, _mask_for)
