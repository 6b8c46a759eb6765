"""The cache of a step that packs the tokens of several requests, and the pool of pages behind it.

The pages hold what each call of attention is given, whatever the model has made of its own cache's contents.
So latent attention is paged with its keys and values expanded.
"""

from __future__ import annotations

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.capture.call import Arguments
from meshwright.capture.graph import Graph
from meshwright.capture.own_forward import own_forward
from meshwright.errors import CaptureError, MeshwrightError, ShardingError
from meshwright.hf import paging
from meshwright.hf.compat import cache_argument
from meshwright.hf.graph_steps import as_reason
from meshwright.hf.paged_cache import (
    ORIGIN,
    Attention,
    PagedLayer,
    PositionedCache,
    attend_to_pages,
    attending,
    attending_to_pages,
)
from meshwright.runtime.module import engine_of
from meshwright.runtime.variant import Variant
from meshwright.sharding.layout import Layout
from meshwright.sharding.op import Value
from meshwright.sharding.sizes import symbols

_SURVEYED_TOKENS = 3


class NotPageable(MeshwrightError):
    """Raised on every rank alike. The message completes "..., because"."""


class _ByAttentionCall(PositionedCache):
    """Names each call of attention after the layer that updated the cache last.

    Its length has no meaning, and `_obstacle_in` notices a model that computes with it.
    """

    def __init__(self, positions: Tensor) -> None:
        super().__init__(layers=[])
        self.positions = positions

    def __bool__(self) -> bool:
        return True

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        calls = itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
            name, earlier_value = getattr(key, ORIGIN, (None, None))
            if name is None or value is not earlier_value:  # or else the layer shares those of another
                name = (layer_idx, next(calls))
                setattr(key, ORIGIN, (name, value))
            return self._attend(name, query, key, value, how)

        attending.set(attend)
        return key, value

    def _attend(
        self, name: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, how: Attention
    ) -> Tensor:
        raise NotImplementedError


