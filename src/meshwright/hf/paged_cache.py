"""A KV cache in preallocated pages, and the attention function through which a model uses it.

The model's code stays as it is. While a step is captured, its config names our attention and mask functions,
as transformers provides for. Whatever they cannot reproduce ends the capture, and the model is not paged.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, Cache, masking_utils

from meshwright.backends import paged_attention as _operator  # noqa: F401
from meshwright.capture.fingerprint import closure_of
from meshwright.errors import CaptureError

_NAME = "meshwright_paged"
_ORIGIN = "_meshwright_origin"
_HARMLESS_TENSORS = ("position_ids", "cache_position")


@dataclass
class PagedLayer:
    key_pages: Tensor
    value_pages: Tensor
    page_table: Tensor
    window: int | None
    """The layer keeps only this many of the latest tokens."""

    @property
    def is_sliding(self) -> bool:
        return self.window is not None


class PagedCache(Cache):
    """Its tensors say where each token of the step belongs; see the operator `paged_attention`."""

    is_compileable = False

    def __init__(
        self, layers: list[PagedLayer], starts: Tensor, positions: Tensor, requests: Tensor | None = None
    ) -> None:
        super().__init__(layers=layers)  # type: ignore[arg-type]
        self.starts, self.positions, self.requests = starts, positions, requests
        self.page_size = layers[0].key_pages.shape[1]

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Attention does the writing. The key tells it where, if it arrives there unchanged."""
        setattr(key, _ORIGIN, (self, self.layers[layer_idx], value))
        return key, value

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A tensor, as from a `StaticCache`. It has a meaning only where all requests are equally long."""
        return self.positions[0]

    def get_mask_sizes(self, *_: Any, **__: Any) -> Any:
        return None, None


@contextlib.contextmanager
def attending_to_pages(model: Any) -> Iterator[None]:
    config = model.config.get_text_config(decoder=True)
    own = config._attn_implementation_internal
    config._attn_implementation_internal = f"{_NAME}_{'sdpa' if own == 'sdpa' else 'full'}"
    try:
        yield
    finally:
        config._attn_implementation_internal = own


@dataclass(frozen=True)
class _CausalMask:
    """Takes the place of the mask. A model that computes with its mask fails on this."""

    window: int | None


def _mask(mask_function: Any, local_size: int | None = None, **_: Any) -> _CausalMask | None:
    """None for any other mask. Some models make one that none of their layers uses."""
    if mask_function is masking_utils.causal_mask_function:
        return _CausalMask(None)
    if local_size and _is_same(mask_function, masking_utils.sliding_window_causal_mask_function(local_size)):
        return _CausalMask(local_size)
    return None


def _is_same(first: Any, second: Any) -> bool:
    """Whether two closures have the same code and the same contents."""
    if isinstance(first, FunctionType) and isinstance(second, FunctionType):
        return first.__code__ is second.__code__ and _is_same(closure_of(first), closure_of(second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return type(first) is type(second) is int and first == second


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    cache, layer, cached_value = getattr(key, _ORIGIN, (None, None, None))
    extras = [n for n, each in options.items() if isinstance(each, Tensor) and n not in _HARMLESS_TENSORS]
    if cache is None or layer is None or value is not cached_value:
        raise CaptureError("its attention changes the keys or values that it takes from the cache")
    if not isinstance(attention_mask, _CausalMask):
        raise CaptureError("its attention mask is neither causal nor a sliding window")
    if dropout or extras:
        raise CaptureError(f"its attention takes {extras[0] if extras else 'dropout'}")
    dtype = layer.key_pages.dtype  # under autocast, its dtype
    query, key, value = (each if each.dtype == dtype else each.to(dtype) for each in (query, key, value))
    positions, starts, page = cache.positions, cache.starts, cache.page_size
    if windows := [each for each in (attention_mask.window, layer.window) if each]:
        starts = torch.maximum(starts, positions - (min(windows) - 1))
    rows = layer.page_table if cache.requests is None else layer.page_table[cache.requests]
    slots = rows.gather(1, (positions // page)[:, None].long())[:, 0] * page + positions % page
    attended = torch.ops.meshwright.paged_attention(
        *(each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)),
        layer.key_pages,
        layer.value_pages,
        layer.page_table,
        slots,
        starts,
        positions,
        cache.requests,
        s_aux,
        float(query.shape[-1] ** -0.5 if scaling is None else scaling),
        softcap,
    )
    return attended.unflatten(0, (query.shape[0], query.shape[2])), None


def _like_sdpa(*args: Any, softcap: Any = None, s_aux: Any = None, **options: Any) -> tuple[Tensor, None]:
    """Where transformers' `sdpa` takes a soft cap or sinks, it leaves them out."""
    return _attention(*args, **options)


for _suffix, _function in (("full", _attention), ("sdpa", _like_sdpa)):
    AttentionInterface.register(f"{_NAME}_{_suffix}", _function)
    AttentionMaskInterface.register(f"{_NAME}_{_suffix}", _mask)
