"""Calls of a model whose inputs are local."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from meshwright.capture.call import Arguments
from meshwright.capture.graph import Graph
from meshwright.errors import ShardingError
from meshwright.lowering.entering import await_sums, enter
from meshwright.runtime import padding
from meshwright.runtime.engine import Engine
from meshwright.runtime.local_batch import Call, LocalBatch, shard_of
from meshwright.runtime.variant import Variant
from meshwright.sharding.cut import Cut
from meshwright.sharding.layout import REPLICATED, Layout, Split, local_shape
from meshwright.sharding.op import Value
from meshwright.sharding.sizes import Symbol, evaluate, symbols


class LocalCalls:
    def __init__(self, engine: Engine, axes: Sequence[int]) -> None:
        self._engine, self._axes = engine, axes
        self._padding_tried: dict[Hashable, float] = {}

    def run(self, given: Call, part: str = "") -> Any:
        batch, call, variant, sizes = self._join(given, part)
        graph, mesh = variant.graph, self._engine.mesh
        total = graph.batch or sum(batch.rows)
        is_batched = [
            isinstance(output, Value) and output.shape[:1] == (total,) and index not in graph.kept
            for index, output in enumerate(graph.outputs)
        ]
        # Outputs need not be gathered if the ranks passed the rows that the plan deals them.
        by_rows: Layout = tuple(
            Split(0, Cut.plain(total)) if axis in self._axes else REPLICATED for axis in range(mesh.ndim)
        )
        dealt = (local_shape((total,), by_rows, mesh, mesh.coordinates(rank))[0] for rank in mesh.ranks)
        is_dealt = all(evaluate(n, sizes) == batch.rows[i] for n, i in zip(dealt, self._indices))
        layouts = tuple(
            by_rows if f and is_dealt else own for f, own in zip(is_batched, variant.output_layouts)
        )

        def own_parts(outputs: list[Any]) -> list[Any]:
            own_sizes = {**sizes, **_own_lengths(batch, graph)}
            return [
                self._own_part(tensor, value, batch, is_dealt, own_sizes) if flag else tensor
                for tensor, value, flag in zip(outputs, graph.outputs, is_batched)
            ]

        return variant.run(call, sizes, layouts, own_parts)

    def step(self, given: Call, loss_scale: float) -> torch.Tensor:
        _, call, variant, sizes = self._join(given, "")
        return variant.step(call, sizes, loss_scale)

    @functools.cached_property
    def _indices(self) -> list[int]:
        mesh = self._engine.mesh
        return [shard_of(mesh, self._axes, rank)[0] for rank in mesh.ranks]

    def _join(self, given: Call, part: str) -> tuple[LocalBatch, Arguments, Variant, dict[int, int]]:
        engine = self._engine
        batch = LocalBatch(engine.world, engine.mesh, self._axes, given)
        call = engine.arguments(*batch.call())
        variant, sizes = engine.variant_for(call, part)
        if any(span for span, _ in call.holders.values()) or any(
            value.name in variant.graph.written for value in variant.graph.inputs
        ):
            raise ShardingError(
                "With inputs='local' a call cannot carry a cache or write to its inputs. Use whole inputs."
            )
        share, index = max((padding.padded_share(batch, each), each) for each in range(len(batch.rows)))
        if share:
            padding.pad_labels(batch, variant.graph)
            # A little padding changes little, so a good deal more is tried again.
            if share > 2 * self._padding_tried.get((part, call.kind()), 0):
                padding.require_harmless(batch, index, variant.graph, engine, part)
                self._padding_tried[part, call.kind()] = share
            call = engine.arguments(*batch.call())
            variant, sizes = engine.variant_for(call, part)
        return batch, call, variant, sizes

    def _own_part(
        self, tensor: Any, value: Any, batch: LocalBatch, is_dealt: bool, sizes: dict[int, int]
    ) -> Any:
        if not is_dealt:
            groups = [self._engine.groups[axis] for axis in self._axes]
            tensor = enter(await_sums([tensor]), [tensor], (), groups)[0][batch.rows_of(batch.index)]
        for dim, size in list(enumerate(value.shape))[1:]:
            if all(symbol.number in sizes for symbol in symbols(size)):
                tensor = tensor.narrow(dim, 0, evaluate(size, sizes))
        if tensor.requires_grad:
            tensor.register_hook(_warn_of_own_loss)
        return tensor


def _own_lengths(batch: LocalBatch, graph: Graph) -> dict[int, int]:
    """The value of each symbol in this rank's own inputs, before they were padded."""
    return {
        symbol.number: size
        for leaf, shapes in batch.shapes.items()
        for symbol, size in zip(graph.inputs[leaf].shape[1:], shapes[batch.index][1:])
        if isinstance(symbol, Symbol) and symbol != graph.batch and shapes[batch.index][0]
    }


def _warn_of_own_loss(_: torch.Tensor) -> None:
    warnings.warn(
        "A loss was computed from this rank's part of the outputs, and the ranks' gradients are added, not "
        "averaged. For a mean, divide by the count in the whole batch, or compute the loss inside the model.",
        stacklevel=1,
    )