class _Survey(_ByAttentionCall):
    """Keeps the keys and values, to show their shapes and how the plan splits them."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__(positions)
        self.found: dict[tuple[int, int], tuple[Tensor, Tensor, int | None]] = {}

    def _attend(
        self, name: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, how: Attention
    ) -> Tensor:
        if not query.shape[2] == key.shape[2] == value.shape[2] or key.shape[1] != value.shape[1]:
            raise CaptureError("its attention has other keys and values than one for each token")
        key, value = key.to(query.dtype).contiguous(), value.to(query.dtype).contiguous()
        self.found.setdefault(name, (key, value, how.window))
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2)


class PackedCache(_ByAttentionCall):
    """Its tensors are those of the operator `paged_attention`."""

    def __init__(
        self,
        pages: dict[tuple[int, int], tuple[Tensor, Tensor]],
        table: Tensor,
        slots: Tensor,
        starts: Tensor,
        positions: Tensor,
        requests: Tensor | None,
    ) -> None:
        super().__init__(positions)
        self.pages, self.table, self.slots, self.starts, self.requests = pages, table, slots, starts, requests

    def _attend(
        self, name: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, how: Attention
    ) -> Tensor:
        layer = PagedLayer(*self.pages[name], self.table, None)
        places = self.slots, self.starts, self.positions, self.requests
        return attend_to_pages(query, key, value, layer, how, *places)


@dataclass(frozen=True)
class _Entry:
    """Of one token, on this rank."""

    heads: int
    dim: int
    dtype: torch.dtype
    layout: Layout


class PackedModel:
    """Every rank makes the same calls on this. Whatever cannot be packed raises `NotPageable`."""

    def __init__(self, model: Any, own_cache: Any) -> None:
        """`own_cache` is what a plain call of the model has filled."""
        self._model, self._engine = model, engine_of(model)
        parameters = inspect.signature(forward := own_forward(model)).parameters
        if model.config.is_encoder_decoder:
            raise NotPageable("it attends to an encoder's output too")
        self._cache_name = cache_argument(forward)
        if not (self._cache_name and paging.holds_only_keys_and_values(own_cache, skips_dummies=True)):
            raise NotPageable("its state is more than the keys and values of each token")
        if "position_ids" not in parameters:
            raise NotPageable("it takes no position_ids")
        self.picks_logits = "logits_to_keep" in parameters
        self._variants: dict[object, list[Variant]] = {}
        self._entries = self._survey(own_cache)
        self._pages: dict[tuple[int, int], Any] = {}

    @property
    def bytes_per_token(self) -> int:
        return sum(
            each.heads * each.dim * each.dtype.itemsize for pair in self._entries.values() for each in pair
        )

    def allocate(self, pages: int, page_size: int) -> None:
        self._pages, device = {}, self._engine.world.device
        for name, pair in self._entries.items():
            self._pages[name] = tuple(
                torch.zeros(pages, page_size, each.heads, each.dim, dtype=each.dtype, device=device)
                for each in pair
            )

    def program_for(
        self, ids: Tensor, position_ids: Tensor, kept: Tensor | None, **places: Any
    ) -> tuple[Variant, Arguments, dict[int, int]]:
        """`places` are the tensors of a `PackedCache`, and `kept` the tokens whose logits are wanted."""
        cache = PackedCache(self._pages, **places)
        layouts = {
            id(pages): entry.layout
            for name, pair in self._entries.items()
            for pages, entry in zip(self._pages[name], pair, strict=True)
        }
        paging.set_layouts(cache, layouts)
        return self._program_for(cache, ids, position_ids, kept)

    def _program_for(
        self, cache: _ByAttentionCall, ids: Tensor, position_ids: Tensor, kept: Tensor | None = None
    ) -> tuple[Variant, Arguments, dict[int, int]]:
        """The programs are kept here. The engine drops its own when another call sets an attribute."""
        kwargs: dict[str, Any] = {
            "input_ids": ids,
            "position_ids": position_ids,
            str(self._cache_name): cache,
        }
        kwargs |= {"use_cache": True, "return_dict": True} | (
            {"logits_to_keep": kept} if kept is not None and self.picks_logits else {}
        )
        call = self._engine.arguments((), kwargs)
        variants = self._variants.setdefault((type(cache), len(call.tensors)), [])
        for variant in variants:
            if (sizes := call.sizes_for(variant.graph)) is not None:
                return variant, call, sizes
        try:
            with attending_to_pages(self._model), self._engine.trusting():
                variant, sizes = self._engine.variant_for(call)
        except (CaptureError, ShardingError) as error:
            raise NotPageable(as_reason(error)) from None
        inputs = zip(variant.graph.inputs, call.tensors, strict=True)
        positions = {value for value, each in inputs if each is position_ids or each is cache.positions}
        if obstacle := _obstacle_in(variant.graph, positions):
            raise NotPageable(obstacle)
        variants.append(variant)
        return variant, call, sizes

    def _survey(self, own_cache: Any) -> dict[tuple[int, int], list[_Entry]]:
        positions = torch.arange(_SURVEYED_TOKENS, device=self._engine.world.device)
        survey = _Survey(positions.int())
        ids = torch.ones_like(positions[None])
        variant, call, sizes = self._program_for(survey, ids, positions[None], positions[1:])
        variant.run(call, sizes)
        layouts, entries = paging.layouts_of(survey), {}
        for name, (*pair, window) in survey.found.items():
            layer = own_cache.layers[min(name[0], len(own_cache.layers) - 1)]
            if getattr(layer, "sliding_window", None) and not (window and window <= layer.sliding_window):
                raise NotPageable("its cache drops tokens that its attention mask would show")
            shards = (paging.split_by_heads_only(each, layouts.get(id(each)), self._engine) for each in pair)
            entries[name] = [
                _Entry(each.shape[1], each.shape[3], each.dtype, paging.layout_in_pages(layout))
                for each, layout in shards
            ]
        if not entries:
            raise NotPageable("its attention is not one of those that transformers can replace")
        return entries


def _obstacle_in(graph: Graph, positions: set[Value]) -> str:
    """Finds what would let requests affect each other at lengths that no short trial reaches."""
    if not graph.branched_on.isdisjoint(value.name for value in graph.inputs):
        return "it branches on the tokens or the length of the whole sequence, as dynamic RoPE does"
    if not graph.can_repeat:
        return "it draws random numbers or keeps state in its buffers"
    tokens = {symbol for value in positions for size in value.shape for symbol in symbols(size)}
    derived = set(positions)
    for op in graph.ops if tokens else ():
        if not derived.isdisjoint(op.inputs):
            if not all(any(tokens.intersection(symbols(n)) for n in each.shape) for each in op.results):
                return f"it computes with the length of the whole sequence, as LongRoPE does ({op.line})"
            if derived.issuperset(op.inputs):
                derived.update(op.results)
    return ""
