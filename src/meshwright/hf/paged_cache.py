"""A KV cache in preallocated pages, and the attention function through which a model uses it.

The model's code stays as it is. While a step is captured, its config names our attention and mask functions,
as transformers provides for. Whatever they cannot reproduce ends the capture, and the model is not paged.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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
ORIGIN = "_meshwright_origin"
_HARMLESS_TENSORS = ("position_ids", "cache_position", "logits_to_keep")


@dataclass(frozen=True)
class Attention:
    """What a layer asks of its attention."""

    window: int | None
    scale: float
    softcap: float | None
    sinks: Tensor | None


attending: ContextVar[Callable[[Tensor, Tensor, Tensor, Attention], Tensor] | None]
attending = ContextVar("attending", default=None)
"""A cache's `update` sets it, since the attention function that follows is not given the cache."""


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


class PositionedCache(Cache):
    """It knows each token's position, and no length. The mask is left to our attention function."""

    is_compileable = False
    positions: Tensor

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """A tensor, as from a `StaticCache`. It has a meaning only where all requests are equally long."""
        return self.positions[0]

    def get_mask_sizes(self, *_: Any, **__: Any) -> Any:
        return None, None


class PagedCache(PositionedCache):
    """For steps of one token in each row. Its tensors are those of the operator `paged_attention`."""

    def __init__(self, layers: list[PagedLayer], starts: Tensor, positions: Tensor) -> None:
        super().__init__(layers=layers)  # type: ignore[arg-type]
        self.starts, self.positions = starts, positions
        self.page_size = layers[0].key_pages.shape[1]

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Attention does the writing. The key tells it where, if it arrives there unchanged."""
        setattr(key, ORIGIN, (self.layers[layer_idx], value))
        attending.set(self.attend)
        return key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, how: Attention) -> Tensor:
        layer, cached_value = getattr(key, ORIGIN, (None, None))
        if layer is None or value is not cached_value:
            raise CaptureError("its attention changes the keys or values that it takes from the cache")
        positions, page = self.positions, self.page_size
        slots = (
            layer.page_table.gather(1, (positions // page)[:, None].long())[:, 0] * page + positions % page
        )
        return attend_to_pages(query, key, value, layer, how, slots, self.starts, positions)


@contextlib.contextmanager
def attending_to_pages(model: Any) -> Iterator[None]:
    config = model.config.get_text_config(decoder=True)
    own = config._attn_implementation_internal
    config._attn_implementation_internal = f"{_NAME}_{'sdpa' if own == 'sdpa' else 'full'}"
    token = attending.set(None)
    try:
        yield
    finally:
        attending.reset(token)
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
    extras = [n for n, each in options.items() if isinstance(each, Tensor) and n not in _HARMLESS_TENSORS]
    if (attend := attending.get()) is None:
        raise CaptureError("its attention does not use the cache")
    if not isinstance(attention_mask, _CausalMask):
        raise CaptureError("its attention mask is neither causal nor a sliding window")
    if dropout or extras:
        raise CaptureError(f"its attention takes {extras[0] if extras else 'dropout'}")
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    return attend(query, key, value, Attention(attention_mask.window, scale, softcap, s_aux)), None


def attend_to_pages(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer: PagedLayer,
    how: Attention,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    requests: Tensor | None = None,
) -> Tensor:
    """In the shapes of transformers' attention functions."""
    dtype = layer.key_pages.dtype  # under autocast, its dtype
    query, key, value = (each if each.dtype == dtype else each.to(dtype) for each in (query, key, value))
    if windows := [each for each in (how.window, layer.window) if each]:
        starts = torch.maximum(starts, positions - (min(windows) - 1))
    attended: Tensor = torch.ops.meshwright.paged_attention(
        *(each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)),
        layer.key_pages,
        layer.value_pages,
        layer.page_table,
        slots,
        starts,
        positions,
        requests,
        how.sinks,
        how.scale,
        how.softcap,
    )
    return torch.unflatten(attended, 0, (query.shape[0], query.shape[2]))


def _like_sdpa(*args: Any, softcap: Any = None, s_aux: Any = None, **options: Any) -> tuple[Tensor, None]:
    """Where transformers' `sdpa` takes a soft cap or sinks, it leaves them out."""
    return _attention(*args, **options)


for _suffix, _function in (("full", _attention), ("sdpa", _like_sdpa)):
    AttentionInterface.register(f"{_NAME}_{_suffix}", _function)
    AttentionMaskInterface.register(f"{_NAME}_{_suffix}", _mask)
