"""Calls of a model whose inputs are local."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from meshwright.capture.call import Arguments
from meshwright.capture.graph import Graph
from meshwright.capture.pytree import Builder, Flattener
from meshwright.errors import ShardingError
from meshwright.lowering.grad_sync import await_sums, sync_in_backward
from meshwright.planning.batch_dims import inputs_by_rows
from meshwright.runtime.engine import Engine
from meshwright.runtime.local_inputs import padding
from meshwright.runtime.local_inputs.batch import Call, LocalBatch, shard_of
from meshwright.runtime.variant import Variant
from meshwright.runtime.variant_cache import RunsAsWritten
from meshwright.sharding.cut import Cut
from meshwright.sharding.layout import REPLICATED, Layout, Split, local_shape
from meshwright.sharding.op import Value
from meshwright.sharding.sizes import Symbol, evaluate, symbols


class LocalCalls:
    def __init__(self, engine: Engine, axes: Sequence[int]) -> None:
        self._engine, self._axes = engine, axes
        self._padding_tried: dict[Hashable, tuple[int, float]] = {}
        self._groups: WeakKeyDictionary[Variant, list[set[int]]] = WeakKeyDictionary()

    def run(self, given: Call, part: str, as_written: Callable[[Call], Any]) -> Any:
        batch = self.batch_of(given)
        with contextlib.suppress(RunsAsWritten):
            return self._run(batch, part)
        result = as_written(self.unpadded(batch))
        total = sum(batch.rows)
        flat = Flattener()
        tree = flat.describe(result)
        own = [self._own_rows(each, batch) if each.shape[:1] == (total,) else each for each in flat.leaves]
        return Builder(own, [], self._engine.world.device, originals=flat.objects).build(tree)

    def batch_of(self, given: Call) -> LocalBatch:
        return LocalBatch(self._engine.world, self._engine.mesh, self._axes, given)

    def unpadded(self, batch: LocalBatch) -> Call:
        """The whole call, for a model that runs in pieces: no graph tells how its inputs could be padded."""
        if any(padding.padded_share(batch, each) for each in range(len(batch.rows))):
            raise ShardingError(
                "The ranks' batches differ in more than their rows, and a model that runs in pieces cannot "
                "be given padding. Give all ranks one length, or use whole inputs."
            )
        return batch.call()

    def _run(self, batch: LocalBatch, part: str) -> Any:
        call, variant, sizes = self.joined(batch, part)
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
        is_dealt = all(evaluate(n, sizes) == batch.rows[i] for n, i in zip(dealt, self._indices, strict=True))
        layouts = tuple(
            by_rows if f and is_dealt else own
            for f, own in zip(is_batched, variant.output_layouts, strict=True)
        )

        def own_parts(outputs: list[Any]) -> list[Any]:
            own_sizes = {**sizes, **_own_lengths(batch, graph)}
            return [
                self._own_part(tensor, value, batch, is_dealt, own_sizes) if flag else tensor
                for tensor, value, flag in zip(outputs, graph.outputs, is_batched, strict=True)
            ]

        result = variant.run(call, sizes, layouts, own_parts)
        self._engine.finish_check()
        return result

    @functools.cached_property
    def _indices(self) -> list[int]:
        mesh = self._engine.mesh
        return [shard_of(mesh, self._axes, rank)[0] for rank in mesh.ranks]

    def joined(self, batch: LocalBatch, part: str = "") -> tuple[Arguments, Variant, dict[int, int]]:
        """The whole call, with its variant and sizes."""
        engine = self._engine
        call = engine.arguments(*batch.call())
        variant, sizes = engine.variant_for(call, part)
        if any(span for span, _ in call.holders.values()) or any(
            value.name in variant.graph.written for value in variant.graph.inputs
        ):
            raise ShardingError(
                "With inputs='local' a call cannot carry a cache or write to its inputs. Use whole inputs."
            )
        self._require_one_batch(batch, variant)
        share, index = max((padding.padded_share(batch, each), each) for each in range(len(batch.rows)))
        if share:
            padding.pad_labels(batch, variant.graph)
            # It is tried again with much more padding, and ever more seldom as the weights change.
            calls, most = self._padding_tried.get(kind := (part, call.kind()), (1, 0.0))
            if share > 2 * most or calls.bit_count() == 1:
                padding.require_harmless(batch, index, variant.graph, engine, part)
                most = max(most, share)
            self._padding_tried[kind] = calls + 1, most
            call = engine.arguments(*batch.call())
            variant, sizes = engine.variant_for(call, part)
        return call, variant, sizes

    def _require_one_batch(self, batch: LocalBatch, variant: Variant) -> None:
        """A table that all ranks share may have as many rows as the batch by chance."""
        if variant not in self._groups:
            self._groups[variant] = inputs_by_rows(variant.graph)
        groups = [own for group in self._groups[variant] if (own := group & batch.shapes.keys())]
        same = [group for group in groups if len(groups) > 1 and all(map(batch.is_repeated, group))]
        if same and len(same) < len(groups):
            raise ShardingError(
                f"An input of shape {batch.shapes[min(same[0])][0]} has as many rows as the batch, but is "
                "the same on every rank, and the model does not pair its rows with the batch's. If the "
                "ranks share it, make it a buffer of the model; if it is part of the batch, use whole "
                "inputs."
            )

    def _own_part(
        self, tensor: Any, value: Any, batch: LocalBatch, is_dealt: bool, sizes: dict[int, int]
    ) -> Any:
        if not is_dealt:
            tensor = self._own_rows(tensor, batch)
        for dim, size in list(enumerate(value.shape))[1:]:
            if all(symbol.number in sizes for symbol in symbols(size)):
                tensor = tensor.narrow(dim, 0, evaluate(size, sizes))
        return _warning_of_own_loss(tensor) if is_dealt else tensor

    def _own_rows(self, tensor: torch.Tensor, batch: LocalBatch) -> torch.Tensor:
        groups = [self._engine.groups[axis] for axis in self._axes]
        whole = sync_in_backward(await_sums([tensor]), [tensor], (), groups)[0]
        return _warning_of_own_loss(whole[batch.rows_of(batch.index)])


def _own_lengths(batch: LocalBatch, graph: Graph) -> dict[int, int]:
    """The value of each symbol in this rank's own inputs, before they were padded."""
    return {
        symbol.number: size
        for leaf, shapes in batch.shapes.items()
        for symbol, size in zip(graph.inputs[leaf].shape[1:], shapes[batch.index][1:], strict=False)
        if isinstance(symbol, Symbol) and symbol != graph.batch and shapes[batch.index][0]
    }


def _warning_of_own_loss(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad:
        tensor.register_hook(_warn_of_own_loss)
    return tensor


def _warn_of_own_loss(_: torch.Tensor) -> None:
    warnings.warn(
        "A loss was computed from this rank's part of the outputs, and the ranks' gradients are added, not "
        "averaged. For a mean, divide by the count in the whole batch, or compute the loss inside the model.",
        stacklevel=1,
    )
