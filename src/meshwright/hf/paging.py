"""Moves the keys and values of a batch between transformers' growing cache and pages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from meshwright.backends.paged_attention import write_pages
from meshwright.capture.pytree import LAYOUTS, Flattener
from meshwright.hf.paged_cache import PagedCache, PagedLayer
from meshwright.lowering.localize import partition_of
from meshwright.runtime.engine import Engine
from meshwright.sharding.layout import REPLICATED, Layout, Split, splits
from meshwright.sharding.redistribute import route

_HEADS, _HEADS_IN_PAGES = 1, 2
_APPENDING = (DynamicLayer.update, DynamicSlidingWindowLayer.update)


def holds_only_keys_and_values(cache: Any, skips_dummies: bool = False) -> bool:
    """A dummy layer holds nothing, as where attention uses the keys of an earlier layer."""
    layers = getattr(cache, "layers", None) or []
    if skips_dummies:
        layers = [each for each in layers if type(each).__name__ != "DummyLayer"]
    return bool(layers) and all(
        getattr(type(layer), "update", None) in _APPENDING
        and layer.keys is not None
        and layer.keys.ndim == layer.values.ndim == 4
        and sum(isinstance(each, Tensor) and each.ndim > 0 for each in vars(layer).values()) == 2
        for layer in layers
    )


def keep_split_by_heads_only(cache: Any, engine: Engine) -> None:
    """Every rank must call this."""
    layouts = layouts_of(cache)
    for layer in cache.layers:
        for name in ("keys", "values"):
            tensor = getattr(layer, name)
            tensor, layout = split_by_heads_only(tensor, layouts.get(id(tensor)), engine)
            setattr(layer, name, tensor)
            layouts[id(tensor)] = layout
    set_layouts(cache, layouts)


def split_by_heads_only(tensor: Tensor, held: Layout | None, engine: Engine) -> tuple[Tensor, Layout]:
    """Attention needs all else of a head whole. Every rank must call this."""
    at = engine.mesh.coordinates(engine.world.rank)
    wanted = tuple(p if isinstance(p, Split) and p.dim == _HEADS else REPLICATED for p in held or ())
    for step in route(held or (), wanted):
        tensor = engine.groups[step.axis].gather(
            tensor, partition_of(step.before, step.axis, engine.mesh, at)
        )
    return tensor, wanted


def layout_in_pages(layout: Layout | None) -> Layout:
    """Of keys or values that are split by heads only."""
    return tuple(Split(_HEADS_IN_PAGES, p.cut) if isinstance(p, Split) else p for p in layout or ())


class Pages:
    """The pages of a batch whose rows are equally long, each row with pages of its own."""

    def __init__(
        self, source: Any, starts: Tensor, length: int, capacity: int, dtype: torch.dtype, page_size: int
    ) -> None:
        """Copies `source`, which has seen `length` tokens. Rows are padded up to `starts`."""
        self._source, self._rows, self._device = source, len(starts), starts.device
        self._page_size = page_size
        self._dtype, self._source_dtypes = (
            dtype,
            [(each.keys.dtype, each.values.dtype) for each in source.layers],
        )
        layouts = layouts_of(source)
        self._layouts = [[layouts.get(id(each)) for each in (one.keys, one.values)] for one in source.layers]
        self._resize(capacity)
        layers = [
            self._filled(each.keys, each.values, getattr(each, "sliding_window", None), length)
            for each in source.layers
        ]
        self.cache = PagedCache(layers, starts, torch.full_like(starts, length))
        self._label_pages()

    def grow(self, length: int, capacity: int) -> None:
        self._resize(capacity)
        layers: Any = self.cache.layers
        for index, layer in enumerate(layers):
            layers[index] = self._filled(*self._read(layer, length), layer.window, length)
        self._label_pages()

    def empty_source(self) -> None:
        """Frees its memory, until `refill_source`."""
        for layer in self._source.layers:
            layer.keys = layer.values = None

    def refill_source(self, length: int) -> None:
        """With the first `length` tokens. That is the end of the pages."""
        layouts: dict[int, Layout | None] = {}
        for layer, own, dtypes in zip(self._source.layers, self._layouts, self._source_dtypes, strict=True):
            layer.keys, layer.values = map(Tensor.to, self._read(self.cache.layers.pop(0), length), dtypes)
            layouts |= zip(map(id, (layer.keys, layer.values)), own, strict=False)
            if layer.is_sliding:
                layer.cumulative_length = length
        set_layouts(self._source, layouts)

    def _resize(self, capacity: int) -> None:
        self._columns = max(2, -(-capacity // self._page_size))  # a size of 1 would need a capture of its own
        self.capacity = self._columns * self._page_size
        self._tables: dict[int, Tensor] = {}

    def _filled(self, keys: Tensor, values: Tensor, window: int | None, length: int) -> PagedLayer:
        """A sliding window goes round a few pages, with room for a step that is taken back."""
        count = min(self._columns, window // self._page_size + 2) if window else self._columns
        if count not in self._tables:
            rows, columns = (
                torch.arange(size, dtype=torch.int32, device=self._device)
                for size in (self._rows, self._columns)
            )
            self._tables[count] = rows[:, None] * count + columns % count
        keys, values = keys.to(self._dtype), values.to(self._dtype)
        pages = [
            each.new_zeros(self._rows * count, self._page_size, each.shape[1], each.shape[3])
            for each in (keys, values)
        ]
        slots = self._slots(self._tables[count], length - keys.shape[2], length)
        write_pages(keys.transpose(1, 2), values.transpose(1, 2), pages[0], pages[1], slots)
        return PagedLayer(pages[0], pages[1], self._tables[count], window)

    def _read(self, layer: Any, length: int) -> tuple[Tensor, Tensor]:
        first = max(0, length - layer.window + 1) if layer.window else 0
        slots = self._slots(layer.page_table, first, length)
        keys, values = (
            pages.flatten(0, 1)[slots].transpose(1, 2).contiguous()
            for pages in (layer.key_pages, layer.value_pages)
        )
        return keys, values

    def _slots(self, table: Tensor, first: int, end: int) -> Tensor:
        places = torch.arange(first, end, device=self._device)
        return table[:, places // self._page_size] * self._page_size + places % self._page_size

    def _label_pages(self) -> None:
        layers: Sequence[Any] = self.cache.layers
        layouts = {
            id(pages): layout_in_pages(layout)
            for layer, own in zip(layers, self._layouts, strict=True)
            for pages, layout in zip((layer.key_pages, layer.value_pages), own, strict=False)
        }
        set_layouts(self.cache, layouts)


def _tensors_of(cache: Any) -> list[Tensor]:
    flat = Flattener()
    flat.describe(cache)
    return flat.leaves


def layouts_of(cache: Any) -> dict[int, Any]:
    return dict(zip(map(id, _tensors_of(cache)), getattr(cache, LAYOUTS, ()), strict=False))


def set_layouts(cache: Any, layouts: dict[int, Any]) -> None:
    found = (layouts.get(id(each)) for each in _tensors_of(cache))
    setattr(cache, LAYOUTS, tuple(layout if layout and splits(layout) else None for layout in found))
