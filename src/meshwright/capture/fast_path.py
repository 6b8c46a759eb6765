"""torch's fast path for its own transformer layers, whose whole-layer kernels would hide what to split."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from meshwright.capture.patching import replaced
from meshwright.capture.tensor_queries import needs_gradient

_FORWARD = torch.nn.TransformerEncoder.forward
_is_enabled = torch.backends.mha.get_fastpath_enabled


@contextlib.contextmanager
def without_fast_path(is_own_call: Callable[[], bool], has_gradients: Callable[[], bool]) -> Iterator[None]:
    """`is_own_call` tells other threads' calls apart, which go on as before."""

    @functools.wraps(_FORWARD)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return _encode(has_gradients, *args, **kwargs) if is_own_call() else _FORWARD(*args, **kwargs)

    with (
        replaced(torch.backends.mha, "get_fastpath_enabled", lambda: _is_enabled() and not is_own_call()),
        replaced(torch.nn.TransformerEncoder, "forward", forward),
    ):
        yield


def like_fast_path(forward: Any) -> Any:
    """For a `forward` that runs on shards, which keep it off the fast path."""
    is_encoder = getattr(forward, "__func__", None) is _FORWARD
    return functools.partial(_encode, torch.is_grad_enabled, forward.__self__) if is_encoder else forward


def _encode(
    has_gradients: Callable[[], bool],
    encoder: Any,
    src: Any,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: Any = None,
) -> Any:
    """With the fast path's one visible effect: the padding comes back as zeros."""
    padding = src_key_padding_mask
    if not (_is_enabled() and mask is None and _nests(encoder, src, padding, has_gradients)):
        return _FORWARD(encoder, src, mask, padding, is_causal)
    layers = object.__new__(torch.nn.TransformerEncoder)
    vars(layers).update(vars(encoder), norm=None)
    output = _FORWARD(layers, src, mask, padding, is_causal).masked_fill(padding.bool()[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _nests(encoder: Any, src: Any, padding: Any, has_gradients: Callable[[], bool]) -> bool:
    first = encoder.layers[0]
    if padding is None or not getattr(encoder, "use_nested_tensor", False) or first.training or src.ndim != 3:
        return False
    if torch.is_autocast_enabled() or (
        has_gradients() and any(map(needs_gradient, (src, *first.parameters())))
    ):
        return False
    padding = padding.bool()
    return not (getattr(encoder, "mask_check", True) and (padding[:, :-1] & ~padding[:, 1:]).any())
