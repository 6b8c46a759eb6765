"""transformers' caches, as state that stays split from call to call."""

from __future__ import annotations

import functools
from typing import Any

from transformers import Cache
from transformers.cache_utils import DynamicLayer

from meshwright.capture.call import State


def _is_counter(owner: object, attribute: str) -> bool:
    return attribute.startswith("cumulative_length")


def _count_empty_layers(cache: Any) -> None:
    """transformers takes a layer with no elements for an unused one, but a rank may just hold no heads."""
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, DynamicLayer) and layer.keys is not None and layer.keys.ndim > 1:
            method = type(layer).get_seq_length
            if method is DynamicLayer.get_seq_length and layer.keys.numel() == 0:
                layer.__class__ = _counting(type(layer))


@functools.cache
def _counting(kind: type) -> type:
    """Under the same name, so that every rank describes its cache alike."""

    def get_seq_length(self: Any) -> int:
        return int(self.keys.shape[-2]) if self.is_initialized and self.keys.ndim > 1 else 0

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_layer_type": None}
    return type(kind.__name__, (kind,), names | {"get_seq_length": get_seq_length})


STATE = State((Cache,), _is_counter, unread=("generation_config",), after_run=_count_empty_layers)
